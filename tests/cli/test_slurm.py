"""What SLURM is asked for, and what its tasks do. Small scripts stand in for SLURM's commands."""

import os
import pty
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import onward

from hosts import two_hosts
from processes import PATIENCE, clean_environment, command, wait_for

STAND_INS = {
    "sbatch": 'cp "$1" job.sh && echo "Submitted batch job 7"',
    "srun": 'printf "%s\\n" "$@" > srun-words',
    "scontrol": 'echo "$@" >> scontrol-words',
}


@pytest.fixture
def submit(write):
    """Submits a job and runs its batch script. Gives the variables to use, and `srun`'s words."""
    for name, line in STAND_INS.items():
        write(f"bin/{name}", f"#!/bin/sh\n{line}\n").chmod(0o755)
    variables = {"PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}"}

    def submit(*words):
        done = command("run", "--slurm", *words, **variables)
        assert done.returncode == 0, done.stderr
        subprocess.run(["bash", "job.sh"], env=clean_environment(**variables), check=True)
        return variables, Path("srun-words").read_text().splitlines()

    return submit


@pytest.mark.parametrize(
    ("options", "expected"),
    [([], ["4"]), (["--sbatch=cpus-per-task=64"], ["64"]), (["--sbatch=cpus-per-gpu=8"], [])],
)
def test_srun_is_given_the_jobs_cores_since_it_may_not_inherit_them(
    submit, write, options, expected
):
    _, words = submit("-n", 4, *options, write("train.py", ""))
    for given in (words, Path("job.sh").read_text().partition("# command")[0].split()):
        assert [w.partition("=")[2] for w in given if w.startswith("--cpus-per-task")] == expected


TRAIN = """
import os, pathlib, time, onward

if os.environ["RANK"] == "1" and os.environ["_ONWARD_RESTARTS"] == "0":
    raise KeyError("a failure before the run")
if os.environ["_ONWARD_RESTARTS"] == "0":
    raise SystemExit(75)
with onward.start(dir="run", checkpoint_every=1) as run:
    for step in run.steps(steps=10**6):
        time.sleep(0.01)
"""


def test_a_job_on_two_nodes_restarts_and_only_its_first_node_fails_when_time_is_up(submit, write):
    variables, words = submit("--nnodes=2", "--restarts=2", write("train.py", TRAIN))
    assert {"--kill-on-bad-exit=0", "--wait=0"} <= set(words)
    variables |= {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": 7, "SLURM_NTASKS": 2}
    variables |= {"SLURM_JOB_NUM_NODES": 2, "SLURM_JOB_NODELIST": "node[0-1]", "SLURM_LOCALID": 0}
    task = words[words.index(sys.executable) :]
    with two_hosts() as hosts:
        nodes = [hosts.start(n, *task, **variables, SLURM_NODEID=n, SLURM_PROCID=n) for n in (0, 1)]
        wait_for(lambda: any(Path("run").glob("checkpoints/step-*")))
        for node in nodes:
            node.process.send_signal(signal.SIGUSR2)
        assert nodes[1].wait() == 0, nodes[1].output
        nodes[0].wait()
        output = "".join(node.output for node in nodes)
    assert (output.count("restart 1 of 2"), output.count("restart 2 of 2")) == (2, 0)
    assert Path("scontrol-words").read_text() == "requeue 7\n"
    assert onward.open_run("run").status == "paused"


@pytest.mark.parametrize(("is_typed", "ranks"), [(True, 1), (False, 8)])
def test_a_script_typed_into_the_shell_of_srun_pty_is_the_only_rank(is_typed, ranks):
    count = "import onward.dist as d; print(d.world_size(), file=open('ranks', 'w'))"
    line = f"export SLURM_TASK_PID=$$; {shlex.join([sys.executable, '-c', count])}; exit\n"
    variables = clean_environment(SLURM_PROCID=0, SLURM_STEP_NUM_TASKS=8, SLURM_PTY_PORT=1)
    keyboard, terminal = pty.openpty()
    os.write(keyboard, line.encode() if is_typed else b"")
    subprocess.run(
        ["setsid", "--ctty", "bash", "--norc", *(["-i"] if is_typed else ["-c", line])],
        env={**variables, "HISTFILE": ""},
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
        timeout=PATIENCE,
    )
    os.close(keyboard), os.close(terminal)
    assert Path("ranks").read_text() == f"{ranks}\n"
