"""The `Group` protocol for PyTorch."""

import datetime
import gc
import importlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed

from onward.backends import handshake, network
from onward.backends.protocol import Array, KeyValueStore

dist: Any = torch.distributed  # Its annotations leave out much of it.

# The `timeout` setting decides when a stalled job ends, so the collectives must not give up first.
PATIENCE = datetime.timedelta(days=7)
_BUCKET_BYTES = 250 * 2**20


def position() -> tuple[int, int] | None:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None


def join(rank: int, size: int, local_rank: int, store_file: str | None) -> None:
    # Making the first optimizer imports this module. If the group existed by then, the default
    # arguments of the module's functions would hold it, and it could never be freed.
    importlib.import_module("torch.distributed.nn.functional")
    gpus = torch.cuda.is_available() and dist.is_nccl_available()
    if size == 1:  # A mesh needs a group even then.
        store = dist.HashStore()
        network.keep_gloo_on_loopback()
    else:
        store = dist.FileStore(store_file, size) if store_file else _store_at_master(rank, size)
    # NCCL starts at the first collective on a GPU, and waits on this store for the other ranks.
    # torch gives the group's timeout only to a store that it has made itself.
    store.set_timeout(PATIENCE)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if gpus else "gloo",
        store=dist.PrefixStore("default", store),
        rank=rank,
        world_size=size,
        timeout=PATIENCE,
    )


def _store_at_master(rank: int, size: int) -> Any:
    """Connect to the store, and give gloo an interface that reaches the other ranks."""
    store = next(dist.rendezvous("env://", rank, size, timeout=PATIENCE))[0]
    seconds = PATIENCE.total_seconds()
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # It has the last attempt's keys.
        store = dist.PrefixStore(handshake.fresh_prefix(Store(store), rank, size, seconds), store)

    def gather(text: str) -> list[str]:
        return handshake.gather(Store(store), "addresses", rank, size, text, seconds)

    network.choose_gloo_interface(network.own_address(os.environ["MASTER_ADDR"], gather))
    return store


def leave() -> None:
    # Gloo's threads take the interpreter's lock to drop tensors, and abort the process if it is
    # shutting down by then. They are joined only when nothing refers to the group any more.
    gc.collect()
    if position():
        dist.destroy_process_group()
    time.sleep(0.1)  # If the script still refers to the group, this lets the threads finish.


@contextmanager
def kept() -> Iterator[None]:
    init, destroy = dist.init_process_group, dist.destroy_process_group
    put_off: list[None] = []

    def destroy_later(group: Any = None) -> None:
        put_off.append(None) if group in (None, dist.group.WORLD) else destroy(group)

    dist.init_process_group, dist.destroy_process_group = lambda *_, **__: None, destroy_later
    try:
        yield
    finally:
        dist.init_process_group, dist.destroy_process_group = init, destroy
        if put_off:
            leave()


class Store:
    """One of torch's stores, as a `KeyValueStore`."""

    def __init__(self, shared: Any) -> None:
        self._shared = shared

    def put(self, key: str, text: str) -> None:
        self._shared.set(key, text)

    def get(self, key: str) -> str | None:
        return self._shared.get(key).decode() if self._shared.check([key]) else None

    def count(self, key: str) -> int:
        return int(self._shared.add(key, 1))


def store() -> KeyValueStore:
    shared = base = dist.distributed_c10d._get_default_store()
    while isinstance(base, dist.PrefixStore):
        base = base.underlying_store
    # A connection serves one call at a time, and NCCL waits on the group's for as long as a rank is
    # late. With a connection of its own, the watchdog still hears of a failure meanwhile.
    return Store(shared.clone() if isinstance(base, dist.TCPStore) else shared)


def counting() -> AbstractContextManager[Callable[[], int]]:
    def count() -> int:
        group = dist.group.WORLD
        backends = (group._get_backend(device) for device in group._device_types)
        return sum(backend._get_sequence_number_for_group() for backend in backends)

    return nullcontext(count)


def on_arrays(call: Callable[..., Any], *arrays: Array) -> None:
    """Run a collective that writes its result into the first array.

    It works on the arrays' own memory, unless the script made a group that has only NCCL. The
    arrays then go through the GPU.
    """
    hosted = [torch.from_numpy(array) for array in arrays]
    if "cpu" in dist.get_backend_config():
        call(*hosted)
        return
    moved = [x.cuda() for x in hosted]
    call(*moved)
    hosted[0].copy_(moved[0])


def all_gather(rows: Array, local: Array) -> None:
    on_arrays(lambda whole, part: dist.all_gather(list(whole), part), rows, local)


def all_reduce(array: Array) -> None:
    on_arrays(dist.all_reduce, array)


def broadcast(array: Array, source: int) -> None:
    on_arrays(lambda x: dist.broadcast(x, source), array)


def broadcast_tensors(tensors: Sequence[torch.Tensor], /) -> None:
    broadcast_within(dist.group.WORLD, tensors)


def broadcast_within(group: Any, tensors: Sequence[torch.Tensor]) -> None:
    # As DDP does it: one collective for each type. `.data` keeps autograd's versions as they are.
    dist._broadcast_coalesced(group, [x.data for x in tensors], _BUCKET_BYTES, 0)


def sum_tensor(x: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(x)
    return x


def trade_rows(rows: torch.Tensor | None, received: torch.Tensor, senders: Sequence[int]) -> None:
    ranks = range(dist.get_world_size())
    dist.all_to_all_single(
        received,
        received[:0] if rows is None else rows,
        [int(rank in senders) for rank in ranks],
        [int(rows is not None) for _ in ranks],
    )


def gather_rows(rows: torch.Tensor, local: torch.Tensor) -> None:
    if not rows.is_cpu:
        dist.all_gather(list(rows), local)
        return
    # One broadcast for each row is three times as fast as gloo's gather, which uses fresh memory.
    rows[dist.get_rank()] = local
    for work in [dist.broadcast(row, rank, async_op=True) for rank, row in enumerate(rows)]:
        work.wait()
