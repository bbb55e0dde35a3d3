"""The `deterministic` setting, as far as a CPU shows it."""

import pytest

import onward


@pytest.fixture
def torch(torch_kit):
    return torch_kit.lib


def mode(torch):
    if not torch.are_deterministic_algorithms_enabled():
        return False
    return torch.is_deterministic_algorithms_warn_only_enabled() or "strict"


def train(torch, **settings):
    with onward.start(**{"dir": "run", **settings}) as run:
        for _ in run.steps(steps=4):
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))  # It has no deterministic kernel.
        return mode(torch)


def test_by_default_an_operation_without_a_kernel_is_named_once_and_recorded(torch, capsys):
    assert (train(torch), mode(torch)) == (True, False)
    assert capsys.readouterr().err.count("`put_` has no deterministic kernel") == 1
    [finding] = onward.open_run("run").journal()["findings"]
    assert (finding["kind"], finding["subject"], finding["stops"]) == ("kernel", "put_", False)


def test_strict_makes_it_an_error_and_false_leaves_the_kernels_alone(torch, capsys):
    with pytest.raises(RuntimeError, match="put_ does not have a deterministic"):
        train(torch, deterministic="strict")
    assert train(torch, deterministic=False) is False
    assert "Kernels: the fastest" in capsys.readouterr().err


def test_the_scripts_own_flags_win_over_the_default_but_not_over_the_setting(torch):
    torch._C._set_deterministic_algorithms(True, warn_only=False)
    try:
        with onward.start(dir="default"):
            assert mode(torch) == "strict"
        assert (train(torch, deterministic=True), mode(torch)) == (True, "strict")
    finally:
        torch._C._set_deterministic_algorithms(False, warn_only=False)


def test_a_stored_run_keeps_its_mode_which_is_no_part_of_its_identity(torch):
    with pytest.raises(SystemExit):
        train(torch, dir=None, deterministic=False, stop_at=2)
    assert train(torch, dir=None) is False
    assert train(torch, dir=None, deterministic=True) is False
    assert train(torch, dir=None, deterministic=True, resume=True) is True
