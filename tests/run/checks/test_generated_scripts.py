"""A few of the scripts that `make scripts` builds from a menu."""

import pytest

import generated


@pytest.mark.parametrize("seed", range(10))
def test_a_script_is_exact_or_refused_and_a_correct_one_is_exact(seed):
    allowed = {"exact", "refused"} if generated.generate(seed).mistake else {"exact"}
    assert generated.outcome(seed) in allowed
