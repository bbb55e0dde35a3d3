"""Kills during a save, damage, a full disk, NaN, and a second job."""

import math
import os
import re
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import onward
from onward import OnwardError
from onward.checkpoints import manifest
from onward.checkpoints.tensor_file import TensorFile

import toys
from processes import command, launch, wait_for
from toys import toy

LAST = Path("run/checkpoints/step-00000006")


def paused_at_six(kit):
    with pytest.raises(SystemExit):
        toys.train(kit, stop_at=6, checkpoint_every=2)


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "manifest.json"])
@pytest.mark.parametrize("damage", [flip, lambda path: os.truncate(path, 99), Path.unlink])
def test_a_damaged_checkpoint_is_named_and_kept_and_the_one_before_is_used(
    torch_kit, name, damage, capsys
):
    paused_at_six(torch_kit)
    damage(LAST / name)
    assert toys.train(torch_kit)[0] == toys.train(torch_kit, dir="unbroken")[0]
    assert re.search(
        f"{LAST / name} is (damaged|missing).* Going back to step 4", capsys.readouterr().err
    )
    assert any(Path("run/checkpoints/damaged-step-00000006").iterdir())


def test_with_no_whole_checkpoint_there_is_never_a_quiet_fresh_start(torch_kit):
    paused_at_six(torch_kit)
    assert command("verify", "run").returncode == 0
    for path in Path("run").glob("checkpoints/*/model.safetensors"):
        flip(path)
    verified = command("verify", "run")
    assert (verified.returncode, verified.stdout.count("DAMAGED  checkpoints/")) == (1, 3)
    for _ in range(2):
        with pytest.raises(OnwardError, match="Every checkpoint .* is damaged"):
            toys.train(torch_kit)
    shutil.rmtree("run/checkpoints")
    with pytest.raises(OnwardError, match="its checkpoints are gone"):
        toys.train(torch_kit)


@pytest.mark.parametrize("name", ["../step-00000004/model.safetensors", "/etc/hostname"])
def test_a_manifest_cannot_lead_out_of_its_folder(torch_kit, name):
    paused_at_six(torch_kit)
    entries = manifest.read(LAST)
    entries["files"][name] = entries["files"].pop("model.safetensors")
    (LAST / "manifest.json").write_text(manifest.encode(entries))
    with pytest.raises(OnwardError, match="not a file of its own folder"):
        onward.open_run("run").load(model=torch_kit.net())


def test_all_files_follow_the_umask(torch_kit):
    before = os.umask(0o027)
    try:
        toys.train(torch_kit)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in Path("run").rglob("*")} == {0o640, 0o750}


def faulty_save(number, kill):
    """Fails at the `number`th file operation from the save of step 3 until that of step 4."""
    from onward.checkpoints import tensor_file

    counted = None

    def operation(*_):
        nonlocal counted
        if counted is not None and threading.current_thread().name == "onward-writer":
            counted += 1
            if counted == number:
                print("the fault was shard_range", flush=True)
                if kill:
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(28, "No space left on device")

    events = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod")
    sys.addaudithook(lambda event, _: event in events and operation())
    for owner, name in ((os, "fsync"), (tensor_file.safetensors, "serialize_file")):
        real = getattr(owner, name)
        setattr(owner, name, lambda *arguments, real=real: operation() or real(*arguments))
    with onward.start(dir="run", checkpoint_every=1, keep=1) as run:
        weights, moments = np.zeros(9), np.zeros(9)
        run.track(weights=weights, moments=moments)
        assert weights[0] == moments[0]
        for step in run.steps(steps=4):
            for thread in threading.enumerate():
                if thread.name == "onward-writer":
                    thread.join()
            counted = 0 if step.index == 2 else counted
            weights += 1
            moments += 1
            run.log(weight_=weights[0])
    return weights[0], onward.open_run("run").metrics


@pytest.mark.parametrize("kill", [False, True])
def test_a_failure_at_each_file_operation_of_a_save_loses_nothing(kill):
    expected = [(4, [{"step": n, "weight_": n} for n in range(1, 5)])]
    for number in range(1, 200):
        shutil.rmtree("run", ignore_errors=True)
        job = launch(faulty_save, 1, "none", number=number, kill=kill).wait()
        if "the fault was shard_range" not in job.output:
            assert job.results() == expected
            break
        assert kill or job.statuses == [0] or "No space left on device" in job.output, job.output
        assert onward.open_run("run").checkpoints[-1] >= 2
        assert launch(faulty_save, 1, "none", number=0, kill=False).results() == expected
    assert 20 < number < 199


def killed_in_a_save(kit, rank):
    from onward.checkpoints.folder import CheckpointFolder

    def write(self, step, records, real=CheckpointFolder.write):
        if step == 5:
            real(self, step, dict(list(records.items())[:1]))
            Path("saving").touch()
            time.sleep(60)
        return real(self, step, records)

    def at_step(run, step, model):
        while step.index == 5:
            if Path("saving").exists() and onward.dist.rank() == rank:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.01) if onward.dist.rank() == rank else onward.dist.barrier()

    if rank is not None:
        CheckpointFolder.write = write
    return toys.train(kit, checkpoint_every=1, at_step=None if rank is None else at_step)[0]


def test_a_kill_of_one_rank_during_a_save_leaves_the_one_before_whole():
    launch(killed_in_a_save, 2, rank=0).wait()
    assert (onward.open_run("run").checkpoints[-1], onward.open_run("run").status) == (4, "crashed")
    assert (
        launch(killed_in_a_save, 2, rank=None).results()[0]
        == launch(toy, 2, dir="unbroken").results()[0][0]
    )


def test_a_slow_write_holds_one_step_while_training_goes_on(kit, monkeypatch):
    went_on, write = threading.Event(), TensorFile.write
    monkeypatch.setattr(
        TensorFile, "write", lambda *arguments: went_on.wait() and write(*arguments)
    )
    with onward.start(dir="run", checkpoint_every=5) as run:
        run.track(model=(model := kit.nn.Linear(4, 4)))
        for step in run.steps(steps=9):
            kit.fill(model.weight, step.index + 1)
            if step.index == 8:
                went_on.set()
    onward.open_run("run").load(model=model, step=5)
    assert (kit.weights(model)["weight"] == 5).all()


@pytest.mark.parametrize("logged", [True, False])
def test_weights_that_turn_nan_stop_the_run_and_displace_nothing(kit, logged, capsys):
    loader = onward.Loader(toys.arrays(), 4)

    def script():
        with onward.start(dir="run", checkpoint_every=1, keep=1) as run:
            run.track(model=(model := kit.net()))
            for step in run.steps(loader, steps=9):
                if step.index == 3:
                    kit.fill(model[0].bias, math.nan)
                for x, y in step:
                    run.log(loss=kit.loss(model, x, y) if logged else 0)

    with pytest.raises(
        OnwardError, match="After step 4, `model` has weights that are not finite: `0.bias`"
    ):
        script()
    assert onward.open_run("run").checkpoints == [3]
    report = f"`loss` is not finite at step 4. Its samples are {loader.indices(3).tolist()}."
    assert capsys.readouterr().err.count(report) == logged


def test_skipped_steps_and_infinities_on_purpose_do_not_stop_it(torch_kit):
    torch = torch_kit.lib
    with onward.start(dir="run", checkpoint_every=1) as run:
        model, scaler = torch_kit.net(), torch.amp.GradScaler("cpu", init_scale=2.0**127)
        model.register_buffer("mask", torch.tensor(-math.inf))
        model.forbidden = torch.nn.Parameter(torch.tensor(-math.inf))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run.track(model=model, optimizer=optimizer, scaler=scaler)
        for step in run.steps(onward.Loader(toys.arrays(), 4), steps=4):
            for x, y in step:
                step.backward(scaler.scale(torch_kit.loss(model, x, y) * 100))
            scaler.unscale_(optimizer)
            run.log(norm=torch.nn.utils.clip_grad_norm_(model.parameters(), 1))
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    assert not math.isfinite(onward.open_run("run").metrics[0]["norm"])
    assert onward.open_run("run").status == "finished"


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
