"""The `Devices` protocol on the CPU. `tests/run/test_gpu.py` trains on a GPU."""

import json

import numpy as np
import pytest

from onward import OnwardError, backends
from onward.backends.gpus import gpu_number


@pytest.fixture
def devices(kit):
    return backends.named(kit.name).devices


def test_the_cpu_is_no_accelerator_and_a_model_moved_there_stays_as_it_is(kit, devices):
    cpu, model = devices.select_device("cpu", local_rank=3), kit.net()
    parameters, weights = list(map(id, model.parameters())), kit.weights(model)
    assert cpu == kit.lib.device("cpu") if kit.is_torch else isinstance(cpu, kit.lib.CPUPlace)
    assert not devices.is_accelerator(cpu)
    assert devices.peak_memory(cpu) == 0
    devices.place(model, cpu)
    assert list(map(id, model.parameters())) == parameters
    np.testing.assert_equal(kit.weights(model), weights)


def test_a_gpu_that_is_not_there_is_refused(devices):
    with pytest.raises(OnwardError, match="has no GPU: `device` is 99"):
        devices.select_device("99", 0)


def test_each_local_rank_takes_its_own_gpu(monkeypatch):
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    assert [gpu_number(None, 1, 4), gpu_number("2,3", 1, 4), gpu_number("gpu", 3, 1)] == [1, 3, 0]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")  # Under torchrun, the one GPU is the only one.
    with pytest.raises(OnwardError, match="Local rank 3 has no GPU"):
        gpu_number("gpu", 3, 1)


def test_the_environment_names_the_version_and_the_hardware_in_json(kit, devices):
    found = devices.environment(devices.select_device("cpu", 0))
    assert json.loads(json.dumps(found)) == found
    assert found[kit.name] == kit.lib.__version__
    assert found["device"]


def test_deterministic_kernels_change_no_result_on_the_cpu_and_let_errors_through(kit, devices):
    cpu, x, reported = devices.select_device("cpu", 0), kit.tensor([1.0, 2.0]), []
    with devices.deterministic_kernels(cpu, False, False, reported.append):
        assert ((x @ x).item(), devices.is_deterministic(cpu), reported) == (5, True, [])
    with pytest.raises(KeyError), devices.deterministic_kernels(cpu, True, True, print):
        raise KeyError


def test_chosen_operations_of_torch_run_in_the_strict_mode(torch_kit):
    """Fused attention needs this on a GPU. On the CPU, `put_` shows which mode it ran in."""
    from onward.backends.torch import kernels

    torch = torch_kit.lib
    arguments = torch.tensor([0]), torch.ones(1)
    with kernels.strict_within(["put_"]):
        assert torch.zeros(2).put_(*arguments).tolist() == [1, 0]
        with kernels.deterministic(strict=False):
            with pytest.raises(RuntimeError, match="does not have a deterministic"):
                torch.zeros(2).put_(*arguments)
            assert torch.is_deterministic_algorithms_warn_only_enabled()
    with kernels.deterministic(strict=False), pytest.warns(UserWarning, match="put_"):
        torch.zeros(2).put_(*arguments)


@pytest.mark.parametrize(("variable", "expected"), [("", 1), ("2", 2)])
def test_torchs_threads_follow_the_variable_in_the_block(
    torch_kit, monkeypatch, variable, expected
):
    torch, devices = torch_kit.lib, backends.named("torch").devices
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with devices.fixed_threads():
            inside = torch.get_num_threads()
        assert (inside, torch.get_num_threads()) == (expected, 3)
    finally:
        torch.set_num_threads(before)
