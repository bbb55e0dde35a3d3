"""The digests of each step, and their files: `digests/attempt-N.bin`.

A file is a sequence of rows of six little-endian 32-bit numbers, in the order of the steps. It is
only ever appended to. A digest of 0 means "not known".
"""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from onward import backends
from onward.backends.protocol import Array
from onward.errors import OnwardError
from onward.metrics import values
from onward.run.checks import sampling

# The columns. A step is counted from 1. CONDITIONS is a digest of all that its bits depend on.
STEP, CONDITIONS, SAMPLES, BATCH, LOSS, WEIGHTS = range(6)

_TYPE, _COLUMNS = np.dtype("<u4"), 6
_NO_BATCH = xxhash.xxh3_64().intdigest()
_MOST_ROWS = 100_000  # That a resume compares.

NO_ROWS: Array = np.zeros((0, _COLUMNS), _TYPE)


def short(digest: int) -> int:
    """A digest in 32 bits, which is never 0."""
    return digest & 0xFFFFFFFF | 1


class Recorder:
    """Takes the digests of this rank's steps. It waits for the device only in `drain`.

    It runs in every step, so it keeps flat lists and leaves the arithmetic to `drain`.
    """

    def __init__(self) -> None:
        self._batch: xxhash.xxh3_64 | None = None
        self._losses: list[Any] = []
        # Four numbers for each step: the step, its samples, its batch, and the losses up to it.
        self._steps = [0, 0, 0, 0]
        self._weights: dict[int, int] = {}  # By step.
        self._hold_loss: Callable[[Any], Any] | None = None

    def note_batch(self, batch: Any) -> None:
        self._batch = self._batch or xxhash.xxh3_64()
        sampling.add_batch(self._batch, batch)

    def note_loss(self, loss: Any) -> None:
        if self._hold_loss is None:
            ops: Any = backends.tensors_of(loss)
            self._hold_loss = ops.scalar
        try:  # noqa: SIM105  `suppress` would take longer than the rest.
            self._losses.append(self._hold_loss(loss))
        except (ValueError, RuntimeError):  # Paddle takes a loss of several values.
            pass

    @property
    def has_losses(self) -> bool:
        """Whether a step since the last `drain` has given its loss to `step.backward`."""
        return bool(self._losses)

    @property
    def last_batch(self) -> int:
        """The digest of the batch of the last step that was finished."""
        return self._steps[-2]

    def note_weights(self, step: int, digest: int) -> None:
        self._weights[step] = short(digest)

    def end_step(self, step: int, samples: int) -> None:
        batch, self._batch = self._batch.intdigest() if self._batch else _NO_BATCH, None
        self._steps += step, samples, batch, len(self._losses)

    def forget_losses(self) -> None:
        """Those of the step in progress."""
        del self._losses[self._steps[-1] :]

    def forget_step(self) -> None:
        self._batch = None
        self.forget_losses()

    def drain(self, conditions: int) -> Array:
        """This rank's rows since the last call."""
        steps, samples, batches, ends = np.array(self._steps, np.uint64).reshape(-1, 4).T
        losses, weights = self._losses, self._weights
        self._steps, self._losses, self._weights = [0, 0, 0, 0], [], {}
        if waiting := [x for x in losses if type(x) is not float]:
            read = iter(values.read(waiting))
            losses = [x if type(x) is float else next(read) for x in losses]
        rows = np.zeros((len(steps) - 1, _COLUMNS), _TYPE)
        rows[:, STEP], rows[:, CONDITIONS], rows[:, SAMPLES] = steps[1:], conditions, samples[1:]
        rows[:, BATCH], rows[:, LOSS] = batches[1:] | 1, _digests_between(losses, ends) | 1
        for step, digest in weights.items():
            rows[rows[:, STEP] == step, WEIGHTS] = digest
        return rows


def _digests_between(numbers: list[float], ends: Array) -> Array:
    """A digest of the numbers from each end to the next, in which each of their bits counts."""
    bits = np.array([0.0, *numbers]).view(np.uint64)
    mixed = (bits ^ bits >> np.uint64(29)) * np.uint64(0x9E3779B97F4A7C15)
    digests: Array = np.diff(mixed.cumsum()[ends]) >> np.uint64(32)
    return digests


def batch_digest(micro_batches: list[Any]) -> int:
    """What a `Recorder` makes of this rank's micro-batches of one step."""
    digest = xxhash.xxh3_64()
    for batch in micro_batches:
        sampling.add_batch(digest, batch)
    return short(digest.intdigest())


def combined(by_rank: list[Any]) -> Any:
    """One digest for all ranks, from a number or an array of them for each."""
    factor, modulus, one = np.array([0x9E3779B1, 0xFFFFFFFB, 1], np.uint64)
    total: Any = np.asarray(by_rank[0], np.uint64)
    for digests in by_rank[1:]:
        total = (total * factor + np.asarray(digests, np.uint64)) % modulus | one
    return total


def rows_of_run(by_rank: list[Array]) -> Array:
    """The rows of all ranks as one. The samples are equal on all, and rank 0 has the weights."""
    rows = by_rank[0].copy()
    rows[:, BATCH : LOSS + 1] = combined([each[:, BATCH : LOSS + 1] for each in by_rank])
    return rows


def name_of(attempt: int) -> str:
    return f"digests/attempt-{attempt}.bin"


def _path(folder: Path, attempt: int) -> Path:
    return folder / name_of(attempt)


def rows_in(content: bytes) -> Array:
    """The whole rows in a file's content."""
    count = len(content) // (_TYPE.itemsize * _COLUMNS)
    return np.frombuffer(content, _TYPE, count * _COLUMNS).reshape(count, _COLUMNS)


def append(folder: Path, attempt: int, rows: Array) -> None:
    path = _path(folder, attempt)
    try:
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.write(rows.tobytes())
    except OSError as error:
        raise OnwardError(f"Cannot write {path}: {error.strerror}.") from error


def read_after(folder: Path, attempts: list[int], step: int) -> Array:
    """The rows that follow `step`. Where several of the attempts have a step, the last one's."""
    found = NO_ROWS
    for attempt in attempts:
        with contextlib.suppress(OSError, ValueError):  # The file is missing, or empty.
            count = _path(folder, attempt).stat().st_size // (_TYPE.itemsize * _COLUMNS)
            rows = np.memmap(_path(folder, attempt), _TYPE, "r", shape=(count, _COLUMNS))
            later = np.array(rows[rows[:, STEP] > step][:_MOST_ROWS])
            if np.array_equal(later[:, STEP], np.arange(len(later)) + step + 1):
                found = np.concatenate([later, found[len(later) :]])
    return found
