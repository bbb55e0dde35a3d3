"""Misuse gets a clear error, never a quiet wrong result."""

import numpy as np
import pytest

import onward
from onward import Loader, OnwardError, dist

import toys
from processes import launch


def train(kit, run, model, loader=None, steps=2):
    for step in run.steps(loader or Loader(toys.arrays(), 8), steps=steps):
        for x, y in step:
            step.backward(kit.loss(model, x, y))


def untracked(kit, run, model):
    train(kit, run, model)


def initialised_late(kit, run, model):
    run.track(model=model)
    kit.fill(model[0].weight, 1.0)
    train(kit, run, model)


def backward_outside(kit, run, model):
    run.track(model=model)
    for step in run.steps(Loader(toys.arrays(), 8), steps=1):
        step.backward(sum(kit.loss(model, x, y) for x, y in step))


def bare_backward(kit, run, model):
    run.track(model=model, optimizer=(optimizer := kit.optimizer("SGD", model.parameters(), 0.1)))
    for step in run.steps(Loader(toys.arrays(), 8, micro_batch_size=4), steps=1):
        for x, y in step:
            kit.loss(model, x, y).backward()
        kit.update(optimizer)


def inside_the_loop(kit, run, model):
    run.track(model=model)
    for _ in run.steps(steps=1):
        run.track(late={})


def saving_without_a_loop(kit, run, model):
    run.track(model=model)
    run.save()
    run.close()


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (untracked, "given to `parallel` is not tracked"),
        (initialised_late, "changed between `track` and the first step"),
        (backward_outside, "outside a micro-batch"),
        (bare_backward, "in place of `loss.backward"),
        (inside_the_loop, "inside the loop"),
        (saving_without_a_loop, "in a run that took no step"),
        (
            lambda k, run, m: run.steps(Loader(toys.arrays(3), 8), epochs=1),
            "3 samples, fewer than one batch of 8",
        ),
        (lambda k, run, m: run.steps(Loader(toys.arrays(), 8)), "either `steps=` or `epochs=`"),
        (lambda k, run, m: run.steps([1], steps=1), "takes an `onward.Loader`"),
        (lambda k, run, m: run.track(best=0.5), "cannot be restored in place"),
        (lambda k, run, m: run.track(state={"f": open}), "`state.f` is a builtin"),
        (lambda k, run, m: run.track(**{"../a": {}}), "must be an identifier"),
        (lambda k, run, m: run.parallel({}), "takes a torch.nn.Module"),
        (lambda k, run, m: list(run.evaluate("a", Loader(toys.arrays(), 8))), "inside `with"),
    ],
)
def test_on_one_rank(kit, script, expected):
    with pytest.raises(OnwardError, match=expected), onward.start(dir="run") as run:
        script(kit, run, run.parallel(kit.net()))
    assert onward.open_run("run").status == "crashed"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"names": ["model"]}, "has `extra`, which nothing tracks"),
        ({"names": ["model", "extra", "new"]}, "`new` is tracked, but"),
        ({"norm": False}, "not in the saved weights: `3.weight`.*not in the model: `1.weight`"),
        ({"count": 39}, "length was 40 and is now 39.*from these weights"),
        ({"size": 4, "resume": False}, "batch size was 8 and is now 4.*same place in the data"),
    ],
)
def test_a_resume_that_does_not_fit_is_refused_and_loses_nothing(kit, change, expected):
    def script(names=("model", "extra"), norm=True, count=40, size=8, **settings):
        with onward.start(dir="run", **settings) as run:
            model = run.parallel(kit.net(norm))
            run.track(**{name: model if name == "model" else {} for name in names})
            train(kit, run, model, Loader(toys.arrays(count), size))

    with pytest.raises(SystemExit):
        script(stop_at=1)
    with pytest.raises(OnwardError, match=expected):
        script(**{"resume": True, **change})
    script()
    assert onward.open_run("run").checkpoints == [1, 2]


@pytest.mark.parametrize("form", ["subset", "arrays", "list"])
def test_a_random_split_before_start_is_refused_on_a_resume(kit, form, monkeypatch):
    def script(seed, scale=1.0, **settings):
        (x, y), rows = toys.arrays(), np.random.default_rng(seed).permutation(40)[:30]
        splits = {
            "subset": kit.data.Subset(toys.Noisy(kit), rows),
            "arrays": (x[rows] * scale, y[rows]),
        }
        with onward.start(dir="run", **settings) as run:
            for _ in run.steps(Loader(splits.get(form) or list(x[rows]), 8), steps=2):
                pass

    with pytest.raises(SystemExit):
        script(0, stop_at=1)
    with pytest.raises(OnwardError, match="would leak into training"):
        script(1)
    monkeypatch.setattr("platform.python_version", lambda: "another")  # It may round differently.
    script(0, scale=1 + 1e-7)


def on_ranks(kit, mistake):
    x, y = toys.arrays()
    rows = np.random.default_rng(dist.rank() if mistake == "split" else 0).permutation(40)[:30]
    with onward.start(dir="run") as run:
        model = kit.net() if mistake == "not parallel" else run.parallel(kit.net())
        extra = [kit.parameter([1.0])] if mistake == "extra parameter" else []
        run.track(model=model)
        if extra:
            run.track(optimizer=kit.optimizer("SGD", [*model.parameters(), *extra], 0.1))
        loader = onward.Loader(
            (x[rows], y[rows]), 1 if mistake == "tiny batch" else 8, micro_batch_size=2
        )
        for step in run.steps(loader, steps=9):
            for xs, ys in step:
                step.backward(kit.loss(model, xs, ys))
                if mistake == "left early":
                    break
            if mistake == "one breaks" and step.index == 3 and dist.rank() == 1:
                break


@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        ("left early", "micro-batch loop of step 0 was left early"),
        ("split", "ranks have different training data"),
        ("not parallel", "No model was given to `run.parallel`"),
        ("extra parameter", "parameters that are in no parallel model"),
        ("tiny batch", "A batch of 1 cannot feed 2 ranks"),
        ("one breaks", "Some ranks left the loop at step 4"),
    ],
)
def test_on_several_ranks(mistake, expected):
    job = launch(on_ranks, 2, mistake=mistake).wait()
    assert (job.statuses, job.output.count(expected)) == ([1, 1], 1), job.output
    assert onward.open_run("run").checkpoints == []
