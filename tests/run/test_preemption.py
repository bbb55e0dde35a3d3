"""Signals, time limits, stalls and failing ranks."""

import os
import re
import signal
import socket
import time
from pathlib import Path

import numpy as np
import pytest

import onward
from onward import dist

import toys
from processes import command, launch, wait_for
from toys import toy

LONG = {"epochs": 500, "pause": 0.02}


def assert_paused(job, reason):
    assert set(job.wait().statuses) == {75}, job.output
    stored = onward.open_run("run")
    [step] = {
        int(re.findall(r"took step (\d+)", p.read_text())[-1]) for p in Path("run/logs").iterdir()
    }
    assert (stored.checkpoints[-1], stored.status) == (step, "paused")
    assert f"Paused at step {step} ({reason}). To continue: " in job.output
    assert "after the loop" not in job.output
    assert "Traceback" not in job.output
    return step


@pytest.mark.parametrize(
    ("name", "ranks", "rank", "workers"),
    [("SIGTERM", 3, 2, 0), ("SIGTERM", 2, None, 2), ("SIGUSR1", 2, 0, 0), ("SIGINT", 1, None, 2)],
)
def test_a_signal_makes_all_ranks_save_the_same_step_and_exit(
    framework, name, ranks, rank, workers
):
    job = launch(toy, ranks, framework, workers=workers, log_every=1000, **LONG).see("took step 3.")
    job.send(getattr(signal, name), rank)
    assert_paused(job, name)
    assert job.survivors() == []


def test_a_run_that_was_signalled_continues_to_the_same_bits():
    job = launch(toy, 2, workers=1, epochs=9, pause=0.1).see("took step 2.")
    job.send(signal.SIGTERM)
    assert_paused(job, "SIGTERM")
    assert (
        launch(toy, 2, epochs=9).results()[0][0]
        == launch(toy, 2, epochs=9, dir="unbroken").results()[0][0]
    )


def test_onward_stop_takes_the_same_path():
    job = launch(toy, 2, **LONG).see("took step 1.")
    assert command("stop", "run").returncode == 0
    step = assert_paused(job, "`onward stop`")
    assert "nothing to stop" in command("stop", "run").stderr
    assert launch(toy, 2, stop_at=step + 30, **LONG).wait().statuses == [75, 75]
    assert onward.open_run("run").checkpoints[-1] == step + 30


def test_so_do_the_time_limit_and_slurms_end_time():
    assert_paused(launch(toy, 2, time_limit="3s", **LONG), "the time limit")
    job = launch(
        toy, 1, env={"SLURM_JOB_END_TIME": int(time.time()) + 33}, fresh=True, **LONG
    ).wait()
    assert (job.statuses, "(the time limit)" in job.output) == ([75], True)


def test_the_time_limit_allows_for_the_longest_step(monkeypatch):
    clock, real = [0.0], time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: real() + clock[0])

    def script():
        # A write during a jump of this clock would count as a very long one.
        with onward.start(dir="run", time_limit="1h", checkpoint_every=10**6) as run:
            for step in run.steps(steps=10**6):
                clock[0] += 400 if step.every(100) else 1

    with pytest.raises(SystemExit):
        script()
    assert 2000 < clock[0] < 3600 - 400


def evaluating_slowly(number):
    with onward.start(dir="run", checkpoint_every=1) as run:
        for step in run.steps(steps=3):
            with run.evaluate("test", onward.Loader(np.arange(4.0), 1)) as evaluation:
                for x in evaluation:
                    if number and (step.index, x) == (1, 2):
                        os.kill(os.getpid(), number)
                    evaluation.log(x=x)


@pytest.mark.parametrize(("number", "saved"), [(signal.SIGTERM, [2]), (signal.SIGKILL, [])])
def test_an_evaluation_is_finished_or_repeated_and_never_half_counted(number, saved):
    launch(evaluating_slowly, 1, "none", number=number).wait()
    assert [step for step in onward.open_run("run").checkpoints if step > 1] == saved
    launch(evaluating_slowly, 1, "none", number=0).succeed()
    assert onward.open_run("run").metrics == [{"step": step, "test/x": 1.5} for step in (1, 2, 3)]


def evaluating_for_long():
    with onward.start(dir="run") as run:
        for _ in run.steps(steps=3):
            with run.evaluate("test", onward.Loader(np.arange(2.0), 1)) as evaluation:
                for _ in evaluation:
                    if not (child := os.fork()):  # A signal to a worker is not one to its rank.
                        os.kill(os.getpid(), signal.SIGUSR1)
                    os.waitpid(child, 0)
                    os.write(1, b"evaluating\n")
                    while not Path("go").exists():
                        time.sleep(0.01)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_in_a_long_evaluation_is_logged_before_the_evaluation_ends(ranks):
    job = launch(evaluating_for_long, ranks)
    wait_for(lambda: job.output.count("evaluating\n") == ranks)
    time.sleep(0.5)
    job.send(signal.SIGTERM)
    job.see("Received SIG")
    Path("go").touch()
    assert job.wait().statuses == [75] * ranks
    said = re.findall(r"Received (\w+) at step 1, in `(\w+)`", Path("run/log.txt").read_text())
    assert said == [("SIGTERM", "evaluating_for_long")]


def stuck(in_loop):
    with onward.start(dir="run") as run:
        for _ in run.steps(steps=2) if in_loop else [None]:
            print("stuck", flush=True)
            time.sleep(600)


def test_a_second_ctrl_c_leaves_at_once_and_outside_the_loop_so_does_the_first():
    job = launch(stuck, 1, "none", in_loop=True).see("stuck")
    job.send(signal.SIGINT)
    job.see("Ctrl-C again")
    time.sleep(0.2)
    job.send(signal.SIGINT)
    assert job.wait().statuses == [130]
    job = launch(stuck, 2, in_loop=False)
    wait_for(lambda: job.output.count("stuck") == 2)
    job.send(signal.SIGTERM, 1)
    assert job.wait().statuses == [75, 75]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_peer_does_not_hang_a_signalled_rank(how):
    job = launch(toy, 2, checkpoint_every=1, **LONG).see("took step 3.")
    job.send(how, 1)
    time.sleep(0.2)
    job.send(signal.SIGTERM, 0)
    if how == signal.SIGSTOP:
        job.see(f"Rank 1 on {socket.gethostname()} does not answer")
        job.send(signal.SIGKILL, 1)
    assert 0 not in job.wait().statuses
    assert onward.open_run("run").checkpoints


def troubled(kit, trouble, **settings):
    from onward.dist import watchdog

    def slow_export():
        while not Path("go").exists():
            time.sleep(0.01)

    def at_step(run, step, model):
        if (step.index, dist.rank()) == (2, 1):
            slow_export() if trouble == "stall" else 1 / 0
        if (step.index, dist.rank(), trouble) == (2, 2, "raise"):
            slow_export()

    watchdog.REPORT_SECONDS = 600 if settings else 2
    toys.train(kit, at_step=at_step, **settings)


def test_when_a_rank_raises_its_traceback_is_shown_and_the_others_end(framework):
    job = launch(troubled, 3, framework, trouble="raise", log_every=1).wait()
    assert (job.statuses, job.output.count("Traceback")) == ([1, 1, 1], 1), job.output
    assert f"Rank 1 on {socket.gethostname()} failed." in job.outputs[1]
    assert "ZeroDivisionError" in Path("run/log.txt").read_text()
    assert onward.open_run("run").journal()["reason"].startswith("rank 1: ZeroDivisionError")


BEHIND = r"Rank 1 on \S+ is behind at step 3, in `slow_export` at \S+troubled.py:\d+"


def test_a_stall_is_reported_and_the_job_goes_on(framework):
    job = launch(troubled, 2, framework, trouble="stall").see("Rank 1 on").see("slow_export")
    Path("go").touch()
    assert re.search(BEHIND + r".\nRank 0 on \S+ waits for the others", job.succeed().output)


def test_with_a_timeout_a_stall_ends_the_job():
    job = launch(troubled, 2, trouble="stall", timeout=4).wait()
    assert (job.statuses, len(re.findall(BEHIND, job.output))) == ([1, 1], 1), job.output
    assert onward.open_run("run").status == "crashed"
