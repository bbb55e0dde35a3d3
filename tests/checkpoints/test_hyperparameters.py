"""A hyperparameter that the script changes overrides the checkpoint's."""

import contextlib

import numpy as np
import pytest

import onward


@pytest.mark.parametrize("scheduler", [None, "MultiStepLR", "LambdaLR"])
def test_new_hyperparameters_hold_and_unchanged_ones_undo_nothing(torch_kit, scheduler):
    torch, seen = torch_kit.lib, []

    def script(lr, decay, **settings):
        with (
            contextlib.suppress(SystemExit),
            onward.start({"lr": lr, "decay": decay}, dir="run", **settings) as run,
        ):
            model = torch.nn.Linear(1, 1)
            optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=decay)
            rule = [1] if scheduler == "MultiStepLR" else lambda step: 0.1 if step else 1
            schedulers = (
                [getattr(torch.optim.lr_scheduler, scheduler)(optimizer, rule)] if scheduler else []
            )
            run.track(model=model, optimizer=optimizer, schedulers=schedulers)
            for _ in run.steps(steps=6):
                model.weight.sum().backward()
                torch_kit.update(optimizer)
                [group] = optimizer.param_groups
                seen.append(
                    (group["lr"], group["weight_decay"], int(optimizer.state[model.weight]["step"]))
                )
                [each.step() for each in schedulers]

    script(0.1, 0.5, stop_at=2), script(0.1, 0.5, stop_at=3)
    script(0.4, 0.0, stop_at=5, resume=True), script(0.4, 0.0)
    factor = 0.1 if scheduler else 1
    later = [(0.1 * factor, 0.5)] * 2 + [(0.4 * factor, 0.0)] * 3
    np.testing.assert_allclose(seen, [(*pair, n) for n, pair in enumerate([(0.1, 0.5), *later], 1)])


@pytest.mark.parametrize("kit", ["paddle"], indirect=True)
@pytest.mark.parametrize("scheduled", [False, True])
def test_a_new_rate_holds_on_paddle(kit, scheduled):
    seen = []

    def script(lr, **settings):
        with (
            contextlib.suppress(SystemExit),
            onward.start({"lr": lr}, dir="run", **settings) as run,
        ):
            rate = kit.lib.optimizer.lr.MultiStepDecay(lr, [1]) if scheduled else lr
            optimizer = kit.optimizer("Momentum", kit.net().parameters(), rate)
            run.track(optimizer=optimizer)
            for _ in run.steps(steps=5):
                seen.append(optimizer.get_lr())
                rate.step() if scheduled else optimizer.set_lr(lr / 10)

    script(1.0, stop_at=2), script(1.0, stop_at=3), script(4.0, resume=True)
    assert seen == pytest.approx([1, 0.1, 0.1, 0.4, 0.4])
