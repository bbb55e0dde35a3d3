"""The objects that `track` takes, and how each is restored in place."""

import collections
import copy
import random

import numpy as np
import pytest

import onward
from onward import OnwardError

import toys
from resuming import resumed


def test_every_kind_of_object_comes_back_in_place(kit):
    def script(**settings):
        with onward.start(**settings) as run:
            count, array, meter = kit.tensor([0.0]), np.zeros(2), onward.Meter()
            generators = [np.random.default_rng(1), random.Random(1), np.random.RandomState(1)]
            nested = {
                "count": count,
                "meters": (meter,),
                "recent": collections.deque(maxlen=2),
                "gone": 1,
            }
            history, batches = [], onward.cycle(onward.Loader(range(5), 2, collate_fn=list))
            run.track(
                array=array, generators=generators, nested=nested, history=history, batches=batches
            )
            for step in run.steps(steps=5):
                count.add_(kit.tensor([1.0]))
                array += sum(generator.random() for generator in generators)
                (
                    meter.update(step.index),
                    nested["recent"].append(step.index),
                    nested.pop("gone", None),
                )
                history.append({step.index: next(batches)})
        return count.tolist(), array.tolist(), meter.mean, history, nested["recent"], list(nested)

    assert resumed(script, 4) == script(dir="unbroken")


def held_group(torch, model, optimizer):
    group = optimizer.param_groups[0]
    return lambda step: group.update(lr=group["lr"] / 2)


def held_rate(torch, model, optimizer):
    optimizer.param_groups[0]["lr"] = rate = torch.tensor(0.1)
    return lambda step: rate.mul_(0.5)


def added_group(torch, model, optimizer):
    model[0].requires_grad_(False)
    group = {"params": list(model[0].parameters()), "lr": 0.5}
    return lambda step: step or (model[0].requires_grad_(), optimizer.add_param_group(group))


def flat_gradients(torch, model, optimizer):
    flat = torch.zeros(51)
    model[3].weight.grad, model[3].bias.grad = flat[:48].view(3, 16), flat[48:]
    optimizer.zero_grad = lambda: None
    return lambda step: flat.mul_(0.5)


def wide_gradients(torch, model, optimizer):
    if not hasattr(model[3].bias, "grad_dtype"):
        pytest.skip("in this torch, a gradient has its parameter's type")
    model.unused = torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    model.unused.grad_dtype, model.unused.grad = torch.float32, torch.full([1], 1.001)
    optimizer.add_param_group({"params": [model.unused]})
    optimizer.step = optimizer.zero_grad = lambda: None
    return lambda step: model[3].bias.data.add_(model.unused.grad.mul_(1.001))


def quantized(torch, model, optimizer):
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    torch.ao.quantization.prepare_qat(model, inplace=True)
    return lambda step: None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "habit", [held_group, held_rate, added_group, flat_gradients, wide_gradients, quantized]
)
def test_habits_of_torch_scripts_resume_to_the_same_bits(torch_kit, habit):
    def script(**settings):
        with onward.start(**settings) as run:
            model = torch_kit.net(norm=False)
            optimizer = torch_kit.optimizer("Adam", model[3].parameters(), 0.1)
            after_step = habit(torch_kit.lib, model, optimizer)
            run.track(optimizer=optimizer, model=model)
            for step in run.steps(onward.Loader(toys.arrays(), 4), steps=4):
                for x, y in step:
                    step.backward(torch_kit.loss(model, x, y))
                torch_kit.update(optimizer), after_step(step.index)
        return torch_kit.bits(model, optimizer)

    assert resumed(script, 2) == script(dir="unbroken")


@pytest.mark.paddle
@pytest.mark.parametrize("kind", ["LBFGS", "restarts"])
def test_state_that_paddles_own_state_dicts_leave_out_is_saved(monkeypatch, kind):
    monkeypatch.setenv("ONWARD_FRAMEWORK", "paddle")
    kit = toys.Kit(pytest.importorskip("paddle").__name__)

    def script(**settings):
        with onward.start(**settings) as run:
            model, data = kit.net(norm=False), list(map(kit.tensor, toys.arrays()))
            rate = kit.lib.optimizer.lr.CosineAnnealingWarmRestarts(0.1, 2, 2)
            arguments = ("SGD", model.parameters(), rate)
            optimizer = kit.optimizer(*arguments) if kind == "restarts" else None
            optimizer = optimizer or kit.optimizer(kind, model.parameters(), 0.1, max_iter=2)
            run.track(model=model, optimizer=optimizer)

            def closure():
                optimizer.clear_grad()
                (loss := kit.loss(model, *data)).backward()
                return loss

            for _ in run.steps(steps=6):
                closure()
                optimizer.step(closure) if kind == "LBFGS" else (optimizer.step(), rate.step())
        return kit.bits(model)

    assert resumed(script, 3) == script(dir="unbroken")


def test_a_buffer_of_another_shape_is_refused_unless_its_layer_takes_it(kit):
    def script(size, **settings):
        with onward.start(dir="run", **settings) as run:
            (model := kit.nn.Linear(1, 1)).register_buffer("table", kit.tensor([1.0] * size))
            run.track(model=model)
            for _ in run.steps(steps=2):
                pass

    script(1)
    with pytest.raises(OnwardError, match="(?s)`model` does not fit the checkpoint.*table"):
        script(3)


def test_compiled_wrapped_and_bare_models_load_each_others_checkpoints(torch_kit):
    torch = torch_kit.lib

    def part_compiled(model):
        model[0] = torch.compile(model[0], backend="eager")
        return model

    forms = [
        lambda model: model,
        lambda model: torch.compile(model, backend="eager"),
        torch.nn.DataParallel,
        part_compiled,
    ]
    for number, saved_as in enumerate(forms):
        with onward.start(dir=f"run{number}", seed=number) as run:
            run.track(model=saved_as(model := torch_kit.net()))
            for _ in run.steps(steps=1):
                pass
        for loaded_as in forms:
            onward.open_run(run.dir).load(model=loaded_as(other := torch_kit.net()))
            assert torch_kit.bits(other) == torch_kit.bits(model)


@pytest.mark.parametrize("stop_at", [2, 3])
def test_a_copy_that_began_as_the_models_own_memory_comes_back_apart(torch_kit, stop_at):
    def script(**settings):
        with onward.start(**settings) as run:
            model = torch_kit.nn.Linear(1, 1, bias=False)
            torch_kit.fill(model.weight, 0)
            kept = {"best": model.state_dict(), "pair": [np.zeros(1)] * 2}
            run.track(kept=kept), run.track(model=model)
            for step in run.steps(steps=5):
                torch_kit.fill(model.weight, step.index)
                if step.index == 1:
                    kept.update(
                        best=copy.deepcopy(model.state_dict()), pair=[np.ones(1), np.zeros(1)]
                    )
        return kept["best"]["weight"].item(), model.weight.item(), np.ravel(kept["pair"]).tolist()

    assert resumed(script, stop_at) == (1, 4, [1, 0])
