"""Ranks that have parted are refused, and those that sync or differ on purpose are not."""

import numpy as np
import pytest

import onward
from onward import dist

import toys
from processes import launch
from resuming import moved


def flawed(kit, flaw, **settings):
    with onward.start(dir="run", **settings) as run:
        model = run.parallel(kit.net(norm=False, dropout=0))
        optimizer = kit.optimizer("SGD", model.parameters(), 0.5)
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(onward.Loader(toys.arrays(), 8), steps=8):
            for x, y in step:
                if flaw == "written" and not step.index:
                    kit.fill(model[0].bias, x.mean().item())
                step.backward(kit.loss(model, x, y))
                if flaw == "plain":
                    kit.loss(model, x, y).backward()
            if flaw == "rates" and step.index == 4 and onward.dist.rank():
                onward.set_lr(optimizer, 0.25)
            kit.update(optimizer)


@pytest.mark.parametrize(
    ("flaw", "expected"),
    [
        ("written", "`model.0.bias` on ranks 0 and 1. Most likely a forward pass or the script"),
        ("plain", "Most likely the optimizer uses a gradient that was not synced"),
    ],
)
def test_weights_that_part_are_refused_with_the_tensor_and_the_cause(framework, flaw, expected):
    job = launch(flawed, 2, framework, flaw=flaw).wait()
    assert (job.statuses, expected in job.output) == ([1, 1], True), job.output


def test_weights_that_part_later_are_saved_for_each_rank_and_refuse_the_resume(framework):
    job = launch(flawed, 2, framework, flaw="rates", stop_at=6).wait()
    assert "learning rates [[0.5]] on rank 0 and [[0.25]] on the other" in job.output
    assert (job.statuses, onward.open_run("run").checkpoints) == ([75, 75], [6])
    assert "An earlier attempt found" in launch(flawed, 2, framework, flaw="rates").wait().output


def own_ddp(kit, how, **settings):
    """`how` is the place of a plain backward pass, or "step" for `step.backward`."""
    x, y = map(kit.tensor, toys.arrays(48))
    with onward.start(**{"dir": "run", **settings}) as run:
        wrap = kit.nn.parallel.DistributedDataParallel if kit.is_torch else kit.lib.DataParallel
        layers = [kit.nn.Linear(6, 700), kit.nn.Linear(700, 700), kit.nn.Linear(700, 3)]
        model = wrap(inner := kit.nn.Sequential(*layers))
        first = kit.weights(inner)
        optimizer = kit.optimizer("SGD", inner.parameters(), 0.01)
        run.track(model=inner, optimizer=optimizer)
        loader = None if how == "outside" else onward.Loader(toys.arrays(48), 12, shuffle=False)
        for step in run.steps(loader, steps=4):
            if how == "outside":
                rows = slice(12 * step.index + dist.rank(), 12 * step.index + 12, dist.world_size())
                kit.loss(model, x[rows], y[rows]).backward()
            for batch in step if loader else ():
                loss = kit.loss(model, *batch)
                step.backward(loss) if how == "step" else loss.backward()
            kit.update(optimizer)
    alone = kit.nn.Sequential(kit.nn.Linear(6, 700), kit.nn.Linear(700, 700), kit.nn.Linear(700, 3))
    load = alone.load_state_dict if kit.is_torch else alone.set_state_dict
    load({name: kit.tensor(array) for name, array in first.items()})
    optimizer = kit.optimizer("SGD", alone.parameters(), 0.01)
    for start in range(0, 48, 12):
        kit.loss(alone, x[start : start + 12], y[start : start + 12]).backward()
        kit.update(optimizer)
    return kit.bits(inner), kit.weights(inner)["2.bias"], kit.weights(alone)["2.bias"]


@pytest.mark.parametrize(
    ("framework", "how", "ranks"),
    [
        ("torch", "outside", 3),
        ("torch", "inside", 2),
        ("torch", "step", 2),
        ("paddle", "outside", 2),
        ("paddle", "step", 2),
    ],
)
def test_the_scripts_own_ddp_trains_as_one_process_and_resumes_exactly(framework, how, ranks):
    unbroken = launch(own_ddp, ranks, framework, how=how, dir="unbroken").results()
    assert len({bits for bits, _, _ in unbroken}) == 1
    np.testing.assert_allclose(*unbroken[0][1:], atol=1e-6)
    assert moved(own_ddp, [(ranks, 2), (ranks, None)], framework, how=how)[0] == unbroken[0][0]


def drawing(kit, inside):
    x, y = toys.arrays()
    with onward.start(dir=f"run-{inside}") as run:
        model = run.parallel(kit.net(norm=False, dropout=0))
        optimizer = kit.optimizer("SGD", model.parameters(), 0.1)
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(steps=4):
            rows, mixup = np.random.randint(40, size=8), np.random.rand()
            for _ in step:
                rows = np.random.randint(40, size=8) if inside else rows
                saliency = kit.tensor(x[rows], grad=True)
                kit.loss(model, saliency, kit.tensor(y[rows])).backward()
                optimizer.zero_grad() if kit.is_torch else optimizer.clear_grad(False)
                step.backward(kit.loss(model, kit.tensor(x[rows] * mixup), kit.tensor(y[rows])))
            kit.update(optimizer)


def test_one_batch_on_all_ranks_is_refused_but_no_shared_draw_or_local_backward(framework):
    assert "one and the same batch" in launch(drawing, 2, framework, inside=False).wait().output
    launch(drawing, 2, framework, inside=True).succeed()


def apart(kit, **settings):
    with onward.start(**{"dir": "run", **settings}) as run:
        model = run.parallel(kit.net(), sync=False)
        optimizer = kit.optimizer("Adam", model.parameters(), 0.1)
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(onward.Loader(toys.arrays(), 8), steps=5):
            for x, y in step:
                kit.loss(model, x, y).backward()
            kit.update(optimizer)
        return kit.bits(model, optimizer)


def test_ranks_that_differ_on_purpose_resume_exactly_and_keep_their_number(framework):
    unbroken = launch(apart, 2, framework, dir="unbroken").results()
    assert launch(apart, 2, framework, stop_at=3).wait().statuses == [75, 75]
    refused = launch(apart, 1, framework, resume=True).wait()
    assert "`model`, `optimizer` differed between the 2 ranks" in refused.output
    launch(apart, 1, framework, eval_only=True).succeed()
    assert launch(apart, 2, framework).results() == unbroken
    assert unbroken[0] != unbroken[1]


def contrastive(kit, gathers, **settings):
    with onward.start(**{"dir": "run", **settings}) as run:
        run.track(model=(model := run.parallel(kit.net(norm=False, dropout=0))))
        for step in run.steps(onward.Loader(toys.arrays(), 8), steps=3):
            for x, _ in step:
                count, parts = step.sum(lambda batch: len(batch[0])), [x]
                if gathers and dist.is_distributed():
                    parts = [x.clone(), x.clone()] if kit.is_torch else []
                    kit.lib.distributed.all_gather(parts, x)
                step.backward(model(x).sum(), over=count)
                run.log(negatives=sum(map(len, parts)))
        return [row["negatives"] for row in onward.open_run(run.dir).metrics]


def test_a_loss_that_gathers_keeps_its_ranks_or_once_accepted_its_negatives(framework):
    assert launch(contrastive, 2, framework, gathers=True, stop_at=2).wait().statuses == [75, 75]
    assert "Go on with 2 ranks" in launch(contrastive, 1, framework, gathers=True).wait().output
    assert launch(contrastive, 1, framework, gathers=True, resume=True).results() == [[8, 8, 8]]
    assert moved(contrastive, [(2, 2), (1, None)], framework, gathers=False, dir="b") == [4, 4, 4]


def test_exact_refuses_a_buffer_that_each_micro_batch_adds_to(kit):
    def train(run):
        model = kit.net()
        model.register_buffer("queue", kit.tensor([0.0] * 6))
        run.track(model=run.parallel(model))
        for step in run.steps(onward.Loader(toys.arrays(), 8, micro_batch_size=4), steps=2):
            for x, y in step:
                model.queue[:] = model.queue + x[0]
                step.backward(kit.loss(model, x, y))

    with (
        pytest.raises(onward.OnwardError, match="other values to `queue`, and `exact`"),
        onward.start(dir="run", exact=True) as run,
    ):
        train(run)
