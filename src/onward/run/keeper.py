"""The tracked objects: restoring them, and checking that they are what a resume needs."""

import contextlib
import logging
from typing import Any

from onward import backends
from onward.ground.errors import CheckpointError, OnwardError, listed, nearest
from onward.parts.checkpoints.finite import not_finite
from onward.parts.checkpoints.modes import Modes, modes_of, switch_to
from onward.parts.checkpoints.objects import Tracked, identity_of, members, weights_of
from onward.parts.checkpoints.record import Record
from onward.parts.checkpoints.store import Checkpoint
from onward.parts.checkpoints.weights import Weights
from onward.ranks import exchange, world
from onward.run.context import Context

logger = logging.getLogger("onward")


class Keeper:
    def __init__(
        self, context: Context, checkpoint: Checkpoint | None, weights: Weights | None
    ) -> None:
        self.objects: dict[str, Tracked] = {}
        # Until the script is back in the loop that this was saved in.
        self.checkpoint = checkpoint
        # The keys of the weights in each object's record, less those that began as not finite.
        self.watched: dict[str, list[str]] = checkpoint.manifest["watched"] if checkpoint else {}
        self._context, self._weights = context, weights
        self._declared: dict[int, Any] = {}
        self._first_modes: dict[str, Modes] = {}  # As each object's first loop found them.
        self._as_tracked: dict[str, str] | None = None if checkpoint else {}
        self._shared_disk = all(exchange.gather(checkpoint is None or checkpoint.is_here()))

    def track(self, objects: dict[str, Any], in_earlier_loop: bool) -> None:
        for name, thing in objects.items():
            alike = [
                other for other in self.objects if other != name and other.lower() == name.lower()
            ]
            if not name.isidentifier() or alike:
                raise OnwardError(
                    f"`{name}` names a file, so it must be an identifier, and differ from the "
                    "other tracked names by more than its case."
                )
            if name in self.objects and self.objects[name].thing is not thing:
                self._first_modes.pop(name, None)
            self.objects[name] = Tracked(name, thing, self._declared)
        for name in objects:
            if self.checkpoint is None:
                self._begin(self.objects[name])
            elif name not in self.checkpoint.kinds:
                raise CheckpointError(
                    f"`{name}` is tracked, but {self.checkpoint.path} has only "
                    f"{listed(self.checkpoint.kinds)}.{nearest(name, self.checkpoint.kinds)} "
                    "To start a new run from its weights, use --weights."
                )
            else:
                # Before an earlier loop it may not fit yet. `enter` then restores it.
                with contextlib.suppress(*[CheckpointError] * in_earlier_loop):
                    self._restore(self.objects[name], self.checkpoint)

    def _begin(self, tracked: Tracked) -> None:
        name, thing = tracked.name, tracked.thing
        self.watched.pop(name, None)
        if self._weights is not None and tracked.kind == "model":
            self._weights.give(name, thing, backends.owner_of_model(thing, "track"))
        if self._as_tracked is not None:
            self._as_tracked[name] = _weights_in(tracked).checksum

    def _restore(self, tracked: Tracked, checkpoint: Checkpoint) -> None:
        if checkpoint.kinds[tracked.name] != tracked.kind:
            raise CheckpointError(
                f"`{tracked.name}` is tracked as {tracked.kind}, and was saved as "
                f"{checkpoint.kinds[tracked.name]}. Track each object under the name that it had."
            )
        # Rank 0 verified the files a moment ago.
        if self._shared_disk:
            records = checkpoint.records(tracked.name, self._saved_rank(checkpoint), verify=False)
        else:
            names = {checkpoint.file_of(tracked.name, rank) for rank in range(world.world_size())}
            sent = exchange.decided_by_main(
                lambda: {f: checkpoint.read(f, verify=False) for f in names}
            )
            records = [sent[checkpoint.file_of(tracked.name, self._saved_rank(checkpoint))]]
            if records[0].is_sharded:
                raise CheckpointError("A sharded checkpoint needs a disk that all ranks share.")
        tracked.restore(records, self._context.accelerator, self._shared_by(tracked))

    def _shared_by(self, tracked: Tracked) -> set[Any]:
        """The tensors in a dict or a list that are also another object's, as in `state_dict()`."""
        own = (
            set(map(identity_of, tracked.flat()[1].values())) if tracked.kind == "values" else set()
        )
        others = (each for each in self.objects.values() if own and each is not tracked)
        return own.intersection(identity_of(x) for each in others for x in each.flat()[1].values())

    @staticmethod
    def _saved_rank(checkpoint: Checkpoint) -> int:
        return world.rank() if checkpoint.manifest["ranks"] == world.world_size() else 0

    def differing_from(self, checkpoint: Checkpoint) -> list[str]:
        """The objects that on some rank are not as in `checkpoint`. All ranks must call."""
        rank = self._saved_rank(checkpoint)
        own = [
            name
            for name, tracked in self.objects.items()
            if name not in checkpoint.kinds
            or Record.of_flat(*tracked.flat()).checksum != checkpoint.checksum(name, rank)
        ]
        return sorted({name for names in exchange.gather(own) for name in names})

    def modes(self) -> dict[str, dict[str, Modes]]:
        """For a checkpoint. The first call for an object must come before any of its steps."""
        found = {}
        for name, tracked in self.objects.items():
            now = modes_of(tracked.thing)
            first = self._first_modes.setdefault(name, now)
            if any((*first.values(), *now.values())):
                found[name] = {"first": first, "now": now}
        return found

    def enter(self) -> None:
        """A loop begins that is not being replayed. All ranks must call."""
        if self.checkpoint is not None:
            self._come_back(self.checkpoint)
        if self._weights is not None and not self._weights.used:
            raise OnwardError(
                f"No model took the weights in {self._weights.path}. "
                "Track one (a Module or a Layer) before the loop."
            )
        for name, tracked in self.objects.items():
            if name in self.watched:
                continue
            record = _weights_in(tracked)
            if self._as_tracked is not None and self._as_tracked[name] != record.checksum:
                raise OnwardError(
                    f"The weights of `{name}` changed between `track` and the first step. On a "
                    "resume, that code would overwrite the checkpoint's. "
                    "Initialise and load them before `track`."
                )
            self.watched[name] = sorted(
                record.tensors.keys() - set(not_finite(record, record.tensors))
            )
        self._weights = self._as_tracked = self.checkpoint = None
        if not self._context.settings.eval_only:
            self._check_parallel()

    def _come_back(self, checkpoint: Checkpoint) -> None:
        missing = [name for name in checkpoint.kinds if name not in self.objects]
        if missing and not self._context.settings.eval_only:
            raise CheckpointError(
                f"{checkpoint.path} has {listed(missing)}, which nothing tracks now, so the run "
                "would go on without it. Track it before the loop, "
                "or start a new run with --weights."
            )
        # Before the weights, since some layers rewrite theirs when their mode changes.
        for name, first in self._first_modes.items():
            plain: Modes = {switch: [] for switch in first}
            then = checkpoint.manifest.get("modes", {}).get(name, {"first": plain, "now": plain})
            switch_to(self.objects[name].thing, then["now"], then["first"], first)
        # The script has run its set-up again, and the checkpoint already holds the effect of that.
        for tracked in [each for each in self.objects.values() if self._shared_by(each)]:
            self._restore(tracked, checkpoint)
        for name in self.differing_from(checkpoint):
            logger.debug("`%s` changed after `track`, and is restored again.", name)
            self._restore(self.objects[name], checkpoint)
        own = [name for name in checkpoint.kinds if checkpoint.has_own_files(name)]
        if checkpoint.manifest["ranks"] != world.world_size() and world.is_main():
            for name in own:
                if not checkpoint.records(name, verify=False)[0].is_sharded:
                    logger.warning(
                        "`%s` differed between the ranks. On this other number, all take rank 0's.",
                        name,
                    )

    def _check_parallel(self) -> None:
        context = self._context
        if context.backend is None or context.replicas is None:
            return
        training, ops = context.backend.training, context.backend.tensors
        things = [tracked.thing for tracked in self.objects.values()]
        for model in members(things, "model"):
            if context.backend.sync.take_over(model):  # The user's own DDP.
                context.replicas.add(model)
        tensors = (x for tracked in self.objects.values() for x in tracked.flat()[1].values())
        stored = {ops.identity(x) for x in tensors if ops.is_tensor(x)}
        for model in context.models:
            trained = filter(training.is_trainable, weights_of(model))
            if any(identity_of(p) not in stored for p in trained if 0 not in _local(p).shape):
                raise OnwardError(
                    f"The {type(model).__name__} given to `parallel` is not tracked, so a resume "
                    "would start it from scratch. Add `run.track(model=model)` before the loop."
                )
        synced = {id(p) for model in context.models for p in weights_of(model)}
        for name, tracked in (
            self.objects.items() if world.is_distributed() or context.exact else ()
        ):
            optimized = (
                p for each in members(tracked.thing, "optimizer") for p in weights_of(each)
            )
            if any(training.is_trainable(p) and id(p) not in synced for p in optimized):
                raise OnwardError(
                    f"`{name}` trains parameters that are in no parallel model, so each rank would "
                    "train its own. Put them in a module, and pass that to `run.parallel`."
                )

    def is_replicated(self, tracked: Tracked) -> bool:
        """Whether an object is the same on all ranks because their gradients are."""
        if tracked.kind != "model":
            return tracked.kind == "optimizer"
        synced = {id(p) for model in self._context.models for p in weights_of(model)}
        return bool(synced) and synced.issuperset(map(id, weights_of(tracked.thing)))

    def models(self) -> list[Any]:
        things = [tracked.thing for tracked in self.objects.values()]
        return [*self._context.models, *members(things, "model")]


def _local(tensor: Any) -> Any:
    ops: Any = backends.tensors_of(tensor)
    return (ops.shard(tensor) or [tensor])[0]


def _weights_in(tracked: Tracked) -> Record:
    """The parameters of the models in an object, without their buffers."""
    wanted = set()
    for model in members(tracked.thing, "model"):
        buffers = backends.owner_of_model(model, "track").training.buffers(model)
        wanted |= set(map(identity_of, weights_of(model))) - set(map(identity_of, buffers))
    tensors = tracked.flat()[1] if wanted else {}
    tensors = {key: x for key, x in tensors.items() if 0 not in x.shape}  # These have no identity.
    return Record.of_flat(None, {key: x for key, x in tensors.items() if identity_of(x) in wanted})
