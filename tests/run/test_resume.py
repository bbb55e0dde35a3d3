"""Kill it anywhere, run the same command, and get the same bits."""

import json
import random
import signal
from pathlib import Path

import numpy as np
import pytest

import onward

import toys
from processes import launch
from toys import toy


def outcome(job):
    results = job.results()
    assert all(result[0] == results[0][0] for result in results)
    return results[0][0]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_run_killed_at_every_step_ends_with_the_unbroken_bits(framework, workers):
    unbroken = outcome(launch(toy, 1, framework, dir="unbroken"))
    options = {"workers": workers, "checkpoint_every": 1}
    for step in range(8):
        job = launch(toy, 1, framework, kill_at=step, other_names=step % 2, **options).wait()
        assert job.statuses == [-signal.SIGKILL], job.output
    assert outcome(launch(toy, 1, framework, **options)) == unbroken
    starts = [attempt["from_step"] for attempt in onward.open_run("run").journal()["attempts"]]
    assert len(set(starts)) >= 4, "the kills were meant to be resumed from many steps"
    assert [row["step"] for row in unbroken["rows"] if "loss" in row] == list(range(1, 9))


@pytest.mark.parametrize("workers", [0, 2])
def test_three_ranks_resume_to_the_same_bits(framework, workers):
    options = {"ranks": 3, "framework": framework, "micro_batch_size": 3}
    unbroken = outcome(launch(toy, dir="unbroken", **options))
    options |= {"workers": workers, "checkpoint_every": 1}
    for step, rank in [(1, 0), (4, 1), (6, 2)]:
        job = launch(toy, kill_at=step, kill_rank=rank, other_names=rank % 2, **options).wait()
        assert 0 not in job.statuses, job.output
    job = launch(toy, **options)
    assert outcome(job) == unbroken
    assert "Resuming" in job.output


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stop_at_each_step_in_turn_changes_nothing(kit, workers):
    unbroken, _ = toys.train(kit, dir="unbroken")
    for step in range(9):
        with pytest.raises(SystemExit) as exit:
            toys.train(kit, stop_at=step, workers=workers)
        assert exit.value.code == 75
        assert onward.open_run("run").checkpoints[-1] == step
        assert onward.open_run("run").status == "paused"
    assert toys.train(kit, workers=workers)[0] == unbroken
    assert Path("run/metrics.jsonl").read_bytes() == Path("unbroken/metrics.jsonl").read_bytes()


def test_how_often_it_logs_saves_and_evaluates_changes_nothing(framework):
    plain = outcome(launch(toy, 2, framework, dir="plain"))
    busy = launch(toy, 2, framework, log_every=1, checkpoint_every=3, evaluate_every=1)
    assert outcome(busy) == plain


def test_another_seed_gives_another_run(kit):
    assert toys.train(kit, dir="a")[0]["bits"] != toys.train(kit, dir="b", seed=1)[0]["bits"]


def test_a_late_resume_reads_no_earlier_batch_but_the_last():
    read = []

    class Spy:
        def __len__(self):
            return 10**10

        def __getitem__(self, index):
            read.append(index)
            return index

    def train(**settings):
        with onward.start(dir="run", framework="none", **settings) as run:
            loader = onward.Loader(Spy(), 1, collate_fn=list)
            for step in run.steps(loader, steps=30_002):
                list(step)
            return [int(loader.indices(step)[0]) for step in (29_999, 30_000, 30_001)]

    with pytest.raises(SystemExit):
        train(stop_at=30_000)
    read.clear()
    assert train() == read


def test_streams_differ_by_micro_batch_epoch_and_seed_and_repeat_between_launches(kit):
    class Draws:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return [random.random(), np.random.rand(), kit.draw()]

    def draws(folder, seed):
        found = []
        with onward.start(dir=folder, seed=seed) as run:
            loader = onward.Loader(Draws(), 2, micro_batch_size=1, collate_fn=list)
            found += Draws()[0]
            for step in run.steps(loader, epochs=2):
                found += Draws()[0]
                for number in range(2):
                    for [loaded] in step:
                        found += Draws()[0] + ([] if number else loaded)
                    found += Draws()[0]
            return found + Draws()[0]

    first, other = draws("a", 0), draws("b", 1)
    assert first == draws("c", 0)
    assert len({round(value, 7) for value in first + other}) == 2 * len(first)


def test_rows_past_the_checkpoint_and_a_torn_line_are_rewound():
    def train(fail_at=None):
        with onward.start(dir="run", checkpoint_every=10, log_every=1) as run:
            for step in run.steps(steps=20):
                if step.index == fail_at:
                    raise ZeroDivisionError
                run.log(index=step.index)

    with pytest.raises(ZeroDivisionError):
        train(fail_at=15)
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"step": 16, "ind')
    assert len(onward.open_run("run").metrics) == 15
    train()
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert rows == [{"step": index + 1, "index": index} for index in range(20)]


def test_a_finished_run_says_so_trains_nothing_and_gives_its_weights(kit, capsys):
    first, _ = toys.train(kit)
    capsys.readouterr()
    assert toys.train(kit, at_step=lambda *_: pytest.fail("a step was taken"))[0] == first
    assert "already finished" in capsys.readouterr().err


def test_values_logged_around_the_loop_are_there_once():
    def train(**settings):
        with onward.start(dir="run", **settings) as run:
            run.log(before=1)
            for _ in run.steps(steps=2):
                run.log(inside=2)
            run.log(inside=2, after=3)

    with pytest.raises(SystemExit):
        train(stop_at=1)
    train()
    train()
    assert onward.open_run("run").metrics == [
        {"step": 0, "before": 1},
        {"step": 1, "inside": 2},
        {"step": 2, "inside": 2},
        {"step": 2, "after": 3},
    ]


def with_own_state(stop_at):
    with onward.start(dir="run" if stop_at != 0 else "unbroken", stop_at=stop_at or None) as run:
        rng, totals = np.random.default_rng(onward.dist.rank()), {"sum": 0.0}
        run.track(rng=rng, totals=totals)
        for _ in run.steps(steps=6):
            totals["sum"] += rng.random()
    return totals["sum"]


def test_state_that_differs_between_ranks_comes_back_to_each():
    unbroken = launch(with_own_state, 2, stop_at=0).results()
    assert launch(with_own_state, 2, stop_at=3).wait().statuses == [75, 75]
    assert launch(with_own_state, 2, stop_at=None).results() == unbroken
    assert unbroken[0] != unbroken[1]


def test_a_resume_says_what_changed_that_the_bits_depend_on(torch_kit, capsys):
    with pytest.raises(SystemExit):
        toys.train(torch_kit, stop_at=1)
    torch_kit.lib.set_num_threads(2)
    try:
        toys.train(torch_kit)
    finally:
        torch_kit.lib.set_num_threads(1)
    assert "`threads` was 1 and is now 2" in capsys.readouterr().err
