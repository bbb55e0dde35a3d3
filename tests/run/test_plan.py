"""Planning a loop: its length, its epochs, its place in the data, and its micro-batches."""

import itertools

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onward import Loader, OnwardError
from onward.run.data_plan import timeline_of
from onward.run.plan import loop_request, plan_loop


def plan(loader=None, *, after=None, stored=None, step=0, best=None, exact=False, **length):
    request = loop_request(loader, length.get("steps"), length.get("epochs"))
    options = {"step": step, "best_step": best, "exact": exact}
    return plan_loop(
        request, after, stored, previous_sources=[loader and loader.dataset], **options
    )


def epochs_in(loop, loader):
    timeline = timeline_of(loader, loop, loop.start)
    return [timeline.place(step).epoch for step in range(loop.start, loop.total)]


def ended(loop, step=None):
    return msgspec.structs.replace(loop, end=loop.total if step is None else step)


def test_epochs_become_steps_and_a_short_batch_counts_unless_it_is_dropped():
    assert plan(Loader(range(10), 4), epochs=3).total == 9
    assert plan(Loader(range(10), 4, drop_last=True), epochs=3).total == 6
    assert plan(Loader(range(10), 4, micro_batch_size=3), steps=5.0).micro_batches == [3, 1]


@given(st.integers(4, 30), st.integers(1, 4), st.sets(st.integers(1, 40), min_size=1, max_size=5))
def test_loops_over_one_loader_give_the_positions_and_epochs_of_a_single_loop(size, batch, totals):
    loader, previous, found = Loader(range(size), batch), None, []
    for total in sorted(totals):
        previous = ended(loop := plan(loader, after=previous, steps=total))
        found += enumerate(epochs_in(loop, loader), loop.start + loop.offset)
    per_epoch = len(range(0, size, batch))
    assert found == [(i, i // per_epoch) for i in range(max(totals))]


@pytest.mark.parametrize(("end", "epoch"), [(0, 0), (2, 1), (3, 1), (4, 2)])
def test_other_data_begins_with_a_whole_epoch_of_its_own(end, epoch):
    first = ended(plan(Loader(range(12), 4), epochs=5), end)
    second = plan(loader := Loader(range(10), 2), after=first, epochs=epoch + 2)
    assert epochs_in(second, loader) == [epoch] * 5 + [epoch + 1] * 5
    assert (second.start, (second.start + second.offset) % 5) == (end, 0)


def test_a_loop_without_data_keeps_the_count_of_epochs():
    first = ended(plan(Loader(range(12), 4), epochs=2))
    second = ended(plan(after=first, steps=9))
    assert (second.first_epoch, plan(Loader(range(8), 4), after=second, epochs=3).total) == (2, 11)


def test_a_total_that_is_already_reached_is_refused_with_the_total_to_write():
    first = ended(plan(loader := Loader(range(12), 4), epochs=2))
    with pytest.raises(OnwardError, match="write `epochs=4`"):
        plan(loader, after=first, epochs=2)
    with pytest.raises(OnwardError, match="write `steps=10`"):
        plan(loader, after=first, steps=4)


@pytest.mark.parametrize(
    ("stored_end", "total", "end"), [(None, 9, None), (4, 9, 4), (4, 12, None), (None, 3, 4)]
)
def test_a_resumed_loop_stays_ended_unless_it_gets_more_steps(stored_end, total, end):
    stored = msgspec.structs.replace(plan(steps=9, best=1), end=stored_end)
    resumed = plan(stored=stored, step=4, best=3, steps=total)
    assert (resumed.end, resumed.best_before) == (end, 1)


def test_a_resumed_loop_keeps_its_micro_batches_unless_a_size_is_given():
    stored = plan(Loader(range(20), 8, micro_batch_size=3), steps=9)
    sizes = [
        plan(Loader(range(20), 8, micro_batch_size=size), stored=stored, steps=9).micro_batches
        for size in (None, 4)
    ]
    assert sizes == [[3, 3, 2], [4, 4]]


@pytest.mark.parametrize(
    ("loader", "expected"),
    [
        (Loader(np.arange(21), 4), "length was 20 and is now 21"),
        (Loader(np.arange(20), 5), "batch size was 4 and is now 5"),
        (Loader(np.arange(20), 4, drop_last=True), "`drop_last` was False and is now True"),
        (Loader(np.arange(20)[::-1], 4), "not that of the last attempt"),
        (None, "length was 20 and is now None"),
    ],
)
def test_a_resume_on_other_data_is_refused(loader, expected):
    with pytest.raises(OnwardError, match=expected):
        plan(loader, stored=plan(Loader(np.arange(20), 4), steps=9), steps=9)


def test_a_length_that_is_not_a_whole_number_is_refused():
    for name, value in itertools.product(("steps", "epochs"), (-1, 1.5, "3")):
        with pytest.raises(OnwardError, match=f"`{name}` is .* whole number"):
            plan(Loader(range(4), 2), **{name: value})


def test_exact_needs_micro_batches_of_a_fixed_size():
    with pytest.raises(OnwardError, match="Give the Loader a `micro_batch_size`"):
        plan(Loader(range(4), 2), steps=1, exact=True)
