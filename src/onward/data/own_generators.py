"""The random generators that a dataset or its transforms own, as albumentations' do."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import xxhash

from onward import backends, object_graph
from onward.object_graph import is_a


def global_generators() -> list[Any]:
    """The generators that the run seeds anyway. A framework's state names its own."""
    states = object_graph.reachable(
        [each.tensors.random_state() for each in backends.imported()], 2
    )
    of_python = random.random.__self__, np.random.rand.__self__  # type: ignore[attr-defined]
    return [*of_python, *filter(_access, states)]


class _Access(NamedTuple):
    get: Callable[[], Any]
    put: Callable[[Any], Any]
    seed: Callable[[int], Any]


def _access(obj: Any) -> _Access | None:
    """How to read, write and seed a generator. None for any other object."""
    if is_a(obj, random.SystemRandom):
        return None
    if is_a(obj, random.Random):
        return _Access(obj.getstate, obj.setstate, obj.seed)
    if is_a(obj, np.random.RandomState):
        return _Access(obj.get_state, obj.set_state, lambda seed: obj.seed(seed >> 31))
    if is_a(obj, np.random.Generator):
        bits = obj.bit_generator

        def put(state: Any) -> None:
            bits.state = state

        return _Access(lambda: bits.state, put, lambda seed: put(type(bits)(seed).state))
    if hasattr(type(obj), "manual_seed") and backends.owner_of(obj):
        return _Access(obj.get_state, obj.set_state, obj.manual_seed)
    return None


def generators_in(roots: list[Any]) -> list[Any]:
    """The private generators that these objects hold, in an order that every process shares."""
    found = [obj for obj in object_graph.reachable(roots) if _access(obj)]
    shared = set(map(id, global_generators())) if found else set()
    return [each for each in found if id(each) not in shared]


@contextmanager
def seeded(generators: list[Any], seed: int, moment: str) -> Iterator[None]:
    """Seed each generator for a moment. Afterwards it is as it was, for the script's own draws."""
    accesses = [access for access in map(_access, generators) if access]
    states = [access.get() for access in accesses]
    for number, access in enumerate(accesses):
        access.seed(xxhash.xxh3_64_intdigest(f"{seed}/{moment}/{number}".encode()) >> 1)
    try:
        yield
    finally:
        for access, state in zip(accesses, states, strict=True):
            access.put(state)
