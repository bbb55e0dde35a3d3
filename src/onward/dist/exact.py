"""The same bits on any number of ranks.

Micro-batch gradients are the leaves of one fixed binary tree, and are only ever added along it. A
rank adds up the whole subtrees that it holds. Then each rank finishes the tree for one slice of
the gradient, and the slices are gathered. Buffers are those that micro-batch 0 left.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onward.backends.protocol import Backend
from onward.errors import OnwardError
from onward.dist.replicas import Replicas
from onward.dist import world

Span = tuple[int, int]  # A subtree: its first leaf, and the power of two that it may hold.


class Subtrees:
    """Adds subtrees, given from left to right, as soon as they have a sibling."""

    def __init__(self, leaves: int, add: Callable[[Any, Any], Any]) -> None:
        self._leaves, self._add = leaves, add
        self.held: list[tuple[Span, Any]] = []

    def push(self, span: Span, value: Any) -> None:
        first, width = span
        while width < self._leaves:
            if first % (2 * width) == 0 and first + width >= self._leaves:
                pass  # It has no sibling, so it stands for its parent.
            elif first % (2 * width) and self.held and self.held[-1][0] == (first - width, width):
                first, value = first - width, self._add(self.held.pop()[1], value)
            else:
                break
            width *= 2
        self.held.append(((first, width), value))


def spans_of(own: range, leaves: int) -> list[Span]:
    """The subtrees that a rank with these leaves is left holding."""
    subtrees = Subtrees(leaves, lambda *_: None)
    for leaf in own:
        subtrees.push((leaf, 1), None)
    return [span for span, _ in subtrees.held]


class _Flat:
    """The gradients of one type, laid end to end in rows of equal length, one row for each rank."""

    def __init__(self, backend: Backend, parameters: list[Any], ranks: int) -> None:
        self._ops, self.parameters, self._ranks = backend.tensors, parameters, ranks
        self._edges = list(
            itertools.accumulate((math.prod(p.shape) for p in parameters), initial=0)
        )
        self._row = -(-self._edges[-1] // ranks)
        self._spare: list[Any] = []
        self.dtype = self._ops.dtype(
            parameters[0]
        )  # Of the gradients. Halves are added as float32.
        wide = "float32" if self.dtype.endswith("float16") else self.dtype
        self._like = self._ops.cast(self._ops.full([1], 0, parameters[0]), wide)

    def new(self) -> Any:
        """Reused, because fresh memory costs more than the sum that goes into it."""
        shape = [self._ranks, self._row]
        return self._spare.pop() if self._spare else self._ops.full(shape, 0, self._like)

    def give_back(self, rows: Any) -> None:
        self._spare.append(rows)

    def views(self, rows: Any) -> list[Any]:
        flat, bounds = rows.reshape([-1]), itertools.pairwise(self._edges)
        return [
            flat[a:b].reshape(p.shape) for (a, b), p in zip(bounds, self.parameters, strict=True)
        ]

    def add(self, left: Any, right: Any) -> Any:
        left.add_(right)
        self.give_back(right)
        return left


class ExactReplicas(Replicas):
    def __init__(self, backend: Backend, shard_range: Callable[[int, int], range]) -> None:
        """`shard_range(micro_batches, rank)` gives a rank's leaves."""
        super().__init__(backend)
        self.scale = 1
        self._dealt = shard_range
        self._flats: dict[tuple[int, ...], _Flat] = {}
        self._leaves = 0
        self._sums: list[tuple[_Flat, Subtrees]] = []
        self._earlier: dict[int, Any] = {}  # Gradients from before this pass.
        self._used: set[int] = set()
        self._buffers_before: list[Any] = []
        self._buffers_after: list[Any] = []

    def add(self, model: Any) -> None:
        if self._sync.is_sharded(model):
            raise OnwardError(
                "`exact` cannot fix the order in which FSDP adds. Leave one of them out."
            )
        super().add(model)

    def _trained(self) -> list[Any]:
        every = {id(p): p for model in self.models for p in self._parameters(model)}
        return list(filter(self._training.is_trainable, every.values()))

    def begin_pass(self, micro_batches: int) -> None:
        ops, by_type = self._backend.tensors, dict[str, list[Any]]()
        self._leaves, self._used, self._earlier, self._sums = micro_batches, set(), {}, []
        for parameter in self._trained():
            by_type.setdefault(ops.dtype(parameter), []).append(parameter)
            if (gradient := self._training.gradient(parameter)) is not None:
                self._earlier[id(parameter)] = self._copies([gradient])[0]
                self._training.set_gradient(parameter, None)
        for parameters in by_type.values():
            key = tuple(map(id, parameters))
            flat = self._flats[key] = self._flats.get(key) or _Flat(
                self._backend, parameters, self._ranks
            )
            self._sums.append((flat, Subtrees(micro_batches, flat.add)))
        self._buffers_before, self._buffers_after = self._copies(self._buffers()), []

    def _copies(self, tensors: list[Any]) -> list[Any]:
        ops = self._backend.tensors
        return [ops.cast(x, ops.dtype(x)) for x in tensors]

    def backward(self, loss: Any, last: bool) -> None:
        if self._training.is_trainable(loss):
            loss.backward()

    def end_micro_batch(self, number: int) -> None:
        ops = self._backend.tensors
        for flat, subtrees in self._sums:
            rows = flat.new()
            for view, parameter in zip(flat.views(rows), flat.parameters, strict=True):
                if (gradient := self._training.gradient(parameter)) is None:
                    view.zero_()
                    continue
                if not ops.is_dense(gradient):
                    raise OnwardError(
                        "`exact` adds dense gradients. Make the embedding without `sparse`."
                    )
                ops.assign([view], [gradient])
                flat.dtype = ops.dtype(gradient)
                self._used.add(id(parameter))
                self._training.set_gradient(parameter, None)
            subtrees.push((number, 1), rows)
        if [x.shape for x in self._buffers()] != [x.shape for x in self._buffers_before]:
            raise OnwardError(
                "With `exact`, buffers must keep their shapes. Run one batch before `track`."
            )
        if number == 0:
            self._buffers_after = self._copies(self._buffers())
        ops.assign(self._buffers(), self._buffers_before)

    def end_pass(self) -> None:
        parameters = [p for flat, _ in self._sums for p in flat.parameters]
        if not set(map(id, self._trained())).issubset(map(id, parameters)):
            raise OnwardError(
                "With `exact`, unfreeze parameters before the micro-batch loop, not in it."
            )
        used = np.array([id(p) in self._used for p in parameters], np.int64)
        if self._ranks > 1 and parameters:
            world.group().all_reduce(used)
        self._used = {id(p) for p, flag in zip(parameters, used, strict=True) if flag}
        for flat, subtrees in self._sums:
            if not subtrees.held:
                continue
            wanted = self._used.intersection(map(id, flat.parameters))
            total = self._finish(flat, subtrees) if wanted else subtrees.held[0][1]
            for view, parameter in zip(flat.views(total), flat.parameters, strict=True):
                gradient = self._earlier.get(id(parameter))
                if id(parameter) in wanted:
                    own = self._backend.tensors.cast(view, flat.dtype)
                    gradient = own if gradient is None else gradient + own
                self._training.set_gradient(parameter, gradient)
            flat.give_back(total)
        if self._buffers_after:
            self._backend.tensors.assign(self._buffers(), self._buffers_after)
        self._from_main(self._buffers())

    def _finish(self, flat: _Flat, subtrees: Subtrees) -> Any:
        """The root of the tree, on every rank."""
        own = [rows for _, rows in subtrees.held]
        if self._ranks == 1:
            return own[0]
        group = world.group()
        spans = [
            spans_of(self._dealt(self._leaves, rank), self._leaves) for rank in range(self._ranks)
        ]
        slices, borrowed = {}, []
        for turn in range(max(map(len, spans))):
            senders = [rank for rank, theirs in enumerate(spans) if turn < len(theirs)]
            borrowed.append(received := flat.new())
            group.trade_rows(
                own[turn] if turn < len(own) else None, received[: len(senders)], senders
            )
            slices.update({spans[rank][turn]: received[row] for row, rank in enumerate(senders)})
        rest = Subtrees(self._leaves, lambda left, right: left.add_(right))
        for span in sorted(slices):
            rest.push(span, slices[span])
        group.gather_rows(own[0], rest.held[0][1])
        for rows in (*own[1:], *borrowed):
            flat.give_back(rows)
        return own[0]
