"""`onward new` and `onward run`, through new interpreters and torchrun."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import onward

from hosts import two_hosts
from processes import Job, clean_environment, command, isolation, wait_for

SCRIPT = """
import os, time
import {framework}
import onward

config = onward.parse_args(dict(steps=10**6, fail=False))
with onward.start(config, dir="run", checkpoint_every=2) as run:
    print("pid", os.getpid())
    for step in run.steps(steps=config.steps):
        if config.fail and (step.index, onward.dist.rank()) == (5, 1) and not run.resumed:
            raise KeyError("the cause")
        run.log(rank=onward.dist.sum(onward.dist.rank()))
        time.sleep(0.01)
"""


@contextlib.contextmanager
def launched(*words, prefix=(), cwd=None, **variables):
    with Path(cwd or ".", "output").open("w") as output:
        process = psutil.Popen(
            [*prefix, sys.executable, "-m", "onward", "run", *map(str, words)],
            env=clean_environment(**variables),
            cwd=cwd,
            stdout=output,
            stderr=output,
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            process.kill()
        process.wait()


def is_training(folder="run"):
    return any(Path(folder).glob("checkpoints/step-*"))


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == "zombie"
    return True


def test_it_listens_on_loopback_only_passes_signals_on_and_takes_its_ranks_along(write):
    write("train.py", SCRIPT.format(framework="torch"))
    with launched("-n", 2, "train.py", GLOO_SOCKET_IFNAME="") as launcher:
        wait_for(is_training)
        family = [launcher, *launcher.children(recursive=True)]
        sockets = [each for process in family for each in process.net_connections("inet")]
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
        launcher.send_signal(signal.SIGUSR1)
        assert launcher.wait() == 75
    output = Path("output").read_text()
    assert output.rstrip().endswith("(SIGUSR1). To continue: onward run -n 2 train.py")
    with launched("-n", 2, "train.py") as launcher:
        wait_for(lambda: Path("run/logs/rank-1.txt").read_text().count("pid") == 2)
        ranks = launcher.children()
        launcher.kill()
        wait_for(lambda: all(map(is_gone, ranks)), "the ranks to end with their launcher")
    assert len(ranks) == 2


def test_the_failing_ranks_traceback_is_all_there_is_and_a_restart_goes_on(write):
    write("train.py", SCRIPT.format(framework="torch"))
    done = command("run", "-n", 2, "--restarts", 1, "train.py", "fail=true", "steps=8", "--fresh")
    assert (done.returncode, done.stderr.count("Traceback")) == (0, 1), done.stderr
    assert all(
        part in done.stderr
        for part in ("KeyError: 'the cause'", "onward: rank 1 on", "Resuming run at step 4")
    )
    assert onward.open_run("run").metrics == [{"step": n, "rank": 1} for n in range(1, 9)]


def test_a_failure_outside_a_run_and_a_kill_are_told_too(write):
    write(
        "a.py",
        "import onward\nonward.dist.barrier()\n1 / (onward.dist.rank() - 1)\nonward.dist.barrier()",
    )
    done = command("run", "-n", 2, "a.py")
    assert (
        done.returncode,
        done.stderr.count("Traceback"),
        "ZeroDivisionError" in done.stderr,
    ) == (1, 1, True)
    write(
        "a.py",
        "import os, time\nos.kill(os.getpid(), 9) if os.environ['RANK'] == '1' else time.sleep(60)",
    )
    done = command("run", "-n", 2, "a.py")
    assert (done.returncode, done.stderr[:18], done.stderr[-12:]) == (
        137,
        "onward: rank 1 on ",
        " by SIGKILL\n",
    )
    assert "There is no script b.py" in command("run", "b.py").stderr


def test_no_thread_of_gloo_is_left_to_abort_a_finished_run(write):
    script = """
import atexit, pathlib
tasks = pathlib.Path("/proc/self/task")
atexit.register(lambda: print("left:", [task.read_text() for task in tasks.glob("*/comm")]))
import torch, toys
toys.train(toys.Kit("torch"))
"""
    done = command("run", "-n", 2, write("train.py", script))
    assert (done.returncode, done.stdout.count("left:")) == (0, 2), done.stderr
    assert "gloo" not in done.stdout


@pytest.mark.paddle
@pytest.mark.skipif(not isolation(), reason="Paddle's ranks are tested only in a network namespace")
def test_paddle_runs_on_two_ranks_with_torch_not_installed(write):
    write("train.py", SCRIPT.format(framework="paddle"))
    prefix = [
        *isolation(),
        sys.executable,
        "-c",
        "import os, sys, zygote; zygote.bring_up_loopback(); os.execv(sys.argv[1], sys.argv[1:])",
    ]
    for more, status in ((["--stop-at=2"], 75), ([], 0)):
        with launched("-n", 2, "train.py", "steps=4", *more, prefix=prefix) as launcher:
            assert launcher.wait() == status, Path("output").read_text()
    assert onward.open_run("run").metrics == [{"step": n, "rank": 1} for n in range(1, 5)]


def test_the_starter_reaches_its_accuracy(framework):
    assert (
        command("new", "digits", *(["--paddle"] if framework == "paddle" else [])).returncode == 0
    )
    assert "already has `train.py`" in command("new", "digits").stderr
    Job(["train.py", "epochs=6"], 1, framework, Path("digits").absolute()).succeed()
    [folder] = Path("digits/runs").iterdir()
    scores = [
        row["test/accuracy"] for row in onward.open_run(folder).metrics if "test/accuracy" in row
    ]
    assert (len(scores), scores[-1] >= 0.97) == (6, True)


@pytest.fixture
def hosts():
    with two_hosts() as hosts:
        yield hosts


TWO_HOSTS = """
import os, torch, toys
import torch._dynamo  # Or the optimizer would import it, slowly enough to count as a stall.
options = dict(epochs=9, checkpoint_every=2, timeout=8, pause=float(os.environ["PAUSE"]))
print("bits", toys.train(toys.Kit("torch"), **options)[0]["bits"])
"""


def test_two_hosts_with_their_own_disks_survive_a_cut_cable(hosts, write):
    folders = [write(f"{name}/train.py", TWO_HOSTS).parent for name in "ab"]

    def start(pause):
        return [hosts.onward_run(n, "train.py", cwd=folders[n], PAUSE=pause) for n in range(2)]

    first, second = start(0.3)
    wait_for(lambda: is_training("a/run"))
    hosts.set_cable("down")
    assert first.wait() == 1
    wait_for(lambda: "Rank 0 on node0 does not answer" in second.output)
    assert "Rank 1 on node1 does not answer" in first.output
    hosts.end_all()
    hosts.set_cable("up")
    nodes = start(0)
    assert [node.wait() for node in nodes] == [0, 0], nodes[1].output
    assert "Resuming" in nodes[0].output
    assert not os.path.exists("b/run/checkpoints")
    unbroken = Job([write("train.py", TWO_HOSTS)], 2, PAUSE=0).succeed().outputs[0].split()[-1]
    assert all(f"bits {unbroken}" in node.output for node in nodes)


@pytest.mark.paddle
def test_paddles_ranks_on_one_machine_cannot_be_reached_from_another(hosts, write):
    here, there = hosts.prefix(0), hosts.prefix(1)
    write("train.py", SCRIPT.format(framework="paddle"))
    with launched("-n", 2, "train.py", prefix=here):
        wait_for(is_training)
        listening = subprocess.check_output([*here, "ss", "-Hltn"], text=True).splitlines()
        ports = [line.split()[3].rpartition(":")[2] for line in listening]
        knock = "import socket, sys; socket.create_connection(('10.77.0.1', sys.argv[1]))"
        for port in ports:
            tried = subprocess.run([*there, sys.executable, "-c", knock, port], capture_output=True)
            assert b"ConnectionRefusedError" in tried.stderr, listening
    assert ports
