"""`BackwardGuard`: noticing a loop whose gradients would not be those of the whole batch."""

from typing import Any

from onward import backends
from onward.checkpoints.kinds import weights_of
from onward.checkpoints.shards import local_shard
from onward.dist import world
from onward.errors import OnwardError
from onward.run.context import Context


class BackwardGuard:
    """It watches one loop until that has called `step.backward`."""

    def __init__(self, context: Context, is_divided: bool) -> None:
        self.has_seen_backward = False
        self._context = context
        # A resume, or an earlier loop, may have left gradients that are nobody's mistake.
        self._sizes_at_start = self._gradient_sizes() if is_divided else []

    def note_first_backward(self) -> None:
        context = self._context
        if not context.parallel_models and (world.is_distributed() or context.exact):
            raise OnwardError(
                "No model was given to `run.parallel`, so no gradient would be synced. "
                "Write `model = run.parallel(model)` before the loop."
            )
        self.has_seen_backward = True

    def check_no_plain_backward(self) -> None:
        """A micro-batch has ended, and `step.backward` has never been called."""
        sizes = zip(self._gradient_sizes(), self._sizes_at_start, strict=False)
        if any(now > 0 and now != before for now, before in sizes):
            raise OnwardError(
                "There are gradients, but `step.backward` was never called, so they are not those "
                "of the whole batch. Write `step.backward(loss)` in place of `loss.backward()`."
            )

    def _gradient_sizes(self) -> list[float]:
        if (backend := self._context.backend) is None:
            return []
        weights = (p for model in self._context.parallel_models for p in weights_of(model))
        return [_size(backend.training.gradient(p)) for p in weights]


def _size(gradient: Any) -> float:
    """The sum of magnitudes in this rank's shard. A sparse gradient counts as 1."""
    if (ops := backends.tensors_of(gradient)) is None or not ops.is_dense(gradient):
        return float(gradient is not None)
    return float(ops.cast(local_shard(gradient), "float32").abs().sum())
