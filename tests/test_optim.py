import numpy as np
import pytest

import onward


def make(kit):
    class Net(kit.Module):
        def __init__(self):
            super().__init__()
            self.first, self.tied, self.frozen, self.embed = (kit.nn.Linear(2, 2) for _ in range(4))
            self.head = kit.nn.Linear(2, 1)
            self.tied.weight = self.first.weight
            self.home_made, self.position = (
                kit.parameter(np.ones((1, 2, 1, 1))),
                kit.parameter(np.ones((2, 2))),
            )
            kit.freeze(self.frozen.weight)

    net = Net()
    for parameter in net.parameters():
        kit.fill(parameter, 1.0)
    return net


def step_on_zero_gradients(kit, net, optimizer):
    (sum(parameter.sum() for parameter in net.parameters()) * 0).backward()
    kit.update(optimizer)
    return {
        name: round(float(value.mean()), 5)
        for name, value in kit.weights(net).items()
        if value.mean() != 1
    }


@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
def test_just_the_right_weights_decay_and_each_once(kit, kind):
    net = make(kit)
    optimizer = kit.optimizer(kind, onward.decay_groups(net, 0.5, skip=["position", "emb*"]), 0.1)
    changed = step_on_zero_gradients(kit, net, optimizer)
    assert changed == {"first.weight": 0.95, "tied.weight": 0.95, "head.weight": 0.95}


def test_a_tied_weight_is_skipped_by_either_name_and_a_stray_name_is_refused(kit):
    net = make(kit)
    decayed, spared = onward.decay_groups(net, 0.5, skip="tied.weight", skip_1d=False)
    assert [id(parameter) for parameter in spared["params"]] == [id(net.first.weight)]
    assert len(decayed["params"]) == 9
    with pytest.raises(onward.OnwardError, match="Did you mean `position`"):
        onward.decay_groups(net, 0.5, skip=["positoin"])


def test_set_lr_keeps_ratios_through_zero_and_a_resume(kit):
    def train(**settings):
        with onward.start(dir="run", **settings) as run:
            net = kit.nn.Linear(1, 1)
            slow = {"lr": 0.05} if kit.is_torch else {"learning_rate": 0.1}
            optimizer = kit.optimizer(
                "SGD", [{"params": [net.weight], **slow}, {"params": [net.bias]}], 0.5
            )
            kit.fill(net.weight, 0), kit.fill(net.bias, 0)
            run.track(net=net, optimizer=optimizer)
            for step in run.steps(steps=2):
                (net.weight.sum() + net.bias.sum()).backward()
                onward.set_lr(optimizer, 2 * step.index)
                kit.update(optimizer)
        return net.weight.item(), net.bias.item()

    with pytest.raises(SystemExit):
        train(stop_at=1)
    assert train() == pytest.approx((-0.2, -2))


@pytest.mark.parametrize("shape", [(3, 8), (8, 3), (4, 2, 3, 3), (1, 1)])
def test_orthogonal_is_orthogonal_and_seeded_by_the_framework(kit, shape):
    def drawn(seed):
        kit.seed(seed)
        parameter = kit.parameter(np.zeros(shape))
        assert onward.orthogonal_(parameter, gain=2) is parameter
        return kit.array(parameter).reshape(shape[0], -1)

    matrix = drawn(0)
    np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2, rtol=1e-5)
    assert np.array_equal(matrix, drawn(0))
    assert {np.sign(drawn(seed)[0, 0]) for seed in range(12)} == {-1, 1}


def test_an_orthogonal_layer_keeps_lengths_in_either_layout(kit):
    layer, x = kit.nn.Linear(3, 8), kit.tensor([[1.0, 2.0, 2.0]])
    onward.orthogonal_(layer.weight), kit.fill(layer.bias, 0)
    assert np.linalg.norm(kit.array(layer(x))) == pytest.approx(3)
    with pytest.raises(onward.OnwardError, match="two or more axes"):
        onward.orthogonal_(layer.bias)


def test_set_lr_keeps_ratios_between_rates_that_are_tensors(torch_kit):
    layer, tensor = torch_kit.nn.Linear(1, 1), torch_kit.tensor
    groups = [{"params": [layer.weight], "lr": tensor(1e-4)}, {"params": [layer.bias]}]
    optimizer = torch_kit.optimizer("AdamW", groups, tensor(1e-3))
    for _ in range(2):
        onward.set_lr(optimizer, 5e-4)
        assert [group["lr"].item() for group in optimizer.param_groups] == pytest.approx(
            [5e-5, 5e-4]
        )


@pytest.mark.parametrize("kit", ["paddle"], indirect=True)
def test_paddles_lamb_spares_biases_and_a_wrapping_optimizer_is_refused(kit):
    net = make(kit)
    optimizer = kit.optimizer("Lamb", onward.decay_groups(net, 0.5, skip=["position", "emb*"]), 0.1)
    assert set(step_on_zero_gradients(kit, net, optimizer)) == {
        "first.weight",
        "tied.weight",
        "head.weight",
    }
    with pytest.raises(onward.OnwardError, match="wraps another"), onward.start() as run:
        run.track(optimizer=kit.lib.incubate.LookAhead(kit.optimizer("SGD", net.parameters(), 0.1)))


def test_a_rate_of_zero_gives_no_ratio_to_keep(torch_kit):
    first, second = ({"params": [torch_kit.parameter([1.0])]} for _ in range(2))
    optimizer = torch_kit.optimizer("SGD", [first, {**second, "lr": 1e-5}], 0.0)
    with pytest.raises(onward.OnwardError, match="peak rate"):
        onward.set_lr(optimizer, 1e-3)


def test_decay_groups_advises_a_dry_run_for_lazy_layers(torch_kit):
    model = torch_kit.nn.LazyLinear(2)
    with pytest.raises(onward.OnwardError, match="`weight` belongs to a lazy layer.*dry run"):
        onward.decay_groups(model, 0.1)
    model(torch_kit.tensor([[1.0]]))
    assert [len(group["params"]) for group in onward.decay_groups(model, 0.1)] == [1, 1]


@pytest.mark.parametrize("scales", [(0.3, 0.7, 1.0), (0.3, 0.7), (0.7,), (0.0, 0.7, None)])
@pytest.mark.parametrize(("scaled", "default"), [(False, 0.1), (True, 0.1), (True, 0.001)])
def test_set_lr_applies_a_groups_lr_scale_once(torch_kit, scales, scaled, default):
    groups = [{"params": [torch_kit.parameter([1.0])]} for _ in scales]
    factors = [1.0 if scale is None else scale for scale in scales]
    for group, scale, factor in zip(groups, scales, factors, strict=True):
        group |= {} if scale is None else {"lr_scale": scale}
        group |= {"lr": 0.1 * factor} if scaled else {}
    optimizer = torch_kit.optimizer("SGD", groups, default)
    for lr in (0.0, 0.05, 0.02):
        onward.set_lr(optimizer, lr)
        assert [group["lr"] for group in optimizer.param_groups] == [lr * f for f in factors]


def test_groups_that_were_saved_ignoring_their_lr_scale_keep_their_rates(torch_kit):
    saved = {"lr_scale": 0.5, "base_lr": 0.1, "reference_lr": 0.1}
    optimizer = torch_kit.optimizer("SGD", [{"params": [torch_kit.parameter([1.0])], **saved}], 0.1)
    onward.set_lr(optimizer, 0.05)
    assert optimizer.param_groups[0]["lr"] == 0.05
