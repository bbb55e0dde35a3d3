"""Schedulers that hold another scheduler or a function."""

import contextlib
import functools

import pytest

import onward

from resuming import resumed


def warm_up_then_decay(torch, optimizer):
    schedulers = torch.optim.lr_scheduler

    class WarmUp(schedulers.LRScheduler):
        def __init__(self, after_scheduler):
            self.after_scheduler, self.ramp = after_scheduler, lambda n: (n + 1) / 2
            super().__init__(optimizer)

        def get_lr(self):
            if self.last_epoch < 2:
                return [rate * self.ramp(self.last_epoch) for rate in self.base_lrs]
            self.after_scheduler.step()
            return self.after_scheduler.get_last_lr()

    return WarmUp(schedulers.CosineAnnealingLR(optimizer, 9))


def inside_a_sequence(torch, optimizer):
    schedulers = torch.optim.lr_scheduler
    parts = [schedulers.ConstantLR(optimizer), warm_up_then_decay(torch, optimizer)]
    return schedulers.SequentialLR(optimizer, parts, [1])


def without_a_base_class(torch, optimizer):
    class Decay:
        factor = 1.0

        def __call__(self):
            self.factor *= 0.9
            return self.factor

    class Plain:
        def __init__(self):
            self.optimizer, self.rules = optimizer, [Decay(), functools.partial(pow, 0.5, 2)]

        def step(self):
            self.optimizer.param_groups[0]["lr"] = self.rules[0]() * self.rules[1]()

        def state_dict(self):
            return {key: value for key, value in vars(self).items() if key != "optimizer"}

        def load_state_dict(self, state):
            vars(self).update(state)

    return Plain()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [warm_up_then_decay, inside_a_sequence, without_a_base_class])
@pytest.mark.parametrize("stop_at", [1, 5])
def test_a_torch_scheduler_goes_on_with_the_same_rates(torch_kit, make, stop_at):
    def script(**settings):
        with onward.start(**settings) as run:
            optimizer = torch_kit.optimizer("SGD", torch_kit.net().parameters(), 0.1)
            run.track(scheduler=(scheduler := make(torch_kit.lib, optimizer)))
            run.track(optimizer=optimizer, rates=(rates := []))
            for _ in run.steps(steps=9):
                rates.append(optimizer.param_groups[0]["lr"])
                optimizer.step(), scheduler.step()
        return rates

    assert resumed(script, stop_at) == script(dir="unbroken")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kit", ["paddle"], indirect=True)
@pytest.mark.parametrize("custom", [False, True])
def test_a_paddle_scheduler_goes_on_with_the_same_rates(kit, custom):
    lr = kit.lib.optimizer.lr

    class Halved(lr.LRScheduler):
        def __init__(self, inner):
            self.inner = inner
            super().__init__(0.1)

        def get_lr(self):
            self.inner.step()
            return self.inner() / 2

    def script(**settings):
        with onward.start(**settings) as run:
            inner = lr.CosineAnnealingWarmRestarts(0.1, 2, 2)
            rate = Halved(inner) if custom else lr.LinearWarmup(inner, 2, 0.0, 0.1)
            optimizer = kit.optimizer("SGD", kit.net().parameters(), rate)
            run.track(optimizer=optimizer, rates=(rates := []))
            for _ in run.steps(steps=12):
                rates.append(optimizer.get_lr())
                rate.step()
        return rates

    assert resumed(script, 6) == script(dir="unbroken")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kit", ["paddle"], indirect=True)
def test_a_new_rate_holds_at_once_after_paddles_warm_up(kit):
    lr, seen = kit.lib.optimizer.lr, []

    def script(peak, **settings):
        with (
            contextlib.suppress(SystemExit),
            onward.start({"peak": peak}, dir="run", **settings) as run,
        ):
            rate = lr.LinearWarmup(lr.ExponentialDecay(peak, 0.5), 1, 0.0, peak)
            run.track(optimizer=kit.optimizer("SGD", kit.net().parameters(), rate))
            for _ in run.steps(steps=5):
                seen.append(rate())
                rate.step()

    script(1.0, stop_at=3), script(8.0, resume=True)
    assert seen == [0, 1, 0.5, 2, 1]
