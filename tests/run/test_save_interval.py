"""When the run saves by itself, and which of those checkpoints stay."""

import contextlib
import threading
import time

import pytest

import onward
from onward.checkpoints import writer
from onward.checkpoints.retention import Lifetime
from onward.checkpoints.tensor_file import TensorFile
from onward.config.settings import Settings
from onward.run import sync_schedule
from onward.run.sync_schedule import SyncSchedule

import toys
from processes import wait_for


@pytest.mark.parametrize(
    ("stall", "write", "seconds"), [(0.01, 0.1, 30), (2, 5, 200), (0.1, 40, 160), (20, 9, 600)]
)
def test_the_interval_costs_a_hundredth_and_leaves_the_writer_mostly_idle(stall, write, seconds):
    schedule = SyncSchedule(Settings(), 0)
    schedule.saved(stall), schedule.note_write(write)
    now = time.monotonic()
    assert not schedule.save_due(1, now + 0.88 * seconds, is_writing=False)
    assert schedule.save_due(1, now + seconds, is_writing=False) is Lifetime.INTERIM


@pytest.fixture
def always_due(monkeypatch):
    for name, value in (("SHORTEST_SECONDS", 1e-6), ("_STALLED", 1e9), ("_WRITING", 1e9)):
        monkeypatch.setattr(sync_schedule, name, value)


def train(steps, at_step=lambda run, step: None, **settings):
    settings = {"dir": "run", "framework": "none", "log_every": 1, **settings}
    with contextlib.suppress(SystemExit), onward.start(**settings) as run:
        run.track(state={})
        for step in run.steps(steps=steps):
            at_step(run, step)
    return onward.open_run("run").checkpoints


def test_frequent_saves_replace_each_other_and_stay_out_of_the_mirror(always_due, monkeypatch):
    """Each step takes a minute by the writer's clock."""
    minutes, seen = [0], []
    clock = {"time": lambda: 1e9 + 60 * minutes[0], "monotonic": time.monotonic}
    monkeypatch.setattr(writer, "time", type("Clock", (), clock))

    def at_step(run, step):
        toys.wait_for_writer()
        minutes[0] += 1
        seen.append(onward.open_run("run").checkpoints)
        if step.index == 45:
            wait_for(lambda: onward.open_run("mirror/run").checkpoints == [20, 30, 40])

    train(47, at_step, mirror="mirror")
    assert (seen[5], seen[14], seen[45]) == ([3, 4, 5], [10, 13, 14], [20, 30, 40, 45])


@pytest.mark.parametrize("every", ["auto", "0.000001s"])
def test_a_timed_save_never_waits_for_the_one_before(always_due, monkeypatch, every):
    may_write, write = threading.Event(), TensorFile.write

    def held_up(*arguments, **options):
        assert may_write.wait(60)
        write(*arguments, **options)

    monkeypatch.setattr(TensorFile, "write", held_up)
    steps = train(20, lambda _, step: step.index == 19 and may_write.set(), checkpoint_every=every)
    assert steps == [1, 20]


def test_rotation_leaves_alone_what_is_to_be_kept_and_the_run_remembers_keep_every():
    def at_step(run, step):
        if step.index == 2:
            run.save(keep=True)

    train(14, at_step, keep=1, keep_every=5, checkpoint_every=2, stop_at=6)
    assert train(14, at_step, checkpoint_every=2) == [3, 5, 10, 14]


def test_keep_every_holds_within_short_epochs_and_after_the_last_step():
    for epochs in (3, 5):
        with onward.start(dir="run", framework="none", keep=1, keep_every=6) as run:
            for _ in run.epochs(epochs):
                for _ in run.batches(onward.Loader(range(4), 1)):
                    pass
            run.save(keep=epochs == 5)
    assert onward.open_run("run").checkpoints == [4, 6, 12, 16, 18, 20]
