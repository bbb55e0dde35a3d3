"""Seeding the global generators from a name for the moment, so that history does not matter."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import xxhash

from onward import backends

# This runs three times in a step, so it goes straight to what `random.seed` would call.
_python: Any = random.random.__self__  # type: ignore[attr-defined]
_seed_python = super(random.Random, _python).seed
_seed_numpy, _hash = np.random.seed, xxhash.xxh3_128_intdigest


class Seeder:
    """Seeds Python, NumPy and the frameworks from the run's seed and a moment's name."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self._key = xxhash.xxh3_64_intdigest(str(seed).encode())
        self.find_frameworks()

    def find_frameworks(self) -> None:
        """From now on, seed every framework that the script has imported so far."""
        self._frameworks = [seed for each in backends.imported() for seed in each.tensors.seeders()]

    def __call__(self, moment: str) -> None:
        """Stored runs rely on names such as "step/12", and on how they become seeds."""
        bits = _hash(moment.encode(), self._key)
        # Equal seeds would give equal streams in NumPy and torch, so each takes other bits.
        _seed_python(bits)
        _python.gauss_next = None
        _seed_numpy(bits >> 96)
        for seed in self._frameworks:
            seed(bits & 0x7FFF_FFFF_FFFF_FFFF)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Seeder, (self.seed,)


@contextmanager
def generators_kept() -> Iterator[None]:
    """Put the global generators back afterwards."""
    everyone = [backends.arrays, *(backend.tensors for backend in backends.imported())]
    python, others = random.getstate(), [ops.random_state() for ops in everyone]
    try:
        yield
    finally:
        random.setstate(python)
        for ops, state in zip(everyone, others, strict=True):
            ops.set_random_state(state)


class ScriptsSeed:
    """The seed that the script last gave its framework, or else that which the process began with.

    If that is equal on all ranks, the script has seeded them alike, and may rely on equal draws.
    """

    def __init__(self) -> None:
        self._scripts = self._latest = backends.current_tensors().last_seed()

    def look(self) -> int:
        """Call it before the run seeds the generators outside a loop."""
        if (seed := backends.current_tensors().last_seed()) != self._latest:
            self._scripts = self._latest = seed
        return self._scripts

    def pass_over(self) -> None:
        """The run has just seeded the generators."""
        self._latest = backends.current_tensors().last_seed()
