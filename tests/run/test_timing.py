"""What a run records of its time. A fake clock stands in where seconds are compared."""

import json
import time
from pathlib import Path

import numpy as np
import pytest

import onward
from onward import dist
from onward.cli.views.time_spent import TimeSpent
from onward.dist.workload import Looks, slow_rank
from onward.rundir.reader import RunReader

import toys
from processes import command, launch


@pytest.fixture
def spend(monkeypatch):
    """Only this function moves the clock."""
    now = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr("onward.run.stopwatch._is_first_run", False)
    return lambda seconds: now.append(now.pop() + seconds)


def test_each_second_is_booked_to_what_it_was_spent_on_and_lost_steps_are_counted_apart(spend):
    def collate(samples):
        spend(0.5)
        return np.array(samples)

    def train(fail_at=None):
        with onward.start(dir="run", framework="none", checkpoint_every=4, log_every=1) as run:
            spend(7)
            for step in run.steps(onward.Loader(range(20), 10, collate_fn=collate), steps=8):
                if step.index == fail_at:
                    raise KeyError
                for x in step:
                    spend(2), run.log.sum(tokens=3 * len(x))
                if step.every(8):
                    with run.evaluate("test", onward.Loader(np.arange(2), 2)):
                        spend(3)
            spend(1)

    with pytest.raises(KeyError):
        train(fail_at=6)
    train()
    spent = TimeSpent.of(RunReader("run"))
    assert spent.seconds == {
        "training": 16,
        "data": 4,
        "evaluation": 3,
        "start-up": 14,
        "repeated steps": 5,
        "other": 1,
    }
    assert spent.speed() == {"step_seconds": 2.5, "samples_per_second": 4, "tokens_per_second": 12}
    assert onward.open_run("run").metrics[0] == {"step": 1, "tokens": 30}
    assert "4 samples/s  12 tokens/s" in Path("run/log.txt").read_text()


def test_a_scripts_own_loader_is_counted_and_its_validation_is_not_training(spend, torch_kit):
    with onward.start(dir="run") as run:
        for _ in run.epochs(2):
            for _ in run.batches(torch_kit.data.DataLoader(range(10), 4)):
                spend(1)
            spend(5)
    spent = TimeSpent.of(RunReader("run"))
    assert spent.seconds == {"training": 6, "other": 10}
    assert sum(window.samples for window in spent.windows) == 20


def uneven(kit):
    import time

    with onward.start(dir="run") as run:
        run.track(model=(model := run.parallel(kit.net())))
        for step in run.steps(onward.Loader(toys.arrays(), 8), steps=12):
            for x, y in step:
                time.sleep(0.15 * dist.rank())
                step.backward(kit.loss(model, x, y))


def test_show_names_the_rank_that_the_others_wait_for(framework):
    launch(uneven, 2, framework).succeed()
    assert "Attempt 1: rank 1 is consistently slower" in (text := command("show", "run").stdout)
    assert [line.split()[0] for line in text.splitlines()[4:8]] == [
        "time",
        "speed",
        "totals",
        "memory",
    ]
    spent = json.loads(command("show", "run", "--json").stdout)["time"]
    assert spent["seconds"].keys() >= {"training", "data", "checkpoints", "start-up"}
    assert spent["memory"]["host"] > 2**20


@pytest.mark.parametrize(
    ("own", "looks", "expected"),
    [([5, 5, 9], 10, None), ([500, 560, 520], 1000, None), ([500, 700, 520], 1000, (1, 0.7, 0.51))],
)
def test_chance_and_a_small_gap_name_no_rank(monkeypatch, own, looks, expected):
    monkeypatch.setattr("onward.dist.world.world_size", lambda: 3)
    assert slow_rank([Looks(count, looks) for count in own]) == expected
