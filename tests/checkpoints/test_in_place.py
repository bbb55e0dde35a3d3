"""A restore keeps the memory of an optimizer's state, which a captured CUDA graph points to."""

import copy

import numpy as np
import pytest

import onward
from onward import backends
from onward.checkpoints.stages import Saved
from onward.checkpoints.tensor_file import TensorFile
from onward.checkpoints.tracked import Tracked
from onward.checkpoints.tree import flatten

import toys
from resuming import resumed


def train(kit, model, optimizer):
    kit.loss(model, *map(kit.tensor, toys.arrays())).backward()
    kit.update(optimizer)


def tensors_of(optimizer):
    return flatten(backends.owner_of(optimizer).training.state(optimizer), "optimizer")[1]


def addresses_in(optimizer):
    return {key: x.data_ptr() for key, x in tensors_of(optimizer).items()}


def saved_and_restored(obj, change):
    tracked = Tracked("obj", obj)
    file = copy.deepcopy(TensorFile.of_flat(*tracked.flat()))
    change()
    tracked.restore(Saved([[file]]))


def test_each_moment_gets_its_saved_values_in_the_memory_that_it_has(kit):
    model = kit.net()
    optimizer = kit.optimizer("AdamW", model.parameters(), 0.01)
    train(kit, model, optimizer)
    held, addresses = tensors_of(optimizer), addresses_in(optimizer)
    values = {key: kit.array(x) for key, x in held.items()}
    saved_and_restored(optimizer, lambda: train(kit, model, optimizer))
    assert addresses_in(optimizer) == addresses
    np.testing.assert_equal({key: kit.array(x) for key, x in held.items()}, values)


class Nested:
    """A wrapper whose `state_dict` does not have torch's layout."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, Nested], ids=["plain", "wrapped"])
@pytest.mark.parametrize("captured", ["before track", "after track"])
def test_a_step_that_was_captured_with_its_tensors_resumes_exactly(torch_kit, wrap, captured):
    torch = torch_kit.lib

    def capture(optimizer):
        """As a CUDA graph does, the result uses the tensors that the optimizer has now."""
        [group] = optimizer.param_groups
        weights, lr, betas = list(group["params"]), group["lr"], group["betas"]
        for weight in weights:
            weight.grad = torch.zeros_like(weight)
        before = [weight.detach().clone() for weight in weights]
        optimizer.step()  # The warm-up, which makes the state.
        torch._foreach_copy_([weight.data for weight in weights], before)
        names = ("exp_avg", "exp_avg_sq", "step")
        first, second, steps = ([optimizer.state[w][name] for w in weights] for name in names)
        tensors = weights, [weight.grad for weight in weights], first, second, [], steps
        options = {"amsgrad": False, "weight_decay": 0, "eps": 1e-8, "maximize": False}
        options |= {"lr": lr, "beta1": betas[0], "beta2": betas[1]}
        return torch.no_grad()(lambda: torch.optim._functional.adam(*tensors, **options))

    def script(**settings):
        with onward.start(**settings) as run:
            model, betas = torch_kit.net(), (torch.tensor(0.9), torch.tensor(0.99))
            optimizer = wrap(torch.optim.Adam(model.parameters(), torch.tensor(0.01), betas))
            replay = capture(optimizer) if captured == "before track" else None
            run.track(model=model, optimizer=optimizer)
            replay = replay or capture(optimizer)
            for step in run.steps(onward.Loader(toys.arrays(), 8), steps=6):
                optimizer.zero_grad(set_to_none=False)
                for x, y in step:
                    step.backward(torch_kit.loss(model, x, y))
                optimizer.param_groups[0]["lr"].mul_(0.9)
                optimizer.param_groups[0]["betas"][0].mul_(0.99)
                replay()
        return torch_kit.bits(model, getattr(optimizer, "inner", optimizer))

    assert resumed(script, 3) == script(dir="unbroken")


def test_memory_that_an_entry_shares_or_that_does_not_fit_is_left_alone(torch_kit):
    torch = torch_kit.lib
    weight, zero = torch.nn.Parameter(torch.ones(2)), torch.zeros(2)
    weight.grad, optimizer = torch.ones(2), torch.optim.SGD([weight])
    now = {"a": zero, "b": zero, "weight": weight.data[:], "gradient": weight.grad}
    now |= {"expanded": torch.zeros(1).expand(2), "longer": torch.zeros(3)}
    now |= {"double": torch.zeros(2).double(), "tied": torch.zeros(2), "twin": torch.zeros(2)}
    then = {name: torch.tensor([2.0, n]) for n, name in enumerate(now)}
    optimizer.state[weight] = then = then | {"twin": then["tied"]}
    saved_and_restored(optimizer, lambda: optimizer.state.update({weight: dict(now)}))
    state = optimizer.state[weight]
    torch.testing.assert_close(state, then)
    assert state["twin"] is state["tied"]
    assert (weight.tolist(), weight.grad.tolist(), zero.tolist()) == ([1, 1], [1, 1], [0, 0])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("kind", ["model", "optimizer"])
def test_a_dict_may_hold_an_object_beside_what_was_once_its_state_dict(torch_kit, kind, order):
    model = torch_kit.net()
    optimizer = torch_kit.optimizer("AdamW", model.parameters(), 0.01)
    train(torch_kit, model, optimizer)
    obj = model if kind == "model" else optimizer
    both = dict([("obj", obj), ("best", copy.deepcopy(obj.state_dict()))][::order])
    train(torch_kit, model, optimizer)
    expected = copy.deepcopy([flatten(x, "x")[1] for x in (obj.state_dict(), both["best"])])
    saved_and_restored(both, lambda: both.update(best=obj.state_dict()))
    found = [flatten(x, "x")[1] for x in (obj.state_dict(), both["best"])]
    torch_kit.lib.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("order", [1, -1])
def test_so_may_two_tracked_objects(torch_kit, order):
    def script(**settings):
        with onward.start(**settings) as run:
            model = torch_kit.net()
            optimizer = torch_kit.optimizer("AdamW", model.parameters(), 0.01)
            train(torch_kit, model, optimizer)
            best, before = optimizer.state_dict(), addresses_in(optimizer)
            run.track(model=model, **dict([("optimizer", optimizer), ("best", best)][::order]))
            for step in run.steps(steps=4):
                train(torch_kit, model, optimizer)
                if step.index == 0:
                    best.update(copy.deepcopy(optimizer.state_dict()))
        assert addresses_in(optimizer) == before
        return [tensors_of(optimizer), flatten(best, "best")[1]]

    torch_kit.lib.testing.assert_close(resumed(script, 2), script(dir="unbroken"), rtol=0, atol=0)
