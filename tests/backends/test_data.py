"""The `Data` protocol, on torch and Paddle."""

import contextlib
import itertools
import os
import random
import time

import numpy as np
import psutil
import pytest

from onward import backends


@pytest.fixture
def data(kit):
    return backends.named(kit.name).data


@contextlib.contextmanager
def reading(data, load, jobs, count=1, setup=lambda number: None, pin=False):
    batches, close = data.workers(load, iter(jobs), count, setup, pin)
    try:
        yield batches
    finally:
        close()


def test_a_loaders_iterator_has_a_position_that_moves_as_it_is_read(kit, data):
    loader = kit.data.DataLoader(
        kit.data.TensorDataset([kit.tensor([1.0] * 4)]) if not kit.is_torch else range(4)
    )
    batches = iter(loader)
    next(batches)
    before = data.position(batches)
    list(zip(range(3), batches, strict=False))
    assert None not in (before, after := data.position(batches))
    assert before != after
    assert [data.position(other) for other in (loader, iter([1]), 3)] == [None] * 3


def test_only_a_plain_tensor_dataset_has_columns(kit, data):
    x, y = kit.tensor([1.0, 2.0]), kit.tensor([3, 4])
    arguments = (x, y) if kit.is_torch else ([x, y],)
    subclass = type("Subclass", (kit.data.TensorDataset,), {})
    assert list(map(id, data.columns(kit.data.TensorDataset(*arguments)))) == [id(x), id(y)]
    assert data.columns(subclass(*arguments)) is data.columns((x, y)) is None


def test_only_a_plain_subset_is_looked_into(kit, data):
    subclass = type("Subclass", (kit.data.Subset,), {})
    assert data.subset(kit.data.Subset("abc", [2, 0])) == ("abc", [2, 0])
    assert data.subset(subclass("abc", [2, 0])) is data.subset("abc") is None


def test_workers_are_set_up_keep_the_order_of_endless_jobs_and_end_when_closed(data):
    numbers = []

    def load(job):
        time.sleep(0.02 * (job == 0))  # Later jobs are ready first.
        return job, numbers[0], os.getpid()

    with reading(data, load, itertools.count(), 2, numbers.append) as batches:
        jobs, workers, pids = zip(*itertools.islice(batches, 8), strict=True)
    assert (jobs, set(workers), numbers) == (tuple(range(8)), {0, 1}, [])
    assert len(set(pids) - {os.getpid()}) == 2
    assert not {child.pid for child in psutil.Process().children()} & set(pids)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("pin", [False, True])
def test_a_batch_arrives_in_the_form_that_load_gave_it(kit, data, pin):
    def load(job):
        return {"x": kit.tensor([job, 2.0]), "more": [kit.tensor([]), np.arange(2), "text", None]}

    with reading(data, load, [1.0], pin=pin) as batches:
        [batch] = batches
    empty, array, *others = batch["more"]
    assert (kit.array(batch["x"]).tolist(), tuple(empty.shape)) == ([1, 2], (0,))
    assert (type(array), array.tolist(), others) == (np.ndarray, [0, 1], ["text", None])


def test_an_error_in_load_is_raised_in_its_turn(data):
    with reading(data, lambda job: 1 / job, [1, 0]) as batches:
        assert next(batches) == 1
        with pytest.raises(ZeroDivisionError):
            next(batches)


def test_starting_workers_draws_from_no_global_generator(kit, data):
    def draws(block):
        random.seed(1), np.random.seed(1), kit.seed(1)
        with block as batches:
            list(batches)
        return random.random(), np.random.rand(), kit.draw()

    assert draws(reading(data, abs, [1])) == draws(contextlib.nullcontext([]))


def test_hide_worker_hides_the_worker_from_the_dataset(kit, data):
    def load(hide):
        if hide:
            data.hide_worker()
        return kit.data.get_worker_info() is None

    with reading(data, load, [False, True]) as batches:
        assert list(batches) == [False, True]
