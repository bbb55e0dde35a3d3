import collections
import dataclasses
import gc
import os
import random
import signal
import sys
import tempfile

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onward
from onward import Loader, OnwardError
from onward.data.source import to_device

import toys
from processes import Job, launch, wait_for


def flat(batches):
    return [sample for batch in batches for sample in batch]


@given(
    st.integers(0, 50),
    st.integers(1, 12),
    st.booleans(),
    st.booleans(),
    st.none() | st.integers(1, 5),
)
def test_a_pass_gives_each_sample_once(count, size, shuffle, drop_last, micro):
    options = {"shuffle": shuffle, "drop_last": drop_last, "micro_batch_size": micro}
    loader = Loader(range(count), size, collate_fn=list, **options)
    for _ in range(2):
        batches = list(loader)
        samples = flat(batches)
        assert len(set(samples)) == len(samples) == (count - count % size if drop_last else count)
        assert shuffle or samples == sorted(samples)
        assert max(map(len, batches), default=0) <= (micro or size)


@given(st.integers(1, 30), st.integers(1, 8), st.integers(0, 20), st.none() | st.integers(1, 3))
def test_a_saved_position_continues_at_any_batch(count, size, taken, micro):
    def make():
        return onward.cycle(Loader(range(count), size, micro_batch_size=micro, collate_fn=list))

    first, second = make(), make()
    for _ in range(taken):
        next(first)
    second.load_state_dict(first.state_dict())
    for _ in range(12):
        assert (next(second), second.epoch) == (next(first), first.epoch)


def test_the_next_pass_is_the_next_epoch_even_after_a_break():
    whole, broken = (Loader(range(50), 10, collate_fn=list) for _ in range(2))
    epochs = [list(whole), list(whole)]
    next(iter(broken))
    assert list(broken) == epochs[1] != epochs[0]
    broken.set_epoch(0)
    assert list(broken) == epochs[0]
    with pytest.raises(OnwardError, match="batch_size=10.*batch_size=5"):
        Loader(range(50), 5).load_state_dict(whole.state_dict())


def test_arrays_are_gathered_to_what_the_frameworks_own_loader_gives(kit):
    x, y = toys.arrays(10)
    tensors = [kit.tensor(x), kit.tensor(y)]
    dataset = kit.data.TensorDataset(*tensors) if kit.is_torch else kit.data.TensorDataset(tensors)
    backwards = kit.data.Subset(kit.data.Subset(dataset, range(9, -1, -1)), list(range(9, -1, -1)))
    np.save("x.npy", x)
    mapped = np.load("x.npy", mmap_mode="r")
    expected = [
        [kit.array(part) for part in batch] for batch in kit.data.DataLoader(dataset, batch_size=4)
    ]
    for data in (
        dataset,
        backwards,
        (mapped, y),
        list(zip(x, y, strict=True)),
        {"x": x, "y": tensors[1]},
    ):
        batches = [
            list(b.values()) if isinstance(b, dict) else b for b in Loader(data, 4, shuffle=False)
        ]
        np.testing.assert_equal(
            [[kit.array(part) for part in batch] for batch in batches], expected
        )


def test_a_subclass_keeps_its_own_reading_and_getitems_is_used(torch_kit):
    class Doubled(torch_kit.data.TensorDataset):
        def __getitem__(self, index):
            return self.tensors[0][index] * 2

    class Batched(list):
        def __getitems__(self, indices):
            return [len(indices)] * len(indices)

    assert next(iter(Loader(Doubled(torch_kit.tensor([1, 2])), 2, shuffle=False))).tolist() == [
        2,
        4,
    ]
    assert next(iter(Loader(Batched("abc"), 3))).tolist() == [3, 3, 3]


def test_workers_change_nothing_and_the_users_generators_are_left_alone(kit):
    def read(workers):
        random.seed(1), np.random.seed(1), kit.seed(1)
        loader = Loader(toys.Noisy(kit, 10), 4, num_workers=workers or 0)
        batches = [kit.array(x) for _ in range(2) for x, _ in loader] if workers is not None else []
        return batches, (random.random(), np.random.rand(), kit.draw())

    np.testing.assert_equal(read(2), read(0))
    assert read(0)[1] == read(None)[1]


class Pids:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        with open("read", "a") as file:
            file.write(".")
        return os.getpid()


def test_workers_outlive_epochs_read_across_their_ends_and_go_with_the_loader(kit):
    loader = Loader(Pids(), 2, num_workers=2, collate_fn=list)
    pids = set(flat(loader))
    wait_for(lambda: os.path.getsize("read") > 4, "the next epoch to be read ahead")
    assert set(flat(loader)) == pids
    assert len(pids - {os.getpid()}) == 2
    with onward.start(dir="run") as run:
        in_run = {pid for step in run.steps(loader, epochs=3) for batch in step for pid in batch}
    assert len(in_run) == 2
    del loader
    gc.collect()
    wait_for(lambda: not {child.pid for child in psutil.Process().children()} & (pids | in_run))


def test_a_dropped_loader_ends_its_workers_without_the_garbage_collector(kit):
    loader = Loader(Pids(), 2, collate_fn=list)
    loader.num_workers = 1
    [pid] = set(flat(loader))
    assert pid != os.getpid()
    gc.disable()
    try:
        del loader
        assert pid not in {child.pid for child in psutil.Process().children()}
    finally:
        gc.enable()


def test_a_loader_and_a_mix_show_users_no_internals():
    def public(obj):
        return " ".join(name for name in dir(obj) if not name.startswith("_"))

    assert public(onward.Mix([range(3)], [1])) == ""
    assert public(Loader(range(3), 1)) == (
        "batch_size close dataset drop_last epoch indices load_state_dict micro_batch_size "
        "num_workers seed set_epoch shuffle state_dict"
    )


def test_an_error_in_a_worker_reaches_the_loop(kit):
    class Broken(Pids):
        def __getitem__(self, index):
            raise KeyError("the cause")

    with pytest.raises(KeyError, match="the cause"):
        list(Loader(Broken(), 2, num_workers=1))


def test_workers_also_work_under_spawn(write):
    script = """
import multiprocessing, onward, toys, torch
if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    kit = toys.Kit("torch")
    assert toys.train(kit, dir="a", epochs=1)[0] == toys.train(kit, dir="b", epochs=1, workers=1)[0]
"""
    Job([write("spawned.py", script)]).succeed()


def test_workers_still_fork_once_a_library_has_fixed_pythons_default_start_method(write):
    script = """
import multiprocessing, onward, torch
multiprocessing.RLock()  # As tqdm does.
loader = onward.Loader(range(4), 2, shuffle=False, collate_fn=lambda x: sum(x), num_workers=1)
assert list(loader) == [1, 5]
"""
    Job([write("unguarded.py", script)]).succeed()


def shares():
    options = [{"shuffle": True}, {"shuffle": False}, {"shuffle": True, "micro_batch_size": 2}]
    return [list(onward.Loader(range(15), 7, collate_fn=list, **each)) for each in options]


def test_ranks_share_an_epoch_and_top_up_only_when_shuffling():
    shuffled, ordered, micro = zip(*launch(shares, 3).results(), strict=True)
    assert sorted(flat(flat(ordered))) == list(range(15))
    assert [len(batches) for batches in (*shuffled, *micro)] == [3, 3, 3, 6, 6, 6]
    steps = [flat(step) for step in zip(*shuffled, strict=True)]
    assert steps[2][1:] == steps[0][:6]
    assert sorted(flat(steps)[:15]) == list(range(15))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: Loader(range(3), 0), "`batch_size` is 0"),
        (lambda: Loader((n for n in range(3)), 1), "not a dataset"),
        (lambda: Loader((np.ones(3), np.ones(4)), 1), "different lengths"),
        (lambda: Loader({"x": np.ones(3), "y": [1, 2, 3]}, 1), "each member must be an array"),
        (lambda: Loader(range(3), 2, weights=[1, -1, 1]), "none negative"),
        (lambda: list(Loader(range(3), 2, order=lambda step: [0, 3])), "from 0 to 2"),
        (lambda: next(onward.cycle(Loader(range(3), 4, drop_last=True))), "cannot be cycled"),
        (lambda: list(onward.cycle(iter([1]))), "read only once"),
    ],
)
def test_mistakes_are_named(make, expected):
    with pytest.raises(OnwardError, match=expected):
        make()


def test_cycle_tells_the_frameworks_samplers_the_epoch(kit):
    dataset = [np.array(n) for n in range(8)]
    if kit.is_torch:
        sampler = kit.data.DistributedSampler(dataset, 1, 0)
        loader = kit.data.DataLoader(
            dataset, batch_sampler=kit.data.BatchSampler(sampler, 8, False)
        )
    else:
        loader = kit.data.DataLoader(
            dataset, batch_sampler=kit.data.DistributedBatchSampler(dataset, 8, 1, 0, True)
        )
    batches = onward.cycle(loader)
    orders = [tuple(next(batches).tolist()) for _ in range(3)]
    assert (len(set(orders)), batches.epoch, len(batches)) == (3, 2, 1)


def test_an_order_of_the_users_own_and_weights():
    own = Loader(range(6), 2, order=lambda step: [step, 5], collate_fn=list)
    assert list(own) + list(own)[:1] == [[0, 5], [1, 5], [2, 5], [3, 5]]
    weighted = Loader(range(3), 3000, weights=[1, 0, 3], collate_fn=collections.Counter)
    [counts] = weighted
    assert (counts[1], counts[2]) == (0, pytest.approx(2250, abs=100))
    assert list(weighted) != [counts]


def test_a_mix_keeps_its_proportions_and_repeats_each_dataset_evenly():
    mix = onward.Mix([range(100), range(100, 105), range(200, 203)], weights=[3, 1, 0])
    loader = Loader(mix, 10, collate_fn=list)
    batches = (list(loader) + list(loader))[:20]
    assert {sum(sample >= 100 for sample in batch) for batch in batches} == {2, 3}
    counts = collections.Counter(flat(batches))
    assert [counts[sample] for sample in range(100, 105)] == [10] * 5
    assert {counts[sample] for sample in range(100)} == {1, 2}


def test_a_hugging_face_dataset_is_read_a_batch_at_a_time(torch_kit):
    import datasets

    sizes = []
    dataset = datasets.Dataset.from_dict({"n": list(range(10))})
    dataset.set_transform(lambda batch: sizes.append(len(batch["n"])) or batch)
    assert sorted(flat(batch["n"].tolist() for batch in Loader(dataset, 4))) == list(range(10))
    assert sizes == [4, 4, 2]


def test_big_endian_arrays_are_read(kit):
    assert next(iter(Loader(np.arange(3, dtype=">i4"), 3, shuffle=False))).tolist() == [0, 1, 2]


def test_any_shape_of_batch_reaches_the_device_as_what_it_was(torch_kit):
    @dataclasses.dataclass(frozen=True)
    class Pair:
        x: object

    x = torch_kit.tensor([[1.0]])
    batch = [
        Pair(x),
        collections.OrderedDict(x=x),
        torch_kit.nn.utils.rnn.pack_sequence([x]),
        "text",
    ]
    moved = to_device(batch, "meta")
    assert list(map(type, moved)) == list(map(type, batch))
    assert {each.device.type for each in (moved[0].x, moved[1]["x"], moved[2].data)} == {"meta"}
    assert batch[0].x is batch[1]["x"] is x


@given(st.lists(st.sampled_from(["load", "normal", "uniform", "save", "restore"]), max_size=12))
def test_loading_never_shows_in_the_callers_numpy_draws(actions):
    def draws(load):
        np.random.seed(0)
        found, saved = [], np.random.get_state()
        for action in [*actions, "normal"]:
            if action == "load":
                load()
            elif action in ("save", "restore"):
                saved = np.random.get_state() if action == "save" else saved
                np.random.set_state(saved)
            else:
                found.append(getattr(np.random, action)())
        return found

    loader = Loader(range(2), 1, collate_fn=lambda _: np.random.normal())
    assert draws(lambda: list(loader)) == draws(lambda: None)


def leaving_workers_behind(kit, killed):
    sys.modules["tempfile"].tempdir = os.environ["TMPDIR"]
    loader = onward.Loader([kit.tensor([1.0])] * 8, 2, num_workers=1)
    list(loader)
    if killed:
        os.kill(os.getpid(), signal.SIGKILL)
    globals()["kept"] = loader


@pytest.mark.parametrize("killed", [False, True])
def test_workers_leave_no_scratch_folder(killed):
    with tempfile.TemporaryDirectory() as scratch:  # A short path, since it will hold a socket.
        job = launch(leaving_workers_behind, env={"TMPDIR": scratch}, killed=killed).wait()
        wait_for(lambda: not job.survivors())
        assert (job.statuses, os.listdir(scratch)) == ([-9 * killed], [])


def test_a_mix_of_mixes_keeps_all_proportions():
    inner = onward.Mix([range(5), range(5, 10), range(10, 15)], [1, 0, 2])
    [batch, *_] = Loader(onward.Mix([inner, range(15, 20)], [3, 1]), 8, collate_fn=list)
    assert collections.Counter(n // 5 for n in batch) == {0: 2, 2: 4, 3: 2}


def test_named_tuples_and_any_mapping_of_arrays_are_columns():
    Pair, x = collections.namedtuple("Pair", "a b"), np.arange(3)
    np.savez("data.npz", a=x, b=x)
    [batch] = Loader(Pair(x, x), 3, shuffle=False)
    assert (type(batch), batch.b.tolist()) == (Pair, [0, 1, 2])
    for mapping in (np.load("data.npz"), collections.OrderedDict(a=x, b=x)):
        [batch] = Loader(mapping, 3, shuffle=False)
        assert batch["b"].tolist() == [0, 1, 2]
    with pytest.raises(OnwardError, match="read as columns"):
        Loader((["a", "b", "c"], [0, 1, 2]), 1)


def test_a_stream_is_cut_into_micro_batches_in_a_plain_pass():
    class Numbers:
        def __iter__(self):
            return iter(range(7))

    loader = Loader(Numbers(), 4, micro_batch_size=2, collate_fn=list)
    assert list(loader) == [[0, 1], [2, 3], [4, 5], [6]]


class ByEpoch:
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.epoch


def test_cycle_tells_the_epoch_to_a_dataset_in_workers(torch_kit):
    batches = onward.cycle(Loader(ByEpoch(), 1, num_workers=1, collate_fn=sum))
    assert [next(batches) for _ in range(3)] == [0, 1, 2]
    batches.loader.close()
