"""`Layouts`: how each step of a loop is cut into micro-batches, and which are this rank's."""

from typing import NamedTuple

from onward.checkpoints.manifest import LoopPlan
from onward.data import split
from onward.data.loader import Loader, reader_of
from onward.dist import mesh
from onward.errors import OnwardError
from onward.run import data_plan
from onward.run.context import Context

_SAMPLED_STEPS = 64
_MOST_KEPT = 1024


class Layout(NamedTuple):
    sizes: list[int]  # Of the micro-batches of all ranks.
    batch_size: int
    local: range  # The numbers of this rank's micro-batches.
    cuts: list[tuple[int, slice]]  # Those numbers, each with its part of the batch.
    rounds: int  # How often this rank runs the model.
    is_divided: bool  # If not, the gradient is the step's however the script computes it.


class Layouts:
    """One for each loop or pass.

    Attributes:
        planned: The layout of the plan's own micro-batches.
        foreseen: That, and those of some later steps, so that a mistake in them shows at once.
    """

    def __init__(self, context: Context, loader: Loader | None, plan: LoopPlan, first: int) -> None:
        self._context, self._loader = context, loader
        self._has_own_order = loader is not None and reader_of(loader).has_own_order
        self._rank, self._ranks = mesh.data_rank(), mesh.data_size()
        self.planned = self._made(plan.micro_batches)
        self._known = {self.planned.batch_size: self.planned}
        self.foreseen = [self.planned]
        if loader is not None and callable(loader.batch_size) and plan.end is None:
            steps = range(first, plan.total)
            sampled = [*steps[:: len(steps) // _SAMPLED_STEPS + 1], *steps[-1:]]
            for size in sorted(set(map(reader_of(loader).rules.size, sampled))):
                data_plan.check_fills_batch(loader, size)
                self.foreseen.append(self.of_size(size))

    def of_size(self, size: int) -> Layout:
        if size < self._ranks and self._has_own_order:
            return self._with_idle_ranks(size)
        if (layout := self._known.get(size)) is None:
            before, exact = self.planned.sizes, self._context.exact
            sizes = data_plan.micro_batch_sizes(self._loader, size, before, exact)
            is_one_by_one = len(before) == self.planned.batch_size > self._ranks
            layout = self._made([1] * size if is_one_by_one else sizes)
            if len(self._known) < _MOST_KEPT:
                self._known[size] = layout
        return layout

    def _with_idle_ranks(self, size: int) -> Layout:
        """A rank that has no sample repeats the first, with no weight, to keep in step."""
        if self._context.exact:
            raise OnwardError(
                f"`order` gave a step only {size} indices, and `exact` needs a micro-batch for "
                f"each of the {self._ranks} ranks. Give more indices, or use fewer ranks."
            )
        layout = self._made([1] * size + [0] * (self._ranks - size))
        return layout if self._rank < size else layout._replace(cuts=[(self._rank, slice(1))])

    def _made(self, sizes: list[int]) -> Layout:
        context, local = self._context, split.shard_range(len(sizes), self._rank, self._ranks)
        cuts = list(enumerate(split.slices(sizes)))[local.start : local.stop]
        # A sharded model needs every rank in every forward pass, so each has as many as rank 0.
        rounds = -(-len(sizes) // self._ranks) if context.in_lockstep else len(local)
        return Layout(sizes, sum(sizes), local, cuts, rounds, len(sizes) > 1 or context.exact)
