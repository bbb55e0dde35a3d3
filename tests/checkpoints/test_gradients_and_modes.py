"""State that no `state_dict` holds: leftover gradients, eval mode and frozen parameters."""

import contextlib

import numpy as np
import pytest

import onward

import toys
from resuming import resumed


def test_a_zeroed_gradient_is_not_forgotten(kit):
    def script(**settings):
        with onward.start(**settings) as run:
            model = kit.nn.Linear(1, 1)
            optimizer = kit.optimizer("Adam", model.parameters(), 0.1)
            run.track(model=model, optimizer=optimizer)
            for step in run.steps(steps=4):
                (model.bias if step.index else model.weight).sum().backward()
                optimizer.step()
                optimizer.zero_grad(set_to_none=False) if kit.is_torch else optimizer.clear_grad()
        return kit.bits(model)

    assert resumed(script, 2) == script(dir="unbroken")


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("stop_at", [2, 3, 4])
def test_gradients_that_add_up_over_steps_are_saved(kit, sparse, stop_at):
    def script(**settings):
        with onward.start(**settings) as run:
            model = kit.nn.Sequential(kit.nn.Embedding(9, 3, sparse=sparse), kit.nn.Linear(3, 1))
            optimizer = kit.optimizer("SGD", model.parameters(), 0.1)
            run.track(model=model, optimizer=optimizer)
            optimizer.zero_grad() if kit.is_torch else optimizer.clear_grad()  # A common habit.
            for step in run.steps(onward.Loader(np.arange(20) % 9, 5), steps=6):
                for x in step:
                    step.backward(model(x).square().mean())
                if step.every(3):
                    kit.update(optimizer)
        return kit.bits(model)

    assert resumed(script, stop_at) == script(dir="unbroken")
    stored = onward.load(f"run/checkpoints/step-{stop_at:08}/optimizer.safetensors")
    assert ("onward.gradients" in stored) == (stop_at != 3)


@pytest.mark.parametrize("stop_at", [1, 3, 5])
def test_modes_that_the_loop_switched_at_one_step_stay_switched(kit, stop_at):
    def script(**settings):
        with onward.start(**settings) as run:
            model = kit.net()
            optimizer = kit.optimizer("Adam", model.parameters(), 0.1)
            run.track(models=[kit.net(), model], optimizer=optimizer)
            model.eval(), kit.freeze(model[0].weight)
            for total in (4, 6):
                for step in run.steps(onward.Loader(toys.arrays(), 4), steps=total):
                    if step.index == 0:
                        model.train()
                    if step.index == 2:
                        model[1].eval(), kit.freeze(model[0].weight, False)
                        kit.freeze(model[4].bias)
                    for x, y in step:
                        step.backward(kit.loss(model, x, y))
                    kit.update(optimizer)
        return kit.bits(model)

    assert resumed(script, stop_at) == script(dir="unbroken")


def test_modes_that_the_script_now_sets_up_differently_are_the_scripts(torch_kit):
    def script(frozen, **settings):
        with contextlib.suppress(SystemExit), onward.start(dir="run", **settings) as run:
            run.track(model=(model := torch_kit.net()))
            torch_kit.freeze(model[frozen].bias)
            for step in run.steps(steps=2):
                if step.index == 0:
                    model[3].eval()
        return [model[n].bias.requires_grad for n in (0, 4)], model[3].training

    script(0, stop_at=1)
    assert script(4) == ([True, False], False)


def test_gradients_left_over_are_no_bare_backward_and_do_not_hide_the_best(torch_kit):
    def script(**settings):
        with onward.start(best="max test/score", **settings) as run:
            model = run.parallel(torch_kit.net())
            optimizer = torch_kit.optimizer("SGD", model.parameters(), 0.1)
            run.track(model=model, optimizers=[optimizer])
            for step in run.steps(onward.Loader(toys.arrays(), 4, micro_batch_size=2), steps=3):
                list(step)  # A first pass with no gradients, as GradCache makes.
                optimizer.zero_grad()
                for x, y in step:
                    step.backward(torch_kit.loss(model, x, y))
                optimizer.step()
            optimizer.zero_grad()
            with run.evaluate("test", onward.Loader([0], 1)) as evaluation:
                evaluation.log(score=1)
        return torch_kit.bits(model), onward.open_run(run.dir).load(step="best")

    assert resumed(script, 2) == script(dir="unbroken")
