"""Automatic restarts under `onward run` and torchrun, on one host and on two."""

import sys
from pathlib import Path

import pytest

import onward

from hosts import TORCHRUN, two_hosts
from processes import Job, wait_for

# It has no optimizer, which would take seconds to import in each of the processes.
TRAIN = """
import hashlib, os, signal, torch, onward

with onward.start(onward.parse_args({}), dir="run", checkpoint_every=2) as run:
    weights = torch.zeros(4)
    run.track(weights=weights)
    for step in run.steps(steps=8):
        if (step.index, onward.dist.rank()) == (5, 1) and "CRASH" in os.environ and not run.resumed:
            os.kill(os.getpid(), signal.SIGKILL)
        weights.mul_(0.9).add_(onward.dist.sum(torch.rand(4) * (onward.dist.rank() + 1)))
        run.log(first=weights[0])
    print("bits", hashlib.sha256(weights.numpy()).hexdigest())
"""


@pytest.fixture
def hosts():
    with two_hosts() as hosts:
        yield hosts


def assert_resumed_to_the_unbroken_bits(commands, folder, write):
    assert [each.wait() for each in commands] == [0] * len(commands), [c.output for c in commands]
    job = Job(["train.py"], 2, cwd=write("unbroken/train.py", TRAIN).parent.absolute()).succeed()
    [bits] = [line for line in job.outputs[0].splitlines() if line.startswith("bits")]
    assert all(bits in each.output for each in commands)
    stored = onward.open_run(folder)
    assert stored.metrics == onward.open_run("unbroken/run").metrics
    assert [attempt["from_step"] > 0 for attempt in stored.journal()["attempts"]] == [False, True]


def test_two_hosts_whose_names_are_loopback_restart_together_after_a_crash(hosts, write):
    folders = [write(f"{name}/train.py", TRAIN).parent for name in "ab"]
    words = ["--restarts=1", "train.py", "--fresh"]
    nodes = [hosts.onward_run(n, *words, cwd=folders[n], CRASH=1) for n in range(2)]
    assert_resumed_to_the_unbroken_bits(nodes, "a/run", write)
    assert all("onward: restart 1 of 1" in node.output for node in nodes)


def test_torchrun_restarts_on_one_host(hosts, write):
    words = ["--nproc-per-node=2", "--max-restarts=1", write("train.py", TRAIN), "--fresh"]
    # In a namespace, since torchrun's store listens on all interfaces.
    node = hosts.start(0, *TORCHRUN, *words, CRASH=1)
    assert_resumed_to_the_unbroken_bits([node], "run", write)


def test_torchrun_restarts_on_two_hosts_that_count_their_restarts_differently(hosts, write):
    # Rank 0 hangs, as under NCCL, until its agent ends it to let the other host in again. That
    # agent has then counted no restart.
    hanging = TRAIN.replace(
        "        weights.mul_",
        "        if step.index == 5 and not run.resumed:\n"
        "            onward.dist.watchdog._GRACE_SECONDS = 600\n"
        "            signal.signal(signal.SIGTERM, signal.SIG_DFL)\n"
        "            signal.pause()\n"
        "        weights.mul_",
    )
    words = ["--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d", "--rdzv-endpoint=node0:29400"]
    script = write("train.py", hanging)
    nodes = [
        hosts.start(n, *TORCHRUN, *words, f"--local-addr=node{n}", script, "--fresh", CRASH=1)
        for n in range(2)
    ]
    assert_resumed_to_the_unbroken_bits(nodes, "run", write)


# The ranks never meet, so only the launchers can know of each other's ends.
APART = """
import os, pathlib, signal, sys

rank, attempt = os.environ["RANK"], os.environ["_ONWARD_RESTARTS"]
pathlib.Path(f"started-{attempt}-{rank}").touch()
if attempt == "0":
    sys.exit(3 if rank == "1" else 75)
if attempt == "1":
    sys.exit(4 if rank == "0" else 0)
if attempt == "2" and rank == "1":
    sys.exit(5)
signal.pause()
"""
IMPATIENT = "from onward.cli import launch, main; launch._FOLLOW_SECONDS = 0.5; main.main()"


def test_launchers_restart_together_however_their_ranks_end_and_leave_if_one_is_killed(
    hosts, write
):
    words = ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=10.77.0.1:29400", "--restarts=3"]
    script = write("apart.py", APART)
    nodes = [hosts.start(n, sys.executable, "-c", IMPATIENT, "run", *words, script) for n in (0, 1)]
    wait_for(lambda: len(list(Path().glob("started-3-*"))) == 2, "the fourth attempt")
    for node in nodes:
        said = [line for line in node.output.splitlines() if line.startswith("onward: rank")]
        assert said == [
            "onward: rank 1 on node1 failed with status 3",
            "onward: rank 0 on node0 failed with status 4",
            "onward: rank 1 on node1 failed with status 5",
        ]
    nodes[1].process.kill()
    assert nodes[0].wait() == 1
    assert "onward: the launcher on node1 is gone" in nodes[0].output
