"""Each source goes on from where it was when the batch size, the weights or its length change."""

import contextlib
import itertools
import json
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onward
from onward import Loader, Mix, OnwardError

import toys
from processes import launch

LENGTHS = 7, 19, 40
SOURCES = [range(100 * n, 100 * n + length) for n, length in enumerate(LENGTHS)]

sizes = st.integers(1, 12)
weights = st.lists(st.sampled_from([0, 0.03, 1, 2.5]), min_size=3, max_size=3).filter(any)


def assert_whole_passes(samples, source):
    own = [sample for sample in samples if sample in source]
    for start in range(0, len(own), len(source)):
        one_pass = own[start : start + len(source)]
        assert len(set(one_pass)) == len(one_pass)


def batches_of(folder):
    return [json.loads(row["samples"]) for row in onward.open_run(folder).metrics]


def log_steps(run, loader, **length):
    for step in run.steps(loader, **length):
        run.log(samples=json.dumps([n for batch in step for n in batch]), epoch=step.epoch)


def train(loops, folder="run", **settings):
    """Each loop is a loader and a total. Gives each step's samples, also after a pause."""
    with (
        contextlib.suppress(SystemExit),
        onward.start(dir=folder, framework="none", **settings) as run,
    ):
        for loader, total in loops:
            log_steps(run, loader, steps=total)
    return batches_of(folder)


def mixed(size, weights):
    return Loader(Mix(SOURCES, weights), size, collate_fn=list)


@given(st.lists(st.tuples(sizes, weights), min_size=1, max_size=30))
def test_no_change_repeats_or_skips_a_sample_of_a_mix_and_the_proportions_hold(plan):
    loader = mixed(lambda step: plan[step % len(plan)][0], lambda step: plan[step % len(plan)][1])
    batches = list(itertools.islice(onward.cycle(loader), 60))
    steps = [plan[step % len(plan)] for step in range(60)]
    assert list(map(len, batches)) == [size for size, _ in steps]
    for source in SOURCES:
        given = [[n for n in batch if n in source] for batch in batches]
        counts = np.zeros(len(source), int)
        for batch in given:
            np.add.at(counts, np.array(batch, int) - source.start, 1)
            assert counts.max() - counts.min() <= 1
    due = sum(size * each[0] / sum(each) for size, each in steps)
    assert abs(sum(n in SOURCES[0] for batch in batches for n in batch) - due) <= 1


@given(st.lists(sizes, min_size=1, max_size=9), st.integers(12, 50), st.booleans())
def test_no_batch_size_repeats_or_skips_a_sample_within_an_epoch(plan, count, drop_last):
    loader = Loader(
        range(count), lambda step: plan[step % len(plan)], drop_last=drop_last, collate_fn=list
    )
    for epoch in range(3):
        length, batches = len(loader), list(loader)
        samples = [n for batch in batches for n in batch]
        (whole := Loader(range(count), count, collate_fn=list)).set_epoch(epoch)
        assert samples == next(iter(whole))[: len(samples)]
        assert len(batches) == length
        assert count - len(samples) < (max(plan) if drop_last else 1)


@settings(max_examples=12)
@given(st.lists(st.tuples(sizes, weights, st.integers(1, 6)), min_size=2, max_size=3))
def test_a_function_a_later_loop_and_a_resume_all_give_the_same_steps(stages):
    totals = list(itertools.accumulate(steps for *_, steps in stages))
    each = [stage for stage in stages for _ in range(stage[2])]
    planned = [(mixed(lambda step: each[step][0], lambda step: each[step][1]), totals[-1])]
    loops = [(mixed(*stage[:2]), total) for stage, total in zip(stages, totals, strict=True)]
    with tempfile.TemporaryDirectory() as folder:
        expected = train(planned, f"{folder}/function")
        train(loops, f"{folder}/loops", stop_at=totals[0] + 1)
        assert train(loops, f"{folder}/loops") == expected
        for loader, total in loops:
            resumed = train(
                [(loader, totals[-1])], f"{folder}/run", stop_at=total, resume=total > totals[0]
            )
        assert resumed == expected


def test_epochs_follow_a_batch_size_that_is_a_function():
    for stop_at in (3, 5, None):
        with (
            contextlib.suppress(SystemExit),
            onward.start(dir="run", framework="none", stop_at=stop_at) as run,
        ):
            log_steps(
                run, Loader(range(12), lambda step: 2 if step < 2 else 4, collate_fn=list), epochs=2
            )
    assert [row["epoch"] for row in onward.open_run("run").metrics] == [0] * 4 + [1] * 3
    assert_whole_passes([n for batch in batches_of("run") for n in batch], range(12))


@pytest.mark.parametrize("in_mix", [False, True])
def test_a_longer_dataset_needs_resume_and_comes_in_at_the_next_pass(in_mix):
    def loops(data):
        return [(Loader(Mix([data], [1]) if in_mix else data, 4, collate_fn=list), 8)]

    train(loops(list(range(12))), stop_at=2)
    with pytest.raises(OnwardError, match="was 12 and is now 20.*resume"):
        train(loops(list(range(20))))
    with pytest.raises(OnwardError, match="not that of the last attempt"):
        train(loops(list(range(20))[::-1]), resume=True)
    train(loops(list(range(20))), resume=True, stop_at=4)
    samples = [n for batch in train(loops(list(range(20)))) for n in batch]
    assert (sorted(samples[:12]), sorted(samples[12:])) == (list(range(12)), list(range(20)))
    assert "was 12 and is now 20" in (onward.open_run("run").dir / "run.json").read_text()


class Counting:
    def __iter__(self):
        return iter(range(1000))


def test_a_stream_goes_on_with_another_batch_size():
    def loops(last_size):
        stream = Counting()
        first = Loader(stream, lambda step: step + 1, collate_fn=list)
        return [(first, 3), (Loader(stream, last_size, collate_fn=list), 8)]

    for stop_at in (2, 3, 5):
        train(loops(2), stop_at=stop_at)
    train(loops(5), stop_at=7, resume=True)
    batches = train(loops(5))
    assert list(map(len, batches)) == [1, 2, 3, 2, 2, 5, 5, 5]
    assert [n for batch in batches for n in batch] == list(range(25))


def test_within_run_epochs_a_mix_goes_on_from_epoch_to_epoch_and_through_a_change():
    def script(size, **settings):
        with (
            contextlib.suppress(SystemExit),
            onward.start(dir="run", framework="none", checkpoint_every=1, **settings) as run,
        ):
            loader = mixed(size, lambda step: [0, 1, 1 + step // 5])
            for _ in run.epochs(3):
                log_steps(run, loader)

    script(11, stop_at=3)
    script(11, stop_at=8)
    script(6, stop_at=10, resume=True)
    script(6)
    batches = batches_of("run")
    assert list(map(len, batches)) == [11] * 8 + [6] * (8 + 11)
    counts = np.zeros(40, int)
    for batch in batches:
        np.add.at(counts, [n - 200 for n in batch if n >= 200], 1)
        assert counts.max() - counts.min() <= 1


def test_order_gets_the_steps_index_in_every_loop_and_may_give_any_number_of_indices():
    ordered = Loader(range(50), 4, order=lambda step: [step] * (1 + step % 3), collate_fn=list)
    loops = [(Loader(range(10), 4, collate_fn=list), 2), (ordered, 6)]
    train(loops, stop_at=4)
    assert train(loops)[2:] == [[2, 2, 2], [3], [4, 4], [5, 5, 5]]


def test_a_wrong_batch_size_far_ahead_is_refused_at_once():
    for later, message in ((0, r"`batch_size\(\d+\)` is 0"), (11, "fewer than one batch of 11")):
        loader = Loader(range(10), lambda step, later=later: 2 if step < 9000 else later)
        with pytest.raises(OnwardError, match=message):
            train([(loader, 10_000)])
        assert not onward.open_run("run").metrics


def ramped(kit, **settings):
    with onward.start(**{"dir": "run", "exact": True, **settings}) as run:
        model = run.parallel(kit.net(norm=False))
        optimizer = kit.optimizer("AdamW", model.parameters(), 0.01)
        run.track(model=model, optimizer=optimizer)
        loader = onward.Loader(toys.Noisy(kit), lambda step: 9 + 2 * step, micro_batch_size=4)
        for step in run.steps(loader, steps=6):
            for x, y in step:
                step.backward(kit.loss(model, x, y))
            kit.update(optimizer)
    return kit.bits(model, optimizer)


def test_a_ramp_gives_the_same_bits_on_other_numbers_of_ranks(framework):
    unbroken = launch(ramped, 1, framework, dir="unbroken")
    assert launch(ramped, 3, framework, stop_at=3).wait().statuses == [75] * 3
    assert launch(ramped, 2, framework).results() == unbroken.results() * 2


def budgeted(kit):
    with onward.start(dir=f"run-{onward.dist.world_size()}") as run:
        model = run.parallel(kit.net(norm=False, dropout=0))
        optimizer = kit.optimizer("SGD", model.parameters(), 0.1)
        run.track(model=model, optimizer=optimizer)
        loader = onward.Loader(
            toys.arrays(), 4, order=lambda step: list(range(step, 1 + step + step % 4))
        )
        for step in run.steps(loader, steps=6):
            count = step.sum(lambda batch: len(batch[0]))
            for x, y in step:
                step.backward((loss := kit.loss(model, x, y)) * len(x), over=count)
                run.log(loss=loss, count=count)
            kit.update(optimizer)
    onward.dist.barrier()
    return [value for row in onward.open_run(run.dir).metrics for value in row.values()]


def test_an_order_may_give_fewer_indices_than_there_are_ranks():
    one, three = launch(budgeted), launch(budgeted, 3)
    assert three.results()[0] == pytest.approx(one.results()[0], rel=1e-5)
