import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onward
from onward import schedules


@given(st.integers(1, 60).flatmap(lambda n: st.tuples(st.just(n), st.integers(0, n))))
def test_a_cosine_is_continuous_reaches_its_peak_and_stays_at_its_floor(lengths):
    steps, warmup = lengths
    schedule = onward.warmup_cosine(2.0, steps=steps, warmup=warmup, start=0.5, end=0.1)
    rates = [schedule(step) for step in range(steps + 3)]
    assert max(rates) == rates[warmup] == 2.0
    assert rates[-2:] == [0.1, 0.1]
    assert rates[:warmup] == pytest.approx(np.linspace(0.5, 2.0, warmup + 1)[:-1])
    for step in range(warmup, steps):
        cosine = math.cos(math.pi * (step - warmup) / (steps - warmup))
        assert rates[step] == pytest.approx(0.1 + 1.9 * (1 + cosine) / 2)


def test_they_agree_with_torchs_own(torch_kit):
    optim = torch_kit.lib.optim
    pairs = [
        (onward.warmup_cosine(0.3, steps=20, end=0.01), "CosineAnnealingLR", (20, 0.01)),
        (schedules.warmup_linear(0.3, steps=20), "LinearLR", (1.0, 0.0, 20)),
        (schedules.warmup_step(0.3, milestones=[5, 9]), "MultiStepLR", ([5, 9],)),
    ]
    for ours, name, arguments in pairs:
        optimizer = optim.SGD(torch_kit.net().parameters(), 0.3)
        theirs = getattr(optim.lr_scheduler, name)(optimizer, *arguments)
        for step in range(21):
            assert ours(step) == pytest.approx(theirs.get_last_lr()[0], abs=1e-12)
            optimizer.step()
            theirs.step()


def test_a_warm_up_that_cannot_be_is_refused():
    for options in ({"warmup": 11}, {"warmup": 0.1}, {"warmup": -1}):
        with pytest.raises(onward.OnwardError, match="warm"):
            onward.warmup_cosine(1.0, steps=10, **options)
    with pytest.raises(onward.OnwardError, match="do not fit"):
        schedules.warmup_stable_decay(1.0, steps=10, warmup=6, decay=5)
