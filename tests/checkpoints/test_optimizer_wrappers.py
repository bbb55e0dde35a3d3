"""A wrapper that is no subclass of the framework's optimizer is saved as an optimizer."""

import contextlib

import numpy as np
import pytest

import onward
from onward import backends
from onward.checkpoints.manifest import read
from onward.checkpoints.stages import Saved
from onward.checkpoints.tensor_file import TensorFile
from onward.checkpoints.tracked import Tracked

import toys
from resuming import resumed


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Counting:
    """Skips every third update. It has state of its own, and holds on to the inner groups."""

    def __init__(self, inner):
        self.inner, self.calls = inner, 0
        if hasattr(inner, "param_groups"):
            self.param_groups, self.zero_grad = inner.param_groups, inner.zero_grad
        else:
            self.clear_grad = inner.clear_grad

    def step(self):
        self.calls += 1
        if self.calls % 3:
            self.inner.step()

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]
        self.inner.load_state_dict(state["inner"])

    def set_state_dict(self, state):
        self.calls = state["calls"]
        self.inner.set_state_dict(state["inner"])


def new_names(kit):
    """Paddle generates its names from the start again, as it does in a new process."""
    return contextlib.nullcontext() if kit.is_torch else kit.lib.utils.unique_name.guard()


wrappers = pytest.mark.parametrize("wrap", [Forwarding, Counting])


@wrappers
def test_leftover_gradients_and_set_lr_resume_to_the_same_bits(kit, wrap):
    def script(**settings):
        with onward.start(**settings) as run:
            model = kit.net(norm=False)
            optimizer = wrap(kit.optimizer("Adam", model.parameters(), 0.1))
            run.track(model=model, optimizer=optimizer)
            for step in run.steps(onward.Loader(toys.arrays(), 4), steps=8):
                for x, y in step:
                    step.backward(kit.loss(model, x, y))
                if step.index % 2:
                    onward.set_lr(optimizer, 0.1 / step.index)
                    kit.update(optimizer)
        return kit.bits(model)

    assert resumed(script, 3) == script(dir="unbroken")
    assert read(max(onward.open_run("run").dir.glob("*/step-*"))).kinds["optimizer"] == "optimizer"


@wrappers
def test_a_new_rate_holds(kit, wrap):
    def script(lr, **settings):
        with onward.start({"lr": lr}, dir="run", **settings) as run:
            inner = kit.optimizer("SGD", kit.net(norm=False).parameters(), lr)
            run.track(optimizer=wrap(inner))
            for _ in run.steps(steps=4):
                pass
        return backends.named(kit.name).training.rates(inner)

    with pytest.raises(SystemExit):
        script(0.5, stop_at=2)
    assert script(0.25, resume=True) == [0.25]


@wrappers
def test_the_plain_state_dict_of_format_1_is_restored(kit, wrap):
    def stepped(model, optimizer):
        kit.loss(model, *map(kit.tensor, toys.arrays(4))).backward()
        kit.update(optimizer)
        return kit.weights(model)

    with new_names(kit):
        saved = kit.net(norm=False)
    with new_names(kit):
        loaded = kit.net(norm=False)
    first, second = (wrap(kit.optimizer("Adam", m.parameters(), 0.1)) for m in (saved, loaded))
    for model in (saved, loaded):
        model.eval()
    with new_names(kit):
        stepped(saved, first), stepped(saved, first)
    Tracked("model", loaded).restore(Saved([[TensorFile.of(saved.state_dict(), "model")]]))
    Tracked("optimizer", second).restore(Saved([[TensorFile.of(first.state_dict(), "optimizer")]]))
    for _ in range(2):
        with new_names(kit):
            np.testing.assert_equal(stepped(loaded, second), stepped(saved, first))


def test_a_run_that_stored_a_wrapper_as_an_object_continues(torch_kit, monkeypatch):
    def script(**settings):
        with onward.start(**settings) as run:
            model = torch_kit.net(norm=False)
            optimizer = Counting(torch_kit.optimizer("Adam", model.parameters(), 0.1))
            run.track(model=model, optimizer=optimizer)
            for step in run.steps(onward.Loader(toys.arrays(), 4), steps=6):
                for x, y in step:
                    step.backward(torch_kit.loss(model, x, y))
                torch_kit.update(optimizer)
        return torch_kit.bits(model)

    with monkeypatch.context() as patch:
        patch.setattr("onward.backends.torch.optimizers.is_wrapper", lambda obj: False)
        with pytest.raises(SystemExit):
            script(dir="run", stop_at=2)
    assert read(max(onward.open_run("run").dir.glob("*/step-*"))).kinds["optimizer"] == "object"
    assert script(dir="run") == script(dir="unbroken")
