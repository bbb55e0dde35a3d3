"""Only one job at a time writes to a run's folder."""

import json
import os
import signal
import time
from pathlib import Path

import pytest

import onward
from onward.rundir.lock import Lock, is_held

from processes import launch, wait_for


def holding(at):
    time.sleep(max(0, at - time.time()))
    with onward.start(dir="run") as run:
        for _ in run.steps(steps=1):
            print("holding", flush=True)
            while not Path("go").exists():
                time.sleep(0.01)


def test_of_jobs_that_start_in_the_same_instant_one_runs_and_the_others_name_it():
    at = time.time() + 1
    jobs = [launch(holding, 1, "none", at=at) for _ in range(3)]
    wait_for(lambda: sum(job.statuses == [1] for job in jobs) == 2)
    [winner] = [job for job in jobs if job.statuses == [None]]
    assert all(
        f"in use by process {winner.pids[0]} on" in job.output for job in jobs if job is not winner
    )
    winner.see("holding")
    assert onward.open_run("run").status == "running"
    winner.send(signal.SIGKILL)
    winner.wait()
    Path("go").touch()
    launch(holding, 1, "none", at=0).succeed()


def on_a_host(name, stop_at=None):
    import socket

    from onward.rundir import lock

    socket.gethostname = lambda: name
    lock.Lock._lock_in_kernel = lambda self: False  # As on a disk whose locks are local.
    lock.BEAT_SECONDS, lock.SILENCE_SECONDS = 0.05, float(os.environ.get("SILENCE", 0.3))
    with onward.start(dir="run", checkpoint_every=1, log_every=1, stop_at=stop_at) as run:
        for step in run.steps(steps=6):
            run.log(host=name)
            while (name, step.index) == ("first", 2) and not Path("go").exists():
                if onward.open_run("run").journal()["step"] == 2:
                    Path("waiting").touch()
                time.sleep(0.01)


def test_a_holder_on_another_host_is_known_by_its_heartbeat():
    first = launch(on_a_host, 1, "none", name="first")
    wait_for(Path("waiting").exists)
    second = launch(on_a_host, 1, "none", name="second", env={"SILENCE": 100}).wait()
    assert f"in use by process {first.pids[0]} on first" in second.output
    first.send(signal.SIGKILL), first.wait()
    launch(on_a_host, 1, "none", name="second").succeed()


@pytest.mark.parametrize("stop_at", [4, None])
def test_a_job_that_was_frozen_and_replaced_changes_nothing_when_it_wakes(stop_at):
    def stored():
        paths = [*Path("run").glob("*.json*"), *Path("run/checkpoints").rglob("*")]
        return {path: path.is_file() and path.read_bytes() for path in paths}

    first = launch(on_a_host, 1, "none", name="first")
    wait_for(Path("waiting").exists)
    first.send(signal.SIGSTOP)
    second = launch(on_a_host, 1, "none", name="second", stop_at=stop_at).wait()
    assert second.statuses == [75 if stop_at else 0], second.output
    before = stored()
    Path("go").touch(), first.send(signal.SIGCONT)
    assert f"Process {second.pids[0]} on second took over" in first.wait().output
    assert (first.statuses, stored()) == ([1], before)
    hosts = [row["host"] for row in onward.open_run("run").metrics]
    assert hosts == ["first"] * 2 + ["second"] * ((stop_at or 6) - 2)


def test_the_holder_file_keeps_its_format_and_a_damaged_one_holds_nothing():
    held, path = Lock(folder := Path("run")), Path("run/.holder")
    host, token = (json.loads(path.read_text())[key] for key in ("host", "token"))
    expected = f'{{"host": "{host}", "pid": {os.getpid()}, "token": "{token}", "holds": true}}'
    assert (path.read_text(), is_held(folder)) == (expected, True)
    held.release()
    assert (path.read_text(), is_held(folder)) == (expected.replace("true}", "false}"), False)
    for damaged in ("", "[]", '{"holds": true}'):
        path.write_text(damaged)
        assert not is_held(folder)
        Lock(folder).release()
