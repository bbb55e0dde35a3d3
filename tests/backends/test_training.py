"""The `Training` protocol, on torch and Paddle. Wrapped models are in `test_ranks.py`."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

from onward import backends

import toys


@pytest.fixture
def training(kit):
    return backends.named(kit.name).training


def ids(tensors):
    return [id(x) for x in tensors]


def halving(kit, parameters):
    """Adam, and a scheduler that halves its rate of 0.1 at each step."""
    if kit.is_torch:
        optimizer = kit.optimizer("Adam", parameters, 0.1)
        return optimizer, kit.lib.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    scheduler = kit.lib.optimizer.lr.StepDecay(0.1, 1, 0.5)
    return kit.optimizer("Adam", parameters, scheduler), scheduler


def trio(kit):
    model = kit.net(dropout=0.0)
    return model, *halving(kit, model.parameters())


def train(kit, model, optimizer, scheduler, steps):
    x, y = map(kit.tensor, toys.arrays(8))
    for _ in range(steps):
        kit.loss(model, x, y).backward()
        kit.update(optimizer)
        scheduler.step()


def copied(kit, state):
    """A state with new tensors, as if it had been stored and read."""
    if isinstance(state, dict):
        return {key: copied(kit, value) for key, value in state.items()}
    return state.detach().clone() if isinstance(state, kit.lib.Tensor) else copy.deepcopy(state)


def test_kind_tells_the_frameworks_objects_apart(kit, training):
    objects = [*trio(kit), kit.tensor([1.0]), {}, np.random.default_rng()]
    kinds = [training.kind(obj) for obj in objects]
    assert kinds == ["model", "optimizer", "scheduler", None, None, None]


def test_new_objects_that_load_a_state_train_on_to_the_same_bits(kit, training):
    unbroken, resumed = trio(kit), trio(kit)  # Paddle gives the second ones other names.
    train(kit, *unbroken, steps=2)
    for source, target in zip(unbroken, resumed, strict=True):
        training.load(target, copied(kit, training.state(source)))
    for objects in (unbroken, resumed):
        train(kit, *objects, steps=2)
    assert kit.bits(*resumed[:2]) == kit.bits(*unbroken[:2])
    assert training.rates(resumed[1]) == [0.1 / 16]


def test_a_torch_generator_goes_on_from_its_state(torch_kit):
    torch, training = torch_kit.lib, backends.named("torch").training
    source, target = torch.Generator().manual_seed(1), torch.Generator()
    assert training.kind(source) == "generator"
    training.load(target, training.state(source))
    assert torch.rand(1, generator=target) == torch.rand(1, generator=source)


def test_an_optimizers_state_has_torchs_layout(kit, training):
    weights = [kit.parameter([1.0]), kit.parameter([1.0, 2.0])]
    optimizer = kit.optimizer("Adam", weights, 0.1)
    (weights[1] * 3).sum().backward()
    optimizer.step()
    state = training.state(optimizer)
    [group] = state["param_groups"]
    assert (group["params"], group["lr"], list(state["state"])) == ([0, 1], 0.1, [1])
    first_moment = state["state"][1]["exp_avg" if kit.is_torch else "moment1"]
    assert_allclose(kit.array(first_moment), [0.3, 0.3], rtol=1e-6)


def test_a_model_copies_from_a_partial_state(kit, training):
    model, bias = kit.net(), kit.tensor(np.ones(16))
    parameters, expected = ids(model.parameters()), {**kit.weights(model), "0.bias": np.ones(16)}
    assert list(training.state(model)) == list(model.state_dict())
    training.load(model, {"0.bias": bias})
    bias[0] = 5
    assert_equal(kit.weights(model), expected)
    assert ids(model.parameters()) == parameters


def test_a_tied_parameter_is_listed_under_each_of_its_names(kit, training):
    model = kit.nn.Sequential(kit.nn.Linear(2, 2), kit.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    found = training.parameters(model)
    assert sorted(found) == sorted(training.state(model)) == sorted(model.state_dict())
    assert found["0.weight"] is found["1.weight"] is model[0].weight


def test_layers_are_listed_by_name_with_parents_first(kit, training):
    model = kit.nn.Sequential(kit.nn.Sequential(kit.nn.Tanh()), kit.nn.Dropout())
    expected = {"": model, "0": model[0], "0.0": model[0][0], "1": model[1]}
    assert list(training.layers(model).items()) == list(expected.items())


def test_buffers_are_the_saved_tensors_that_a_forward_pass_may_change(kit, training):
    model = kit.net()
    before = kit.weights(model)
    model(kit.tensor(toys.arrays(8)[0]))
    changed = [key for key, value in kit.weights(model).items() if (value != before[key]).any()]
    model.register_buffer("saved", kit.tensor([1.0]))
    model.register_buffer("unsaved", kit.tensor([1.0]), False)
    expected = [model.state_dict()[key].data_ptr() for key in [*changed, "saved"]]
    assert len(changed) >= 2
    assert sorted(x.data_ptr() for x in training.buffers(model)) == sorted(expected)


def test_statistics_are_what_a_forward_pass_changes_in_normalisation_layers(kit, training):
    model = kit.net()
    model.register_buffer("queue", kit.tensor([1.0]))
    before = kit.weights(model)
    model(kit.tensor(toys.arrays(8)[0]))
    changed = [key for key, value in kit.weights(model).items() if (value != before[key]).any()]
    expected = [model.state_dict()[key].data_ptr() for key in changed]
    assert len(changed) >= 2
    assert sorted(x.data_ptr() for x in training.statistics(model)) == sorted(expected)


def test_instance_norm_has_statistics_only_if_it_keeps_them(torch_kit):
    nn, training = torch_kit.nn, backends.named("torch").training
    keeping = nn.InstanceNorm1d(2, track_running_stats=True)
    assert ids(training.statistics(keeping)) == ids(keeping.buffers())
    assert training.statistics(nn.InstanceNorm1d(2, affine=True)) == []


@pytest.mark.parametrize("persistent", [False, True])
def test_a_layers_own_buffer_can_be_added_replaced_and_removed(kit, training, persistent):
    layer = kit.nn.Sequential(kit.net())
    for buffer in (None, kit.tensor([1.0]), kit.tensor([1.0, 2.0])):
        training.set_buffer(layer, "queue", buffer, persistent)
        [(name, (found, is_saved))] = training.buffers_of_layer(layer).items()
        assert (name, is_saved) == ("queue", persistent)
        assert found is layer.queue is buffer
    assert ("queue" in layer.state_dict()) == persistent
    training.remove_buffer(layer, "queue")
    assert (training.buffers_of_layer(layer), hasattr(layer, "queue")) == ({}, False)


def test_an_ordinary_layer_has_no_metric_state(kit, training):
    assert training.metric_state(kit.net()) == {}


def test_a_metric_goes_on_from_its_state(torch_kit):
    training = backends.named("torch").training
    source, target = (pytest.importorskip("torchmetrics").MeanMetric() for _ in range(2))
    source.update(1.0)
    training.load_metric(target, copied(torch_kit, training.metric_state(source)))
    target.update(2.0)
    assert target.compute() == 1.5


def test_a_wrapper_is_an_optimizer_and_lists_those_inside_it(kit, training):
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    bare = kit.optimizer("SGD", [weight := kit.parameter([1.0])], 0.5)
    outer = Wrapper(Wrapper(bare))
    assert (training.kind(outer), training.kind(Wrapper(kit.net()))) == ("optimizer", None)
    assert training.inner_optimizers(outer) == [outer.inner, bare]
    assert (ids(training.optimized(outer)), training.rates(outer)) == ([id(weight)], [0.5])


def test_optimized_lists_the_parameters_of_all_groups_in_order(kit, training):
    a, b, c = (kit.parameter([1.0]) for _ in range(3))
    for given in ([c, a, b], [{"params": [c]}, {"params": [a, b]}]):
        assert ids(training.optimized(kit.optimizer("SGD", given, 0.1))) == ids([c, a, b])


def test_a_frozen_parameter_gets_no_gradient_until_it_is_unfrozen(kit, training):
    weight, other = kit.parameter([1.0]), kit.parameter([2.0])
    training.set_trainable(weight, False)
    assert [training.is_trainable(x) for x in (weight, weight * 2, other * 2)] == [0, 0, 1]
    (weight * other).sum().backward()
    assert training.gradient(weight) is None
    training.set_trainable(weight, True)
    (weight * other).sum().backward()
    assert kit.array(training.gradient(weight)).tolist() == [2]


def test_a_gradient_that_was_set_is_added_to_and_can_be_removed(kit, training):
    weight = kit.parameter([1.0, 2.0])
    for _ in range(2):  # The second time comes after a removal.
        gradient = training.new_gradient(weight)
        assert (gradient.shape, gradient.dtype) == (weight.shape, weight.dtype)
        gradient[:] = 10
        training.set_gradient(weight, gradient)
        (weight * weight).sum().backward()
        assert kit.array(weight.grad).tolist() == [12, 14]
        training.set_gradient(weight, None)
        assert training.gradient(weight) is None
    assert kit.array(weight).tolist() == [1, 2]


def test_a_sparse_gradient_is_rebuilt_from_its_dense_parts(kit, training):
    source, target = (kit.nn.Embedding(4, 2, sparse=True) for _ in range(2))
    kit.fill(target.weight, 0)
    source(kit.tensor([3, 1, 3])).sum().backward()
    parts = training.sparse_parts(training.gradient(source.weight))
    tensors = backends.tensors_named(kit.name)
    assert all(tensors.is_dense(part) for part in parts.values() if tensors.is_tensor(part))
    training.set_sparse_gradient(target.weight, copied(kit, parts))
    assert not tensors.is_dense(training.gradient(target.weight))
    kit.optimizer("SGD", target.parameters(), 1.0).step()
    assert kit.array(target.weight).tolist() == [[0, 0], [-1, -1], [0, 0], [-2, -2]]


def test_evaluating_switches_modes_and_gradients_off_and_puts_each_back(kit, training):
    model, x = kit.net(), kit.tensor(toys.arrays(8)[0])
    model[1].eval()  # As with frozen batch norm.
    layers = [model, *model.children()]
    modes = [layer.training for layer in layers]
    with training.evaluating([model]):
        assert not any(layer.training for layer in layers)
        assert not training.is_trainable(model(x))
    assert [layer.training for layer in layers] == modes
    with pytest.raises(KeyError), training.evaluating([model]):
        raise KeyError
    assert [layer.training for layer in layers] == modes
    assert training.is_trainable(model(x))


def test_set_lr_keeps_the_ratio_between_groups_even_through_zero(kit, training):
    fast, slow = kit.parameter([0.0]), kit.parameter([0.0])
    half = {"lr": 0.5} if kit.is_torch else {"learning_rate": 0.5}
    optimizer = kit.optimizer("SGD", [{"params": [fast]}, {"params": [slow], **half}], 1.0)
    training.set_lr(optimizer, 0.0)
    training.set_lr(optimizer, 0.25)
    (fast + slow).sum().backward()
    optimizer.step()
    assert (fast.item(), slow.item()) == (-0.25, -0.125)
    assert training.rates(optimizer) == ([0.25, 0.125] if kit.is_torch else [0.25])


def test_the_decay_keys_set_a_groups_weight_decay(kit, training):
    weight = kit.parameter([1.0])
    group = {"params": [weight], **dict.fromkeys(training.DECAY_KEYS, 0.5)}
    optimizer = kit.optimizer("AdamW", [group], 0.5)
    (weight * 0).sum().backward()
    optimizer.step()
    assert weight.item() == 1 - 0.5 * 0.5


def test_a_gradient_hook_sees_a_parameter_that_is_unfrozen_later_until_it_is_removed(kit):
    sync, weight, seen = backends.named(kit.name).sync, kit.parameter([2.0]), []

    def hook():
        sync.after_this_backward(lambda: seen.append(weight.grad.item()))

    kit.freeze(weight)
    remove = sync.on_gradient(weight, hook)
    assert not backends.named(kit.name).training.is_trainable(weight)
    kit.freeze(weight, False)
    (weight * 3).sum().backward()
    remove()
    (weight * 3).sum().backward()
    assert seen == [3]


def test_it_knows_whether_gradients_are_on(kit):
    sync = backends.named(kit.name).sync
    with kit.lib.no_grad():
        assert not sync.gradients_are_on()
    assert sync.gradients_are_on()


def test_the_last_seed_outlasts_draws(kit):
    tensors = backends.named(kit.name).tensors
    kit.seed(41), kit.draw()
    assert tensors.last_seed() == 41


def test_a_schedulers_last_step_can_be_made_again_on_a_copy_that_reaches_no_optimizer(kit):
    training, rates = backends.named(kit.name).training, [1.0, 0.5, 0.25]
    parameters = [kit.parameter([1.0])]
    if kit.is_torch:
        optimizer = kit.optimizer("SGD", parameters, 1.0)
        scheduler = kit.lib.optim.lr_scheduler.LambdaLR(optimizer, lambda n: rates[n])
    else:
        scheduler = kit.lib.optimizer.lr.LambdaDecay(1.0, lambda n: rates[n])
        optimizer = kit.optimizer("SGD", parameters, scheduler)
    assert training.scheduler_in(optimizer) is (None if kit.is_torch else scheduler)

    def rate():
        return optimizer.param_groups[0]["lr"] if kit.is_torch else optimizer.get_lr()

    optimizer.step(), scheduler.step()
    rates[1] = 0.75
    training.step_again(training.detached_scheduler(scheduler))
    assert rate() == 0.5
    training.step_again(scheduler)
    assert (rate(), scheduler.last_epoch) == (0.75, 1)
