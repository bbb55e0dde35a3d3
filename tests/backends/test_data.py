"""The `Data` protocol, on torch and Paddle."""

import contextlib
import gc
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
    # A forked worker that collected an earlier test's iterator could wait for its threads.
    gc.collect()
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


def test_a_worker_can_be_held_to_one_thread(kit, data):
    def load(_):
        if kit.is_torch:
            kit.lib.set_num_threads(2)
        data.use_one_thread()
        return kit.lib.get_num_threads() if kit.is_torch else kit.tensor([1]).sum().item()

    with reading(data, load, [0]) as batches:
        assert list(batches) == [1]


class Seen:
    """Each sample has what `get_worker_info` and `worker_init_fn` have shown in its worker."""

    def __init__(self, kit):
        self.kit, self.mark = kit, 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return np.float32([index, self.mark]), index

    def init(self, number):
        self.kit.data.get_worker_info().dataset.mark = 7


def loader_of(kit, **options):
    dataset = type("Dataset", (Seen, kit.data.Dataset), {})(kit)
    return kit.data.DataLoader(dataset, batch_size=3, worker_init_fn=dataset.init, **options)


def test_a_loaders_parts_give_its_batches_and_a_subclass_has_none(kit, data):
    parts = data.parts_of(loader := loader_of(kit))
    ours = [parts.collate([parts.dataset[n] for n in rows]) for rows in parts.sampler]
    assert repr(ours) == repr(list(loader))
    assert (parts.batch_size, parts.is_batched, parts.has_default_collate) == (3, True, True)
    subclass = type("Own", (kit.data.DataLoader,), {"__iter__": lambda self: iter(())})
    assert data.parts_of(subclass(parts.dataset)) is data.parts_of([1]) is None


def test_a_pass_that_is_begun_by_hand_has_the_loaders_order(kit, data):
    loader = loader_of(kit, shuffle=True)
    kit.seed(1), np.random.seed(1)
    expected = [kit.array(y).tolist() for _, y in loader]
    kit.seed(1), np.random.seed(1)
    sampler = iter(data.parts_of(loader).sampler)
    data.begin_pass(loader)
    assert list(sampler) == expected


def test_workers_that_stand_in_for_a_loader_run_its_init_on_its_dataset(kit, data):
    loader = loader_of(kit, num_workers=1)
    batches, close = data.iterate(loader, lambda number: None)
    assert kit.array(next(batches)[0])[0].tolist() == [0, 7]
    close()
    marks = lambda job: loader.dataset.mark  # noqa: E731
    batches, close = data.workers(marks, iter([0]), 1, lambda number: None, False, loader)
    assert (next(batches), loader.dataset.mark) == (7, 0)
    close()
