"""The `Group`, `KeyValueStore`, `Sync` and `Reducer` protocols, on two real gloo ranks.

Each script runs once for each framework, and reports what it saw. The tests compare that with
values that are worked out by hand.
"""

import functools

import pytest

from onward import backends

from processes import launch


@functools.cache
def seen(script, framework):
    """Each thing that a script reports, as a pair: what rank 0 saw and what rank 1 saw."""
    first, second = launch(script, 2, framework).results()
    return {key: (first[key], second[key]) for key in first}


def collectives(kit):
    import os
    from concurrent.futures import ThreadPoolExecutor

    import numpy as np

    from onward import backends, launcher

    group, rank, saw = backends.named(kit.name).group, int(os.environ["RANK"]), {}
    saw["before joining"] = group.position()
    group.join(rank, 2, rank, launcher.store_file())
    saw["position"] = group.position()

    rows = np.zeros((2, 3), np.uint8)
    group.all_gather(rows, np.arange(3, dtype=np.uint8) + 10 * rank)
    saw["all_gather"] = rows.tolist()
    totals = [np.array([2**60 + rank, 1]), np.array([[0.1], [rank]])]
    for total in totals:
        group.all_reduce(total)
    saw["all_reduce"] = [total.tolist() for total in totals]
    group.broadcast(message := np.full(2, 5 + rank, np.uint8), 1)
    saw["broadcast"] = message.tolist()

    mixed = [kit.tensor([1 + rank], dtype) for dtype in ("uint8", "bfloat16", "float16", "int64")]
    mixed += [kit.parameter([[2.0 + rank]]), kit.tensor(3.0 + rank)]
    group.broadcast_tensors(mixed)
    saw["broadcast_tensors"] = [kit.array(x).tolist() for x in mixed]
    for senders in ([0, 1], [1]):
        sent = kit.tensor([[rank, 0.0], [rank, 1.0]]) if rank in senders else None
        received = kit.tensor(np.full((len(senders), 2), -1.0))
        group.trade_rows(sent, received, senders)
        saw[f"trade_rows from {senders}"] = kit.array(received).tolist()
    group.gather_rows(gathered := kit.tensor(np.zeros((2, 2))), kit.tensor([rank, 7.0]))
    saw["gather_rows"] = kit.array(gathered).tolist()

    with group.counting() as count:
        counts = [count(), count()]
        kit.lib.distributed.all_reduce(kit.tensor([1.0]))
        counts.append(count())
        group.all_gather(rows, rows[0].copy())
        saw["counting"] = np.sign(np.diff([*counts, count()])).tolist()

    store = group.store()
    saw["missing key"] = store.get("nobody's")
    store.put(f"from {rank}", "replaced")
    store.put(f"from {rank}", f"naïve {rank}")
    with ThreadPoolExecutor(4) as threads:
        saw["counts"] = list(threads.map(lambda _: store.count("counter"), range(20)))
    group.all_reduce(np.zeros(1))  # Both ranks have put their keys after this.
    saw["other rank's key"] = group.store().get(f"from {1 - rank}")
    group.all_reduce(np.zeros(1))  # Rank 0 may hold the store, so it must not leave earlier.
    group.leave()
    group.leave()
    saw["after leaving"] = group.position()
    return saw


@pytest.fixture
def group_saw(framework):
    return seen(collectives, framework)


def on_both(value):
    return value, value


def test_a_rank_has_a_position_once_it_has_joined(group_saw):
    assert group_saw["before joining"] == on_both(None)
    assert group_saw["position"] == ((0, 2), (1, 2))


def test_torchs_group_is_gone_after_leaving():  # Paddle's ends with the process.
    assert seen(collectives, "torch")["after leaving"] == on_both(None)


def test_gathering_gives_each_rank_all_rows_in_the_order_of_the_ranks(group_saw):
    assert group_saw["all_gather"] == on_both([[0, 1, 2], [10, 11, 12]])
    assert group_saw["gather_rows"] == on_both([[0, 7], [1, 7]])


def test_all_reduce_adds_without_losing_precision(group_saw):
    assert group_saw["all_reduce"] == on_both([[2**61 + 1, 2], [[0.2], [1.0]]])


def test_broadcast_gives_the_sources_values(group_saw):
    assert group_saw["broadcast"] == on_both([6, 6])


def test_tensors_of_mixed_types_get_the_values_of_rank_0(group_saw):
    assert group_saw["broadcast_tensors"] == on_both([[1], [1], [1], [1], [[2]], 3])


def test_each_rank_receives_its_row_from_each_sender(group_saw):
    # A row is [sender, receiver].
    assert group_saw["trade_rows from [0, 1]"] == ([[0, 0], [1, 0]], [[0, 1], [1, 1]])
    assert group_saw["trade_rows from [1]"] == ([[1, 0]], [[1, 1]])


def test_the_store_gives_the_latest_text_and_does_not_wait_for_a_missing_key(group_saw):
    assert group_saw["missing key"] == on_both(None)
    assert group_saw["other rank's key"] == ("naïve 1", "naïve 0")


def test_a_counter_gives_each_total_to_one_thread_of_one_rank(group_saw):
    first, second = group_saw["counts"]
    assert sorted(first + second) == list(range(1, 41))


def test_the_scripts_collectives_and_ours_are_counted(group_saw):
    assert group_saw["counting"] == on_both([0, 1, 1])


def gradients(kit):
    """The loss is `(x * weight).sum()`, so a rank's own gradient is its x: 1 or 3."""
    import os

    from onward import backends, launcher

    backend, rank, saw = backends.named(kit.name), int(os.environ["RANK"]), {}
    sync, training, x = backend.sync, backend.training, 1.0 + 2 * rank
    backend.group.join(rank, 2, rank, launcher.store_file())

    class Model(kit.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = kit.parameter([1.0]), kit.parameter([1.0])

        def forward(self, x, name="a"):
            return (x * getattr(self, name)).sum()

    def found(model):
        return [None if p.grad is None else p.grad.item() for p in (model.a, model.b)]

    def cases():
        reducer = sync.reducer(model := Model())
        armed = reducer.arm(model(x), False)
        armed.backward()
        saw["armed"] = armed.item(), found(model)

        reducer = sync.reducer(model := Model())
        (model(x) + model(x, "b")).backward()
        saw["not armed"] = found(model)
        reducer.arm(model(10 * x), True).backward()
        saw["accumulated"] = found(model)

        reducer = sync.reducer(model := Model())
        reducer.arm(model(x) if rank else kit.tensor(0.0), False).backward()
        saw["reached by one rank"] = found(model)

        wrap = kit.nn.parallel.DistributedDataParallel if kit.is_torch else kit.lib.DataParallel
        wrapped = wrap(model := Model(), find_unused_parameters=True)
        [wrapper] = sync.wrappers(wrapped)
        saw["wrappers"] = sync.wrappers(Model()), sync.wrappers(wrapped) == [wrapper]
        assert wrapper.ranks() == [0, 1]
        wrapper.prepare()
        wrapped(x).backward()
        saw["prepared"] = found(model)
        wrapper.in_micro_batches(True)
        loss = wrapped(x)
        wrapper.switch_off()
        loss.backward()
        saw["switched off"] = found(model)
        saw["keys"] = list(training.state(wrapped)), list(training.parameters(wrapped))
        saw["is_sharded"] = sync.is_sharded(model), sync.is_sharded(wrapped)

    cases()  # In a function, so that nothing refers to the group afterwards.
    backend.group.leave()
    return saw


@pytest.fixture
def sync_saw(framework):
    return seen(gradients, framework)


def test_an_armed_loss_keeps_its_value_and_averages_the_gradients_that_it_reaches(sync_saw):
    assert sync_saw["armed"] == ((1, [2, None]), (3, [2, None]))


def test_other_passes_stay_local_until_an_armed_one_averages_what_they_left(sync_saw):
    assert sync_saw["not armed"] == ([1, 1], [3, 3])
    assert sync_saw["accumulated"] == on_both([22, 2])


def test_a_rank_whose_loss_does_not_reach_the_model_counts_as_zero(sync_saw):
    assert sync_saw["reached by one rank"] == on_both([1.5, None])


def test_a_wrapper_averages_until_it_is_switched_off_even_after_a_forward_pass(sync_saw):
    assert sync_saw["wrappers"] == on_both(([], True))
    assert sync_saw["prepared"] == on_both([2, None])
    assert sync_saw["switched off"] == ([3, None], [5, None])


def test_a_wrapper_changes_no_key_and_shards_nothing(sync_saw):
    assert sync_saw["keys"] == on_both((["a", "b"], ["a", "b"]))
    assert sync_saw["is_sharded"] == on_both((False, False))


def test_reached_names_the_parameters_of_a_loss_or_says_that_it_cannot(kit):
    sync = backends.named(kit.name).sync
    used, detached = kit.parameter([1.0]), kit.parameter([1.0])
    reached = sync.reached((used * used + detached.detach()).sum())
    assert reached == ({id(used)} if kit.is_torch else None)


def shards():
    import os

    import torch
    from torch.distributed.fsdp import fully_shard

    from onward import backends, launcher

    backend, rank, saw = backends.named("torch"), int(os.environ["RANK"]), {}
    tensors, sync = backend.tensors, backend.sync
    backend.group.join(rank, 2, rank, launcher.store_file())

    def cases():
        model = torch.nn.Linear(1, 3)
        model.weight.data = torch.tensor([[1.0], [2.0], [3.0]])
        fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
        piece, region, _ = tensors.shard(model.weight)
        saw["shard"] = piece.tolist(), region
        saw["sharded_like"] = tensors.sharded_like(-piece, model.weight).full_tensor().tolist()
        saw["scalar"] = tensors.scalar(model.weight.detach().sum())
        # On the CPU, FSDP is refused before torch 2.13.
        saw["is_sharded"] = torch.__version__ < "2.13" or sync.is_sharded(model)

    cases()
    backend.group.leave()
    return saw


def test_a_sharded_torch_tensor_is_taken_apart_and_put_together():
    saw = seen(shards, "torch")
    assert saw["is_sharded"] == on_both(True)
    assert saw["shard"] == (([[1], [2]], (((0, 2),), ((0, 1),))), ([[3]], (((2, 1),), ((0, 1),))))
    assert saw["sharded_like"] == on_both([[-1], [-2], [-3]])
    assert saw["scalar"] == on_both(6)


def own_set_up(kit):
    from onward import backends, dist

    dist.barrier()
    backend, saw = backends.named(kit.name), {}
    group, parts = (
        backend.group,
        [kit.tensor([dist.rank() + 1.0], x) for x in ("float32", "float16")],
    )
    saw["sums"] = [group.sum_tensor(x).item() for x in parts]
    wrap = kit.nn.parallel.DistributedDataParallel if kit.is_torch else kit.lib.DataParallel
    [wrapper] = backend.sync.wrappers(wrap(kit.nn.Linear(1, 1)))
    with wrapper.no_sync():
        inside = wrapper.is_exchanging()
    saw["exchanging"] = inside, wrapper.is_exchanging()
    with group.kept():
        if kit.is_torch:
            kit.lib.distributed.init_process_group("gloo")
            kit.lib.distributed.destroy_process_group()
        saw["kept"] = group.position() is not None
    saw["ended"] = group.position() is None
    return saw


def test_tensors_are_summed_a_wrapper_can_pause_and_a_kept_group_ends_late(framework):
    saw = {key: first for key, (first, _) in seen(own_set_up, framework).items()}
    ended = framework == "torch"
    assert saw == {"sums": [3, 3], "exchanging": (False, True), "kept": True, "ended": ended}
