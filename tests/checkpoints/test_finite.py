"""Weights that turn NaN stop the run before they displace a good checkpoint."""

import math

import pytest

import onward
from onward import OnwardError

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
