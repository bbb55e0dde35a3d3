"""`onward sweep`, and jobs through submitit."""

import signal
from pathlib import Path

import psutil
import pytest
import submitit

import onward
from onward.cli.slurm import Task

from processes import command, wait_for

SCRIPT = """
import os, time, onward

config = onward.parse_args({"lr": 1.0, "betas": [1, 2], "steps": 2})
with onward.start(config, checkpoint_every=1) as run:
    for step in run.steps(steps=config.steps):
        if config.lr == 2 and step.index == 1 and not os.path.exists("mended"):
            raise KeyError("the cause")
        while config.steps > 2 and step.index == 1 and not run._parts.signals.received:
            time.sleep(0.01)
        run.log(gpu=os.environ.get("CUDA_VISIBLE_DEVICES", ""), betas=str(config.betas))
"""


def test_a_grid_runs_over_the_devices_and_the_same_command_continues_it(write):
    words = [
        "sweep",
        "--devices",
        "3,5",
        write("train.py", SCRIPT),
        "lr=1,2,2",
        "seed=0,1",
        "betas=[3,4]",
    ]
    first = command(*words)
    assert (
        first.returncode,
        first.stdout.count("FAILED   lr=2 seed="),
        "the cause" in first.stdout,
    ) == (1, 2, True)
    Path("mended").touch()
    assert command(*words).returncode == 0
    runs = [onward.open_run(folder) for folder in Path("runs").iterdir()]
    assert sorted((run.config.lr, run.journal()["identity"]["seed"]) for run in runs) == [
        (1, 0),
        (1, 1),
        (2, 0),
        (2, 1),
    ]
    assert sorted(run.journal()["attempts"][1]["from_step"] for run in runs) == [1, 1, 2, 2]
    assert {(row["gpu"], row["betas"]) for run in runs for row in run.metrics} == {
        ("3", "[3, 4]"),
        ("5", "[3, 4]"),
    }


@pytest.mark.parametrize("requeued", [True, False])
def test_a_job_whose_time_is_up_saves_and_is_requeued_and_a_cancelled_one_is_not(write, requeued):
    executor = submitit.LocalExecutor("jobs")
    executor.update_parameters(timeout_min=60)
    job = executor.submit(Task([str(write("train.py", SCRIPT)), "steps=6", "--dir=run"], 1, 0, 60))
    wait_for(lambda: Path("run/checkpoints/step-00000001").exists())
    [task] = psutil.Process(job._process.pid).children()
    task.send_signal(signal.SIGUSR2 if requeued else signal.SIGTERM)
    wait_for(lambda: job._process.poll() is not None)
    statuses = [attempt["status"] for attempt in onward.open_run("run").journal()["attempts"]]
    assert statuses == (["paused", "finished"] if requeued else ["paused"])
