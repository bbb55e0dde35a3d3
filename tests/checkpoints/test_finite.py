"""Weights that turn NaN stop the run before they displace a good checkpoint."""

import math

import numpy as np
import pytest

import onward
from onward import OnwardError, backends
from onward.checkpoints.finite import not_finite
from onward.checkpoints.tensor_file import TensorFile

import toys


@pytest.mark.parametrize("logged", [True, False])
def test_weights_that_turn_nan_stop_the_run_and_displace_nothing(kit, logged, capsys):
    loader = onward.Loader(toys.arrays(), 4)

    def script():
        with onward.start(dir="run", checkpoint_every=1, keep=1) as run:
            run.track(model=(model := kit.net()))
            for step in run.steps(loader, steps=9):
                if step.index == 3:
                    kit.fill(model[0].bias, math.nan)
                for x, y in step:
                    run.log(loss=kit.loss(model, x, y) if logged else 0)

    with pytest.raises(
        OnwardError, match="After step 4, `model` has weights that are not finite: `0.bias`"
    ):
        script()
    assert onward.open_run("run").checkpoints == [3]
    report = f"`loss` is not finite at step 4. Its samples are {loader.indices(3).tolist()}."
    assert capsys.readouterr().err.count(report) == logged


def test_skipped_steps_and_infinities_on_purpose_do_not_stop_it(torch_kit):
    torch = torch_kit.lib
    with onward.start(dir="run", checkpoint_every=1) as run:
        model, scaler = torch_kit.net(), torch.amp.GradScaler("cpu", init_scale=2.0**127)
        model.register_buffer("mask", torch.tensor(-math.inf))
        model.forbidden = torch.nn.Parameter(torch.tensor(-math.inf))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run.track(model=model, optimizer=optimizer, scaler=scaler)
        for step in run.steps(onward.Loader(toys.arrays(), 4), steps=4):
            for x, y in step:
                step.backward(scaler.scale(torch_kit.loss(model, x, y) * 100))
            scaler.unscale_(optimizer)
            run.log(norm=torch.nn.utils.clip_grad_norm_(model.parameters(), 1))
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    assert not math.isfinite(onward.open_run("run").metrics[0]["norm"])
    assert onward.open_run("run").status == "finished"


@pytest.mark.parametrize("name", [name for name in backends.arrays.CARRIERS if "float" in name])
def test_the_check_agrees_with_torch_on_every_value_of_a_narrow_type(torch_kit, name):
    if not hasattr(torch_kit.lib, name):
        pytest.skip("this torch lacks the type")
    carrier = np.dtype(backends.arrays.CARRIERS[name])
    bits = np.arange(256**carrier.itemsize).astype(carrier)
    finite = backends.tensors_named("torch").from_numpy(bits, name).float().isfinite()
    record = TensorFile("", {n: (name, bits[n : n + 1]) for n in range(len(bits))})
    assert not_finite(record, record.tensors) == np.flatnonzero(~finite.numpy()).tolist()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    "name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "complex32", "complex64", "complex128"]
)
def test_nan_in_weights_of_any_type_is_never_saved(kit, name):
    if not hasattr(kit.lib, name):
        pytest.skip("this framework lacks the type")
    ops = backends.tensors_named(kit.name)
    good, bad = (kit.tensor([1.0, value], name) for value in (2.0, math.nan))
    if name == "float8_e4m3fn":  # Paddle's cast turns NaN into the largest number.
        bad = ops.from_numpy(np.uint8([0x38, 0x7F]), name)

    def script():
        with onward.start(dir="run", checkpoint_every=1, keep=1) as run:
            model = kit.Module()
            if kit.is_torch:
                model.weight = kit.nn.Parameter(good)
            else:
                model.weight = kit.lib.base.framework.EagerParamBase.from_tensor(good)
            run.track(model=model)
            for step in run.steps(steps=4):
                if step.index == 2:
                    ops.assign([model.weight], [bad])

    with pytest.raises(OnwardError, match="`model` has weights that are not finite: `weight`"):
        script()
    assert onward.open_run("run").checkpoints == [2]
