"""The ranks agree on every sync point, whichever of them asks for one and whenever."""

import concurrent.futures
import random
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onward import dist
from onward.dist import sync_points
from onward.dist.sync_points import SyncPoints

from processes import PATIENCE, launch


class MemoryStore:
    """A `SharedStore` for threads that stand in for ranks."""

    def __init__(self):
        self.values = {}

    def put(self, key, text):
        self.values[key] = text

    def get(self, key):
        return self.values.get(key)

    def wait(self, key, closed):
        while key not in self.values and not closed.wait(0.0002):
            pass
        return self.values.get(key)


def sync_steps(ranks, steps, wants, every, *, in_lockstep, seed=0):
    """The steps at which each rank syncs. `wants` has pairs of a rank and a step."""
    store = MemoryStore()
    gradients, exchange = (threading.Barrier(ranks, timeout=PATIENCE) for _ in range(2))

    def train(rank):
        points, delays, synced = SyncPoints(store, rank, ranks), random.Random(seed + rank), []
        points.begin_loop(0)
        exchange.wait()
        try:
            for step in range(1, steps + 1):
                if in_lockstep:
                    gradients.wait()
                time.sleep(delays.choice([0, 0, 0.002]))
                if points.is_due(step, step % every == 0 or step == steps, (rank, step) in wants):
                    exchange.wait()
                    points.passed(step)
                    synced.append(step)
        finally:
            points.close()
        return synced

    with concurrent.futures.ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(train, range(ranks))), store


@pytest.fixture(autouse=True)
def _quick_polling(monkeypatch):
    monkeypatch.setattr(sync_points, "_POLL_SECONDS", 0.001)


@settings(max_examples=40)
@given(
    ranks=st.integers(2, 4),
    wants=st.sets(st.tuples(st.integers(0, 1), st.integers(1, 12)), max_size=6),
    every=st.integers(2, 20),
    in_lockstep=st.booleans(),
    seed=st.integers(0, 99),
)
def test_all_ranks_sync_at_the_same_steps_and_no_wish_is_lost(
    ranks, wants, every, in_lockstep, seed
):
    (first, *others), _ = sync_steps(ranks, 12, wants, every, in_lockstep=in_lockstep, seed=seed)
    assert others == [first] * (ranks - 1)
    assert set(range(every, 13, every)) <= set(first)
    assert len(first) <= len(wants) + 12 // every + 1
    for _, step in wants if in_lockstep else ():
        assert step in first or step + 1 in first


def test_a_sync_point_that_all_ranks_want_is_at_that_very_step():
    wants = {(rank, 5) for rank in range(3)}
    assert sync_steps(3, 8, wants, 100, in_lockstep=True)[0] == [[5, 8]] * 3


def test_scheduled_sync_points_write_nothing_to_the_store():
    synced, store = sync_steps(3, 9, {(1, 6)}, 3, in_lockstep=True)
    assert (synced, store.values) == ([[3, 6, 9]] * 3, {})


def test_a_single_rank_syncs_whenever_it_wants():
    points = SyncPoints(None, 0, 1)
    asked = [(False, False), (False, True), (True, False)]
    assert [points.is_due(1, *each) for each in asked] == [False, True, True]


def on_real_ranks():
    from onward.dist.shared_store import SharedStore
    from onward.dist.sync_points import SyncPoints

    points, synced = SyncPoints(SharedStore(), dist.rank(), dist.world_size()), []
    points.begin_loop(0)
    for step in range(1, 10):
        dist.barrier()  # As the gradients' all-reduce does.
        if points.is_due(step, step == 9, (dist.rank(), step) == (2, 4)):
            synced.append(dist.gather(step))
            points.passed(step)
    points.close()
    return synced


def test_a_rank_that_waits_in_a_collective_still_answers(framework):
    assert launch(on_real_ranks, 3, framework).results() == [[[5, 5, 5], [9, 9, 9]]] * 3
