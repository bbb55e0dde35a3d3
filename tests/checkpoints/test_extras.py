"""State that a `state_dict` leaves out: metrics, non-persistent buffers and buffers' shapes."""

from pathlib import Path

import numpy as np
import pytest

import onward
from onward.checkpoints.manifest import read

import toys
from processes import command, launch
from resuming import resumed


def extras_files(folder="run"):
    return sorted({path.name for path in Path(folder).glob("checkpoints/*/*.extras.*")})


def with_metrics(form, **settings):
    import torchmetrics as tm

    kit, kinds = toys.Kit("torch"), tm.classification
    with onward.start(**settings) as run:
        model = kit.net(norm=False)
        metric = {
            "sums": lambda: kinds.MulticlassAccuracy(3),
            "lists": lambda: kinds.MulticlassAUROC(3),
            "wrapper": lambda: tm.wrappers.Running(kinds.MulticlassAccuracy(3), window=4),
            "collection": lambda: tm.MetricCollection(
                [kinds.MulticlassPrecision(3), kinds.MulticlassRecall(3), kinds.MulticlassAUROC(3)]
            ),
        }[form]()
        holder = kit.nn.ModuleDict({"net": model, "metric": metric})
        run.track(**({"holder": holder} if form == "lists" else {"model": model, "metric": metric}))
        for step in run.steps(onward.Loader(toys.arrays(), 8), steps=5):
            for x, y in step:
                metric.update(model(x).detach(), y)
        result = metric.compute()
    counts = [getattr(layer, "update_count", None) for layer in metric.modules()]
    return np.float32(list(result.values()) if form == "collection" else result).tolist(), counts


@pytest.mark.parametrize("form", ["sums", "lists", "wrapper", "collection"])
def test_a_metric_resumes_to_the_same_result(torch_kit, form):
    pytest.importorskip("torchmetrics")
    unbroken = with_metrics(form, dir="unbroken")
    assert resumed(lambda **settings: with_metrics(form, **settings), 3) == unbroken


@pytest.mark.parametrize("form", ["lists", "collection"])
def test_each_rank_gets_its_own_metric_back(form):
    pytest.importorskip("torchmetrics")
    assert launch(with_metrics, 2, form=form, dir="run", stop_at=3).wait().statuses == [75, 75]
    unbroken = launch(with_metrics, 2, form=form, dir="unbroken").results()
    assert launch(with_metrics, 2, form=form, dir="run").results() == unbroken


def test_loading_a_metric_drops_its_cached_result(torch_kit):
    saved, other = (pytest.importorskip("torchmetrics").SumMetric() for _ in range(2))
    with onward.start(dir="run") as run:
        run.track(total=saved)
        for _ in run.steps(steps=3):
            saved.update(2.0)
    other.update(1.0), other.compute()
    onward.open_run("run").load(total=other)
    assert (other.compute().item(), other.update_count) == (6, 3)


def test_a_metric_that_a_late_evaluation_updates_does_not_hide_the_best(torch_kit):
    model = torch_kit.nn.Linear(1, 1)
    model.total = pytest.importorskip("torchmetrics").SumMetric()
    with onward.start(dir="run", best="max score") as run:
        run.track(model=model)
        for _ in run.steps(steps=2):
            pass
        model.total.update(1.0)
        run.log(score=1.0)
    assert onward.open_run("run").load(step="best", model=model) == 2


def written_to(kit, layer, persistent):
    layer.register_buffer("x", kit.tensor([1.0]), persistent)
    held = layer.x
    return lambda step: held.add_(kit.tensor([float(step)]))


def rebound(kit, layer, persistent):
    layer.register_buffer("x", first := kit.tensor([1.0]), persistent)
    return lambda step: setattr(layer, "x", layer.x + first)


def growing(kit, layer, persistent):
    layer.register_buffer("x", kit.tensor([1.0]), persistent)
    return lambda step: setattr(layer, "x", kit.lib.concat([layer.x, layer.x[-1:] + step]))


def at_first_none(kit, layer, persistent):
    layer.register_buffer("x", None, persistent)
    return lambda step: setattr(layer, "x", kit.tensor([1.0]) if layer.x is None else layer.x * 2)


def registered_late(kit, layer, persistent):
    return lambda step: step == 1 and layer.register_buffer("x", kit.tensor([7.0]), persistent)


def retyped(kit, layer, persistent):
    layer.register_buffer("x", kit.tensor([1]), persistent)
    return lambda step: setattr(layer, "x", kit.tensor([layer.x.item() / 2]))


def dropped(kit, layer, persistent):
    layer.register_buffer("x", kit.tensor([1.0]), persistent)
    layer.register_buffer("y", kit.tensor([1.0]), persistent)
    return lambda step: step == 1 and (setattr(layer, "x", None), delattr(layer, "y"))


CHANGES = [written_to, growing, at_first_none, registered_late, retyped, dropped]


@pytest.mark.parametrize(
    ("change", "persistent"),
    [(rebound, False), *((change, persistent) for change in CHANGES for persistent in (0, 1))],
)
def test_a_buffer_that_changes_comes_back(kit, change, persistent):
    def make():
        model = kit.nn.Sequential(kit.nn.Linear(1, 1))
        return model, change(kit, model[0], bool(persistent))

    def described(model):
        buffers = {name: kit.array(x).tolist() for name, x in model.named_buffers()}
        return buffers, list(model.state_dict())

    def script(**settings):
        with onward.start(**settings) as run:
            model, update = make()
            run.track(model=model)
            for step in run.steps(steps=5):
                update(step.index)
        return described(model)

    unbroken = script(dir="unbroken")
    assert resumed(script, 3) == unbroken
    ours, theirs = (read(Path(name, "checkpoints/step-00000005")) for name in ("run", "unbroken"))
    assert ours.files == theirs.files
    onward.open_run("run").load(model=(loaded := make()[0]))
    assert described(loaded) == unbroken


def test_a_buffer_that_never_changes_is_not_saved(kit):
    with onward.start(dir="run") as run:
        (model := kit.net()).register_buffer("table", kit.tensor(np.ones(99)), False)
        run.track(model=model)
        for step in run.steps(onward.Loader(toys.arrays(), 8), steps=2):
            for x, _ in step:
                model(x)
    assert extras_files() == []


@pytest.mark.parametrize("change", [written_to, growing, registered_late])
def test_code_between_loops_sees_a_buffer_as_it_was_before_it_changed(kit, change):
    def script(**settings):
        with onward.start(**settings) as run:
            update = change(kit, model := kit.nn.Linear(1, 1), False)
            run.track(model=model)
            for _ in run.steps(steps=2):
                pass
            between = [x.tolist() for x in model.buffers()]
            for step in run.steps(steps=4):
                update(step.index - 1)
        return between, [x.tolist() for x in model.buffers()]

    assert resumed(script, 4) == script(dir="unbroken")


def test_the_models_own_file_and_the_commands_are_unaffected(torch_kit):
    with onward.start(dir="run") as run:
        update = growing(torch_kit, model := torch_kit.nn.Linear(1, 1), False)
        run.track(model=model)
        for step in run.steps(steps=2):
            update(step.index)
    assert extras_files() == ["model.extras.safetensors"]
    assert command("verify", "run").returncode == command("export", "run").returncode == 0
    assert sorted(onward.load("run-model.safetensors")) == ["bias", "weight"]
    with onward.start(dir="next", weights="run", seed=5) as run:
        run.track(model=(other := torch_kit.nn.Linear(1, 1)))
        assert torch_kit.bits(other) == torch_kit.bits(model)
