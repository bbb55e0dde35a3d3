"""`StepWatch`: what can be seen only inside a step, and costs too much to see in every step."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from onward.checkpoints.kinds import weights_of
from onward.checkpoints.shards import is_sharded
from onward.dist import collectives, mesh, world
from onward.run.checks import sampling
from onward.run.context import Context

_WATCHED_GRADIENTS = 16  # Of each model.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")  # Of the user's own norms.


class Observed(NamedTuple):
    """What all ranks together have seen in one step."""

    same_gradients: bool  # Whether each rank computed the same gradient of its own.
    gathers: bool  # Whether the script used a collective between a batch and `step.backward`.
    peers_differ: bool  # Whether ranks that need the same batch have had different ones.
    uneven_buffers: list[str]  # With `exact`, those that differ from micro-batch to micro-batch.


class StepWatch:
    """Watches one of a loop's first steps, on this rank."""

    def __init__(self, context: Context, *, has_data: bool, is_first: bool) -> None:
        self._context, self._stack = context, contextlib.ExitStack()
        self._gradient_sizes: list[Any] = []
        self._buffers: list[dict[str, int]] = []  # Their digests after each micro-batch.
        self._count: Callable[[], int] = lambda: 0
        self._counted, self._gathers = 0, False
        if context.replicas is None or not world.is_distributed():
            return
        if mesh.data_size() == 1:
            return
        if is_first and not context.in_lockstep:  # FSDP has collectives in its forward pass.
            self._count = self._stack.enter_context(world.group().counting())
        for model in () if has_data else context.replicas.synced_models:
            self._watch_gradients(model)

    def _watch_gradients(self, model: Any) -> None:
        assert self._context.backend is not None
        training, ops = self._context.backend.training, self._context.backend.tensors

        def note(gradient: Any) -> None:
            if gradient is not None and ops.is_dense(gradient):
                self._gradient_sizes.append(ops.cast(gradient.abs(), "float32").sum())

        trained = [p for p in weights_of(model) if training.is_trainable(p) and not is_sharded(p)]
        for parameter in sampling.spread(trained, _WATCHED_GRADIENTS):
            self._stack.callback(parameter.register_hook(note).remove)

    def script_continues(self) -> None:
        """The script gets a micro-batch, or goes on after one of the run's own collectives."""
        self._counted = self._count()

    def script_calls_run(self) -> None:
        self._gathers |= self._count() > self._counted

    def end_micro_batch(self) -> None:
        context = self._context
        if not context.exact or context.backend is None:
            return
        training, ops, digests = context.backend.training, context.backend.tensors, {}
        for model in context.parallel_models:
            ids = set(map(ops.identity, training.buffers(model)))
            ids -= set(map(ops.identity, training.statistics(model)))
            for key, x in training.state(model).items():
                if ops.is_tensor(x) and ops.identity(x) in ids and not key.endswith(_STATISTICS):
                    digests[key] = sampling.whole_digest(x)
        self._buffers.append(digests)

    def end(self) -> Observed:
        """The step is over. All ranks must call."""
        self.close()
        sizes = [float(size) for size in self._gradient_sizes]
        batch = self._context.recorder.last_batch
        by_rank = collectives.gather((sizes, self._gathers, batch, self._buffers))
        firsts = mesh.first_peers(by_rank)
        # A rank's micro-batches are compared in the first pass, where all start from equal buffers.
        after = [digests for *_, buffers in by_rank for digests in buffers]
        return Observed(
            same_gradients=any(firsts[0][0]) and all(each[0] == firsts[0][0] for each in firsts),
            gathers=any(each[1] for each in by_rank),
            peers_differ=mesh.rank_unlike_its_peers([each[2] for each in by_rank]) is not None,
            uneven_buffers=[
                key for key in (after[0] if after else ()) if len({x.get(key) for x in after}) > 1
            ],
        )

    def close(self) -> None:
        self._stack.close()
        self._count = lambda: 0
