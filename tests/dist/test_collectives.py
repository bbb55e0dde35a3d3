"""`onward.dist`: ranks, sums, means and the exchange of objects."""

import os
import time
from pathlib import Path

import numpy as np
import pytest

import onward
from onward import dist

from processes import Job, launch


def collectives(kit):
    rank, size = dist.rank(), dist.world_size()
    assert (dist.local_rank(), dist.is_main(), dist.is_node_main()) == (rank, rank == 0, rank == 0)
    assert dist.is_distributed() == (size > 1)
    total = size * (size + 1) // 2

    half = kit.tensor([40000.0], "float16", grad=True)
    assert dist.sum(half).tolist() == [40000.0 * size]
    assert half.tolist() == [40000.0]
    assert dist.sum(2**60 + 1) == size * (2**60 + 1)
    assert dist.sum(kit.tensor(2**60 + 1)).item() == size * (2**60 + 1)
    assert dist.mean(kit.tensor(rank + 1.0, "bfloat16")).item() == total / size
    large = np.full((100, 100), rank + 1, np.float32)
    assert np.array_equal(dist.mean(large), np.full((100, 100), total / size, np.float32))
    assert large[0, 0] == rank + 1

    local = {
        "a": rank + 1,
        "nested": {"b": kit.tensor([1.0, 2.0])},
        f"only{rank}": kit.tensor(large),
    }
    means = dist.mean(dict(reversed(local.items())) if rank % 2 else local)
    assert (means["a"], means["nested"]["b"].tolist()) == (total / size, [1, 2])
    assert [means[f"only{n}"][0, 0].item() for n in range(size)] == list(range(1, size + 1))
    assert dist.mean({"a": 4} if rank == 0 else {}) == {"a": 4}

    def payload(n):
        return {
            "text": "x" * 10 ** (3 * n),
            "array": np.arange(50_000 * n),
            "half": kit.tensor([n + 0.5], "bfloat16"),
        }

    for n, remote in enumerate(dist.gather(payload(rank))):
        assert (remote["text"], kit.array(remote["half"]).tolist()) == (
            payload(n)["text"],
            [n + 0.5],
        )
        assert np.array_equal(remote["array"], payload(n)["array"])
    assert dist.broadcast(payload(1) if rank == 0 else None)["array"][-1] == 49_999

    with dist.main_first():
        if dist.is_main():
            time.sleep(0.3)
            Path("cache").touch()
        assert Path("cache").exists()
    if size > 1:
        try:
            dist.sum(np.ones(rank + 1))
        except onward.OnwardError as error:
            return str(error)
    return None


@pytest.mark.parametrize("ranks", [1, 3])
def test_each_collective_gives_what_one_process_would_compute(framework, ranks):
    for refusal in launch(collectives, ranks, framework).results():
        assert ranks == 1 or "has shape (2,) on rank 1" in refusal


def in_the_users_group(kit):
    lib = kit.lib
    env = os.environ
    rank = int(env.pop("RANK"))
    if kit.is_torch:
        lib.distributed.init_process_group(
            "gloo", f"file://{env['_ONWARD_STORE']}", rank=rank, world_size=2
        )
    else:
        address = f"127.0.0.1:{env['MASTER_PORT']}"
        env.update(
            PADDLE_TRAINER_ID=str(rank), PADDLE_TRAINERS_NUM="2", PADDLE_DISTRI_BACKEND="gloo"
        )
        env.update(PADDLE_CURRENT_ENDPOINT=address, PADDLE_TRAINER_ENDPOINTS=f"{address},{address}")
        lib.distributed.init_parallel_env()
    with onward.start(dir="run"):
        result = dist.rank(), dist.gather(rank), dist.mean(rank)
    if kit.is_torch:
        lib.distributed.destroy_process_group()
    env["RANK"] = str(rank)
    return result


def test_a_group_that_the_user_made_is_used(framework):
    job = launch(in_the_users_group, 2, framework)
    assert job.results() == [(0, [0, 1], 0.5), (1, [0, 1], 0.5)]


def counting():
    import torch

    calls = []
    values = {f"metric{n}": torch.tensor(float(n)) for n in range(200)}
    dist.mean(values)
    for name in ("all_gather", "all_reduce", "broadcast"):
        real = getattr(torch.distributed, name)
        setattr(
            torch.distributed, name, lambda *a, _real=real, **k: calls.append(1) or _real(*a, **k)
        )
    for _ in range(5):
        dist.mean(values), dist.sum(1.0)
    return len(calls)


def test_a_mean_takes_one_collective_in_the_steady_state():
    assert launch(counting, 2).results() == [10, 10]


def failing_first():
    with dist.main_first():
        raise ConnectionError("no download")


def test_a_failure_in_main_first_does_not_leave_the_others_waiting():
    job = launch(failing_first, 2).wait()
    assert "failed on rank 0: ConnectionError('no download')" in job.outputs[1]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (0, 1, 0)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, (0, 1, 0)),
        ({"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8", "SLURM_LOCALID": "1"}, (5, 8, 1)),
        (
            {
                "RANK": "2",
                "WORLD_SIZE": "4",
                "LOCAL_RANK": "0",
                "SLURM_PROCID": "1",
                "SLURM_STEP_NUM_TASKS": "2",
            },
            (2, 4, 0),
        ),
        (
            {"PADDLE_TRAINER_ID": "3", "PADDLE_TRAINERS_NUM": "4", "PADDLE_LOCAL_RANK": "1"},
            (3, 4, 1),
        ),
    ],
)
def test_ranks_are_known_from_any_launcher_before_there_is_a_group(
    monkeypatch, variables, expected
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (dist.rank(), dist.world_size(), dist.local_rank()) == expected


def test_ranks_exit_cleanly_every_time(write):
    script = "import onward, toys, torch\ntoys.train(toys.Kit('torch'), epochs=1, fresh=True)"
    for _ in range(6):
        assert "terminate" not in Job([write("clean.py", script)], 3).succeed().output


def test_each_result_can_be_changed_in_place_on_its_own(torch_kit):
    counts = dist.sum({"a": torch_kit.tensor(2.0), "b": torch_kit.tensor(0.0)})
    loss = (x := torch_kit.tensor(1.0, grad=True)) * counts["a"]
    counts["b"].clamp_(min=1)
    loss.backward()
    assert (x.grad, counts["b"]) == (2, 1)
