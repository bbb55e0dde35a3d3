"""Logged values between the call that gives them and the flush that averages them."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from onward import backends
from onward.errors import OnwardError
from onward.metrics import values
from onward.metrics.rows import Row

# One call of `log`. It holds the step; the row within the step, which is 0 unless the values have a
# row of their own; the number of the micro-batch, which orders the sum; the weight; and the values.
Entry = tuple[int, int, int, float, dict[str, Any]]

SUM = -1  # In place of a weight: the values are added up, and not averaged.

_MOST_NAMES = 100_000
_LAST = 1 << 30  # As the number of a micro-batch, it puts a step's sums after its means.
_ROW = operator.itemgetter(0, 1)
_ORDER = operator.itemgetter(0, 1, 2)
_WEIGHT, _VALUES = operator.itemgetter(3), operator.itemgetter(4)


class EntryBuffer:
    """Takes logged values without waiting for the device, and gives them as numbers later."""

    def __init__(
        self,
        current_step: Callable[[], int],
        scrub: Callable[[str], str] = str,
        score: tuple[str, Callable[[], None]] | None = None,
    ) -> None:
        """Values count for `current_step()`. Text passes through `scrub`, which hides secrets.

        `score` has a name, and a function to call when that is logged outside a micro-batch.
        """
        self._score, self._is_in_micro_batch = score, False
        self.current_step, self._scrub = current_step, scrub
        self._micro_batch, self._weight, self._muted = 0, 1, False
        self._entries: list[Entry] = []
        self._names: set[str] = set()  # Keys of mappings that are known to be text.
        # How to hold a value, by its type. Finding that out would be most of the cost of a call.
        self._holders: dict[type, Callable[[Any], Any]] = {kind: kind for kind in values.PLAIN}
        self._holders[str] = scrub

    def enter_micro_batch(self, number: int, samples: int) -> None:
        """Weight values by `samples` from now on. With 0 samples, they are dropped."""
        self._micro_batch, self._weight, self._muted = number, samples, not samples
        self._is_in_micro_batch = True

    def leave_micro_batch(self) -> None:
        self._is_in_micro_batch = False
        self._micro_batch, self._weight, self._muted = 0, 1, False

    def add(self, mapping: Mapping[str, Any] | None, weight: Any, named: dict[str, Any]) -> None:
        """Take the arguments of one call of `log`."""
        held = self._held(mapping, named)
        if weight is None:
            weight = self._weight
        elif type(weight := self._hold(weight, "weight")) in values.PLAIN and (
            type(weight) is str or not weight >= 0
        ):
            raise OnwardError(f"`weight` is {weight!r}. It must be a number, 0 or more.")
        self._append(weight, held)

    def add_sum(self, mapping: Mapping[str, Any] | None, named: dict[str, Any]) -> None:
        """Take the arguments of one call of `log.sum`."""
        held = self._held(mapping, named)
        if str in map(type, held.values()):
            name = next(name for name, value in held.items() if type(value) is str)
            raise OnwardError(f"`{name}` is text, and `log.sum` adds up numbers. Use `log`.")
        self._append(SUM, held)

    def _held(self, mapping: Mapping[str, Any] | None, named: dict[str, Any]) -> dict[str, Any]:
        if mapping is not None:
            plain = type(mapping) is dict and mapping.keys() <= self._names
            named = {**(mapping if plain else _flattened(mapping, "")), **named}
        held, holders = {}, self._holders
        try:
            for name, value in named.items():
                held[name] = holders[type(value)](value)
        except (KeyError, ValueError, RuntimeError):
            held = {name: self._hold(value, name) for name, value in _flattened(named, "").items()}
        if mapping is not None and not plain:
            self._names = set(held) if len(self._names) > _MOST_NAMES else self._names.union(held)
        if "step" in held:
            raise OnwardError(
                "`step` is the count that each value is stored under. Choose another name."
            )
        return held

    def _append(self, weight: Any, held: dict[str, Any]) -> None:
        if not self._muted:
            self._entries.append((self.current_step(), 0, self._micro_batch, weight, held))
        if self._score and not self._is_in_micro_batch and self._score[0] in held:
            self._score[1]()

    def _hold(self, value: Any, name: str) -> Any:
        held = values.hold(value, name)
        if (ops := backends.tensors_of(value)) and ops is not backends.arrays:
            self._holders[type(value)] = ops.scalar
        return self._scrub(held) if type(held) is str else held

    def add_row(self, row: dict[str, Any]) -> None:
        """Take values that are already means over the ranks. They get a row of their own."""
        self._entries.append((self.current_step(), len(self._entries) + 1, 0, 1, row))

    def __len__(self) -> int:
        return len(self._entries)

    def drop(self, first: int, end: int) -> None:
        """Forget the entries that were added while `len` rose from `first` to `end`."""
        del self._entries[first:end]

    def has_any(self) -> bool:
        """Whether anything was logged in the current step."""
        return bool(self._entries) and self._entries[-1][0] == self.current_step()

    def has(self, name: str) -> bool:
        """Whether `name` was logged in the current step."""
        current = itertools.takewhile(
            lambda e: e[0] == self.current_step(), reversed(self._entries)
        )
        return any(name in entry[4] for entry in current)

    def peek(self) -> list[Entry]:
        """The entries of the current step, which also stay in the buffer."""
        self._entries = self.drain()
        return [entry for entry in self._entries if entry[0] == self.current_step()]

    def drain(self) -> list[Entry]:
        """Take all entries out, with their values as numbers. This waits for the device."""
        entries, self._entries = self._entries, []
        every = itertools.chain.from_iterable(map(dict.values, map(_VALUES, entries)))
        if values.PLAIN.issuperset(map(type, itertools.chain(every, map(_WEIGHT, entries)))):
            return entries
        weights: dict[Any, Any] = {number: entry[3] for number, entry in enumerate(entries)}
        waiting: list[tuple[dict[Any, Any], Any]] = [
            (holder, key)
            for holder in (weights, *(entry[4] for entry in entries))
            for key, value in holder.items()
            if type(value) not in values.PLAIN
        ]
        numbers = values.read([holder[key] for holder, key in waiting])
        for (holder, key), number in zip(waiting, numbers, strict=True):
            holder[key] = number
        return [(*entry[:3], weights[number], entry[4]) for number, entry in enumerate(entries)]


def _flattened(mapping: Any, prefix: str) -> dict[str, Any]:
    if not isinstance(mapping, Mapping):
        raise OnwardError(f"Values need names: write `log(name=value)`, not `log({mapping!r})`.")
    flat = {}
    for name, value in mapping.items():
        if type(value) is not float and isinstance(value, Mapping):
            flat.update(_flattened(value, f"{prefix}{name}/"))
        elif value is not None:
            flat[f"{prefix}{name}"] = value
    return flat


def means(entries: list[Entry]) -> dict[str, Any]:
    """Each name's weighted mean. A name with no weight at all is left out."""
    if len(entries) == 1:
        return entries[0][4] if entries[0][3] else {}
    columns: dict[str, list[tuple[float, Any]]] = {}
    for _, _, _, weight, named in entries:
        for name, value in named.items():
            columns.setdefault(name, []).append((weight, value))
    averaged = {name: values.mean(pairs) for name, pairs in columns.items()}
    return {name: value for name, value in averaged.items() if value is not None}


def in_order(by_rank: Iterable[list[Entry]], data_ranks: Sequence[int] = ()) -> list[Entry]:
    """All ranks' entries in an order that does not depend on the number of ranks.

    The sums of each step become one entry. Of ranks with equal `data_ranks`, which have the same
    samples, only the first that has logged a name adds to its sum.
    """
    by_rank = list(by_rank)
    entries = sorted(itertools.chain.from_iterable(by_rank), key=_ORDER)
    if SUM not in map(_WEIGHT, entries):
        return entries
    counting: dict[tuple[int, int, str], int] = {}
    terms: list[tuple[int, int, str, Any]] = []
    for rank, of_rank in enumerate(by_rank):
        data_rank = data_ranks[rank] if data_ranks else rank
        for step, _, micro_batch, weight, named in of_rank:
            for name, value in named.items() if weight == SUM else ():
                if counting.setdefault((data_rank, step, name), rank) == rank:
                    terms.append((step, micro_batch, name, value))
    totals: dict[int, dict[str, Any]] = {}
    for step, _, name, value in sorted(terms, key=_ROW):
        of_step = totals.setdefault(step, {})
        of_step[name] = of_step.get(name, 0) + value
    others = [entry for entry in entries if entry[3] != SUM]
    summed = {name for of_step in totals.values() for name in of_step}
    if both := summed.intersection(itertools.chain.from_iterable(map(_VALUES, others))):
        raise OnwardError(f"`{min(both)}` was given to both `log` and `log.sum`. Use two names.")
    return sorted(
        [*others, *((step, 0, _LAST, SUM, named) for step, named in totals.items())], key=_ORDER
    )


def sums_in(entries: list[Entry]) -> dict[str, float]:
    """Of entries that are in order: the total of each name that was given to `log.sum`."""
    totals: dict[str, float] = {}
    for *_, weight, named in entries if SUM in map(_WEIGHT, entries) else ():
        for name, value in named.items() if weight == SUM else ():
            totals[name] = totals.get(name, 0) + value
    return totals


def window_means(entries: list[Entry]) -> dict[str, Any]:
    """Each name's mean over many steps, for the screen. Text gives its latest value."""
    by_names: dict[tuple[str, ...], list[Entry]] = {}
    for entry in entries:
        if entry[3] and not entry[1]:
            by_names.setdefault(tuple(entry[4]), []).append(entry)
    parts: dict[str, list[tuple[float, Any]]] = {}
    for names, alike in by_names.items():  # Each step makes the same calls, so group them.
        weights = list(map(_WEIGHT, alike))
        total, equal = sum(weights), weights.count(weights[0]) == len(weights)
        columns = zip(*map(dict.values, map(_VALUES, alike)), strict=True)
        for name, column in zip(names, columns, strict=True):
            mean = column[-1]
            if column[0] != mean or column.count(mean) < len(column):
                with contextlib.suppress(TypeError):  # Text.
                    mean = (
                        sum(column) / len(column)
                        if equal
                        else sum(map(operator.mul, weights, column)) / total
                    )
            parts.setdefault(name, []).append((total, mean))
    return {
        name: pairs[0][1] if len(pairs) == 1 else values.mean(pairs)
        for name, pairs in parts.items()
    }


def rows_of(entries: list[Entry]) -> list[Row]:
    """The file's rows for entries that are in order."""
    if len(set(map(_ROW, entries))) == len(entries):  # Nothing to average.
        return [
            {"step": step, **named} for step, _, _, weight, named in entries if weight and named
        ]
    grouped = ((step, means(list(group))) for (step, _), group in itertools.groupby(entries, _ROW))
    return [{"step": step, **row} for step, row in grouped if row]
