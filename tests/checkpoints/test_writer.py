"""Writing checkpoints: kills during a save, a full disk and a slow one."""

import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import onward
from onward.checkpoints.tensor_file import TensorFile

import toys
from processes import launch
from toys import toy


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
                print("the fault was injected", flush=True)
                if kill:
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(28, "No space left on device")

    events = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "os.link")
    sys.addaudithook(lambda event, _: event in events and operation())
    for owner, name in ((os, "fsync"), (tensor_file.safetensors, "serialize_file")):
        real = getattr(owner, name)
        setattr(owner, name, lambda *arguments, real=real: operation() or real(*arguments))
    with onward.start(dir="run", checkpoint_every=1, keep=1) as run:
        weights, moments = np.zeros(9), np.zeros(1 << 19)  # Most of these never change.
        run.track(weights=weights, moments=moments)
        assert weights[0] == moments[0]
        for step in run.steps(steps=4):
            toys.wait_for_writer()
            counted = 0 if step.index == 2 else counted
            weights += 1
            moments[0] += 1
            run.log(weight_=weights[0])
    return weights[0], onward.open_run("run").metrics


@pytest.mark.parametrize("kill", [False, True])
def test_a_failure_at_each_file_operation_of_a_save_loses_nothing(kill):
    expected = [(4, [{"step": n, "weight_": n} for n in range(1, 5)])]
    for number in range(1, 200):
        shutil.rmtree("run", ignore_errors=True)
        job = launch(faulty_save, 1, "none", number=number, kill=kill).wait()
        if "the fault was injected" not in job.output:
            assert job.results() == expected
            assert list(Path("run").glob("checkpoints/*/shared-*"))
            break
        assert kill or job.statuses == [0] or "No space left on device" in job.output, job.output
        assert onward.open_run("run").checkpoints[-1] >= 2
        assert launch(faulty_save, 1, "none", number=0, kill=False).results() == expected
    assert 20 < number < 199


def killed_in_a_save(kit, rank):
    from onward.checkpoints.folder import CheckpointFolder

    def write(self, step, records, source, real=CheckpointFolder.write):
        if step == 5:
            real(self, step, dict(list(records.items())[:1]))
            Path("saving").touch()
            time.sleep(60)
        return real(self, step, records, source)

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
        TensorFile, "write", lambda *arguments, **more: went_on.wait() and write(*arguments, **more)
    )
    with onward.start(dir="run", checkpoint_every=5) as run:
        run.track(model=(model := kit.nn.Linear(4, 4)))
        for step in run.steps(steps=9):
            kit.fill(model.weight, step.index + 1)
            if step.index == 8:
                went_on.set()
    onward.open_run("run").load(model=model, step=5)
    assert (kit.weights(model)["weight"] == 5).all()
