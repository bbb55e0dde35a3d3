"""The same bits on any number of ranks.

Floating-point sums depend on their order, so this fixes the order. The micro-batches' gradients are
the leaves of one binary tree: four are always added as (g0 + g1) + (g2 + g3). Each rank first adds
up the complete subtrees that it holds. Then each rank finishes the tree for one slice of the
gradient, and the slices are gathered.

Every micro-batch starts from the same buffers, such as batch norm's statistics, and the pass keeps
the buffers that micro-batch 0 left.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onward.backends.protocol import Backend
from onward.dist import mesh, world
from onward.dist.replicas import Replicas, distinct_parameters
from onward.errors import OnwardError

Span = tuple[int, int]  # A subtree's first leaf and its width, which is a power of two.


class Subtrees:
    """Takes subtrees from left to right, and adds each to its sibling once both are there."""

    def __init__(self, leaves: int, add: Callable[[Any, Any], Any]) -> None:
        self._leaves, self._add = leaves, add
        self.held: list[tuple[Span, Any]] = []  # The subtrees that still lack their sibling.

    def push(self, span: Span, value: Any) -> None:
        first, width = span
        while width < self._leaves:
            if first % (2 * width) == 0 and first + width >= self._leaves:
                pass  # Its sibling would lie past the last leaf, so it becomes its parent.
            elif first % (2 * width) and self.held and self.held[-1][0] == (first - width, width):
                first, value = first - width, self._add(self.held.pop()[1], value)
            else:
                break
            width *= 2
        self.held.append(((first, width), value))


def spans_of(local: range, leaves: int) -> list[Span]:
    """The subtrees that a rank holds once it has added up its `local` leaves."""
    subtrees = Subtrees(leaves, lambda *_: None)
    for leaf in local:
        subtrees.push((leaf, 1), None)
    return [span for span, _ in subtrees.held]


class _Flat:
    """The layout of the gradients of all parameters of one type, end to end in a single tensor.

    That tensor has one row for each rank, which is the slice that the rank finishes.
    """

    def __init__(self, backend: Backend, parameters: list[Any], ranks: int) -> None:
        self._ops, self._training = backend.tensors, backend.training
        self.parameters, self._ranks = parameters, ranks
        self._edges = list(
            itertools.accumulate((math.prod(p.shape) for p in parameters), initial=0)
        )
        self._row = -(-self._edges[-1] // ranks)
        self._spare: list[Any] = []
        # The gradients are taken to have their parameters' type until one has been seen.
        self._gradient_dtype = dtype = self._ops.dtype(parameters[0])
        wide = "float32" if dtype.endswith("float16") else dtype  # The type that sums are taken in.
        self._like = self._ops.cast(self._ops.full([1], 0, parameters[0]), wide)

    def new(self) -> Any:
        """A tensor of rows, with any values. They are reused: allocating costs more than adding."""
        shape = [self._ranks, self._row]
        return self._spare.pop() if self._spare else self._ops.full(shape, 0, self._like)

    def give_back(self, rows: Any) -> None:
        self._spare.append(rows)

    def views(self, rows: Any) -> list[Any]:
        """For each parameter, its part of `rows` in its shape."""
        flat, bounds = rows.reshape([-1]), itertools.pairwise(self._edges)
        return [
            flat[a:b].reshape(p.shape) for (a, b), p in zip(bounds, self.parameters, strict=True)
        ]

    def take_gradients(self) -> tuple[Any, list[int]]:
        """Move the gradients into a tensor of rows. Also gives the `id` of each one's parameter."""
        ops, rows, used = self._ops, self.new(), []
        for view, parameter in zip(self.views(rows), self.parameters, strict=True):
            if (gradient := self._training.gradient(parameter)) is None:
                view.zero_()
                continue
            if not ops.is_dense(gradient):
                raise OnwardError(
                    f"A parameter of shape {tuple(parameter.shape)} has a sparse gradient, and "
                    "`exact` adds only dense ones. Make its embedding with `sparse=False`."
                )
            ops.assign([view], [gradient])
            self._gradient_dtype = ops.dtype(gradient)
            used.append(id(parameter))
            self._training.set_gradient(parameter, None)
        return rows, used

    def as_gradient(self, view: Any) -> Any:
        """A copy of one parameter's sum, in the type that the gradients had."""
        return self._ops.cast(view, self._gradient_dtype)

    def add(self, left: Any, right: Any) -> Any:
        left.add_(right)
        self.give_back(right)
        return left


class ExactReplicas(Replicas):
    """Replicas whose gradients are added along the fixed tree, and exchanged in `end_pass`."""

    def __init__(self, backend: Backend, shard_range: Callable[[int, int], range]) -> None:
        """`shard_range(micro_batches, rank)` gives the numbers of a rank's micro-batches."""
        super().__init__(backend)
        self.scale = 1
        self._shard_range = shard_range
        self._flats: dict[tuple[int, ...], _Flat] = {}  # By the ids of their parameters.
        self._leaves = 0
        self._sums: list[tuple[_Flat, Subtrees]] = []
        self._earlier: dict[int, Any] = {}  # Gradients from before this pass.
        self._used: set[int] = set()  # The ids of the parameters that got a gradient in this pass.
        self._buffers_before: list[Any] = []
        self._buffers_after: list[Any] = []

    def follow_mesh(self) -> None:
        if mesh.current().has_peers:
            raise OnwardError(
                "`exact` needs every rank to hold the whole model, so all axes of the mesh must be "
                "among `data`. Turn `exact` off, or leave out the other axes."
            )

    def add(self, model: Any, *, sync: bool = True) -> None:
        if not sync:
            raise OnwardError(
                "`exact` fixes the order in which the run adds gradients, so it cannot go with "
                "`sync=False`. Leave out one of the two."
            )
        if any(map(self._backend.tensors.shard, distinct_parameters(model, self._backend))):
            raise OnwardError(
                "This model is sharded by FSDP or another plan, and `exact` cannot fix the order "
                "in which that adds. Turn `exact` off, or do not shard the model."
            )
        super().add(model)

    def notice_wrappers(self, model: Any) -> None:
        """DDP would add in its own order, so it is switched off at once."""
        super().notice_wrappers(model)
        self._take_over(has_backward=True)

    def _trained(self) -> list[Any]:
        every = {
            id(p): p for model in self.models for p in distinct_parameters(model, self._backend)
        }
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
            if key not in self._flats:
                self._flats[key] = _Flat(self._backend, parameters, self._ranks)
            flat = self._flats[key]
            self._sums.append((flat, Subtrees(micro_batches, flat.add)))
        self._buffers_before, self._buffers_after = self._copies(self._buffers()), []

    def _copies(self, tensors: list[Any]) -> list[Any]:
        ops = self._backend.tensors
        return [ops.cast(x, ops.dtype(x)) for x in tensors]

    def backward(self, loss: Any, last: bool) -> None:
        if self._training.is_trainable(loss):
            loss.backward()

    def end_micro_batch(self, number: int) -> None:
        for flat, subtrees in self._sums:
            rows, used = flat.take_gradients()
            self._used.update(used)
            subtrees.push((number, 1), rows)
        if [x.shape for x in self._buffers()] != [x.shape for x in self._buffers_before]:
            raise OnwardError(
                "A model's buffer changed its shape in a micro-batch, which `exact` does not "
                "allow. Run one batch through the model before `track`, to settle the shapes."
            )
        if number == 0:
            self._buffers_after = self._copies(self._buffers())
        self._backend.tensors.assign(self._buffers(), self._buffers_before)

    def end_pass(self) -> None:
        parameters = [p for flat, _ in self._sums for p in flat.parameters]
        if not set(map(id, self._trained())).issubset(map(id, parameters)):
            raise OnwardError(
                "A parameter was unfrozen inside the micro-batch loop, which `exact` does not "
                "allow. Unfreeze it before that loop."
            )
        # A parameter that no rank has used keeps the gradient that it had, which may be None.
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
                    summed = flat.as_gradient(view)
                    gradient = summed if gradient is None else gradient + summed
                self._training.set_gradient(parameter, gradient)
            flat.give_back(total)
        if self._buffers_after:
            self._backend.tensors.assign(self._buffers(), self._buffers_after)
        self._from_main(self._buffers())

    def _finish(self, flat: _Flat, subtrees: Subtrees) -> Any:
        """Add all ranks' subtrees, and give every rank the total. All ranks must call."""
        local = [rows for _, rows in subtrees.held]
        if self._ranks == 1:
            return local[0]
        group = world.group()
        spans = [
            spans_of(self._shard_range(self._leaves, rank), self._leaves)
            for rank in range(self._ranks)
        ]
        # In each turn, every rank that has a subtree left sends row N of it to rank N.
        slices, borrowed = {}, []
        for turn in range(max(map(len, spans))):
            senders = [rank for rank, held in enumerate(spans) if turn < len(held)]
            borrowed.append(received := flat.new())
            group.trade_rows(
                local[turn] if turn < len(local) else None, received[: len(senders)], senders
            )
            slices.update({spans[rank][turn]: received[row] for row, rank in enumerate(senders)})
        rest = Subtrees(self._leaves, lambda left, right: left.add_(right))
        for span in sorted(slices):
            rest.push(span, slices[span])
        group.gather_rows(local[0], rest.held[0][1])
        for rows in (*local[1:], *borrowed):
            flat.give_back(rows)
        return local[0]
