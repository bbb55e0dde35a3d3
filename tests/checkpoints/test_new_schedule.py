"""A schedule that changes at a resume holds from the very next step."""

import contextlib

import pytest

import onward


def torch_schedulers(lr, optimizer, at):
    return {
        "function": lambda: lr.LambdaLR(optimizer, lambda n: min(1, (10 - n) / (11 - at))),
        "milestone": lambda: lr.MultiStepLR(optimizer, [2, at]),
        "sequence": lambda: lr.SequentialLR(
            optimizer, [lr.ConstantLR(optimizer, 1.0), lr.LinearLR(optimizer, 0.9, 0.1, 4)], [at]
        ),
        "unchanged decay": lambda: lr.ExponentialLR(optimizer, 0.9),
        "unchanged restarts": lambda: lr.CosineAnnealingWarmRestarts(optimizer, 4),
    }


def paddle_schedulers(lr, at):
    return {
        "function": lambda: lr.LambdaDecay(0.1, lambda n: min(1, (10 - n) / (11 - at))),
        "milestone": lambda: lr.MultiStepDecay(0.1, [2, at]),
        "sequence": lambda: lr.LinearWarmup(lr.PiecewiseDecay([at - 2], [0.1, 0.01]), 2, 0, 0.1),
        "unchanged decay": lambda: lr.CosineAnnealingDecay(0.1, 20),
        "unchanged restarts": lambda: lr.CosineAnnealingWarmRestarts(0.1, 4),
    }


@pytest.mark.parametrize(
    "kind", ["function", "milestone", "sequence", "unchanged decay", "unchanged restarts"]
)
def test_a_resume_with_a_new_schedule_gives_the_rates_of_a_run_that_planned_it(kit, kind):
    def rates(at, **settings):
        with contextlib.suppress(SystemExit), onward.start({"at": at}, **settings) as run:
            parameters = [kit.parameter([1.0])]
            if kit.is_torch:
                optimizer = kit.optimizer("SGD", parameters, 0.1)
                scheduler = torch_schedulers(kit.lib.optim.lr_scheduler, optimizer, at)[kind]()
                run.track(optimizer=optimizer, scheduler=scheduler)
            else:
                scheduler = paddle_schedulers(kit.lib.optimizer.lr, at)[kind]()
                run.track(optimizer=(optimizer := kit.optimizer("SGD", parameters, scheduler)))
            run.track(parameters=parameters)
            for _ in run.steps(steps=8):
                run.log(lr=optimizer.param_groups[0]["lr"] if kit.is_torch else optimizer.get_lr())
                optimizer.step()
                scheduler.step()
        return onward.open_run(run.dir).metrics

    rates(9, dir="run", stop_at=5)
    rates(5, dir="run", stop_at=5, resume=True)  # It takes no step, so the change is still to come.
    assert rates(5, dir="run") == rates(5, dir="planned")
