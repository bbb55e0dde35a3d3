"""The tracked objects, and restoring them as a resumed script comes by its loops."""

import contextlib
import logging
from typing import Any

from onward import backends
from onward.checkpoints import gradients, groups
from onward.checkpoints.finite import not_finite
from onward.checkpoints.folder import Checkpoint
from onward.checkpoints.modes import Modes
from onward.checkpoints.tensor_file import TensorFile
from onward.checkpoints.tracked import Tracked, identity_of, members, weights_of
from onward.checkpoints.weights import Weights
from onward.dist import collectives, world
from onward.errors import CheckpointError, OnwardError, listed, nearest
from onward.run import validation
from onward.run.context import Context
from onward.rundir import sources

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
        # Each object's modes and its numbers of parameter groups, as the latest loop found them.
        self._first: dict[str, tuple[Modes, list[int]]] = {}
        self._revisited = False
        self._replaced: list[Any] = []  # Models whose names were tracked anew since the last loop.
        self._optimized: list[Any] = []  # In the last loop.
        self._as_tracked: dict[str, str] | None = None if checkpoint else {}
        self._shared_disk = all(collectives.gather(checkpoint is None or checkpoint.is_here()))

    def track(self, objects: dict[str, Any], in_earlier_loop: bool) -> None:
        for name, obj in objects.items():
            alike = [
                other for other in self.objects if other != name and other.lower() == name.lower()
            ]
            if not name.isidentifier() or alike:
                raise OnwardError(
                    f"`{name}` names a file, so it must be an identifier, and differ from the "
                    "other tracked names by more than its case."
                )
            if name in self.objects:
                self._replaced += members(self.objects[name].obj, "model")
            (tracked := Tracked(name, obj, self._declared)).flat()  # Or it is refused now.
            self.objects[name] = tracked
        for name in objects:
            if self.checkpoint is None:
                self._begin(self.objects[name])
            elif name not in self.checkpoint.kinds:
                raise CheckpointError(
                    f"`{name}` is tracked, but {self.checkpoint.path} has only "
                    f"{listed(self.checkpoint.kinds)}.{nearest(name, self.checkpoint.kinds)} "
                    "To start a new run from its weights, use --weights."
                )
            elif not self._revisited:  # Between loops, the script must see what it saw then.
                # It may not fit yet. The start of the loop then restores it.
                grown = name in self.checkpoint.manifest.get("groups", ())
                with contextlib.suppress(*[CheckpointError] * (in_earlier_loop or grown)):
                    self._restore(self.objects[name], self.checkpoint)

    def _things(self) -> dict[str, Any]:
        return {name: tracked.obj for name, tracked in self.objects.items()}

    def _begin(self, tracked: Tracked) -> None:
        name, obj = tracked.name, tracked.obj
        self.watched.pop(name, None)
        if self._weights is not None and tracked.kind == "model":
            self._weights.give(name, obj, backends.owner_of_model(obj, "track"))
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
            sent = collectives.decided_by_main(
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
            or TensorFile.of_flat(*tracked.flat()).checksum != checkpoint.checksum(name, rank)
        ]
        return sorted({name for names in collectives.gather(own) for name in names})

    def has_weights_of(self, checkpoint: Checkpoint) -> bool:
        """Whether a score that is taken now is that of `checkpoint`. All ranks must call."""
        models = [name for name, obj in self._things().items() if list(members(obj, "model"))]
        others = [n for n, t in self.objects.items() if t.kind not in ("optimizer", "scheduler")]
        return set(self.differing_from(checkpoint)).isdisjoint(models or others)

    def note_set_up(self) -> None:
        """A loop begins, replayed or not."""
        self._first = {
            name: (Modes(obj), groups.counts_in(obj)) for name, obj in self._things().items()
        }
        optimizers = list(members(list(self._things().values()), "optimizer"))
        self._optimized = gradients.clear_newcomers(optimizers, self._optimized)
        kept = [*self._optimized, *members(list(self._things().values()), "model")]
        for model in self._replaced:
            is_unused = {*map(id, kept)}.isdisjoint(map(id, [model, *weights_of(model)]))
            if is_unused and self._context.replicas is not None:
                self._context.replicas.remove(model)
        self._replaced = []

    def beside_state(self) -> dict[str, Any]:
        """For a manifest: what the loops may have changed, and no `state_dict` holds."""
        found: dict[str, Any] = {"modes": {}, "groups": {}, "watched": dict(self.watched)}
        for name, (modes, counts) in self._first.items():
            obj = self.objects[name].obj
            if state := modes.state():
                found["modes"][name] = state
            if groups.counts_in(obj) != counts:
                found["groups"][name] = groups.groups_of(obj, self._things())
        return found

    def revisit(self, number: int, step: int) -> None:
        """Loop `number` is replayed, and had ended at `step`. All ranks must call.

        The code after it gets the state that it had the first time. With a later one it would
        decide otherwise, and overwrite the files that it had saved.
        """
        latest, self._revisited = self.checkpoint, True
        assert latest is not None
        accept = bool(self._context.settings.resume)
        then = collectives.decided_by_main(lambda: sources.end_of_loop(latest, step, accept))
        sources.replayed_until[latest.path.parent] = step
        # A loop that took no step has the checkpoint of the one before. That of a later loop stands
        # in for a lost one, and may not fit yet.
        if (loops := len(then.manifest["phases"])) > number:
            self._go_to(then, strict=loops == number + 1)

    def enter(self) -> None:
        """A loop begins that is not being replayed. All ranks must call."""
        sources.replayed_until.clear()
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
            validation.check_parallel(self._context, self.objects)

    def _come_back(self, checkpoint: Checkpoint) -> None:
        missing = [name for name in checkpoint.kinds if name not in self.objects]
        if missing and not self._context.settings.eval_only:
            raise CheckpointError(
                f"{checkpoint.path} has {listed(missing)}, which nothing tracks now, so the run "
                "would go on without it. Track it before the loop, "
                "or start a new run with --weights."
            )
        self._go_to(checkpoint, strict=True)
        own = [name for name in checkpoint.kinds if checkpoint.has_own_files(name)]
        if checkpoint.manifest["ranks"] != world.world_size() and world.is_main():
            for name in own:
                if not checkpoint.records(name, verify=False)[0].is_sharded:
                    logger.warning(
                        "`%s` differed between the ranks. On this other number, all take rank 0's.",
                        name,
                    )

    def _go_to(self, checkpoint: Checkpoint, *, strict: bool) -> None:
        """The script has run its set-up again, and the checkpoint holds the effect of that."""
        objects, manifest = self._things(), checkpoint.manifest
        for name, (modes, _) in self._first.items():
            # Before the weights, since some layers rewrite theirs when their mode changes.
            modes.restore(manifest.get("modes", {}).get(name))
            if strict and (saved := manifest.get("groups", {}).get(name)):
                groups.add_missing(objects[name], saved, objects)

        def restore(names: list[str]) -> None:
            for name in (name for name in names if name in checkpoint.kinds):
                with contextlib.suppress(*[CheckpointError] * (not strict)):
                    self._restore(self.objects[name], checkpoint)

        restore([name for name, tracked in self.objects.items() if self._shared_by(tracked)])
        restore(self.differing_from(checkpoint))

    def is_replicated(self, tracked: Tracked) -> bool:
        """Whether an object is the same on all ranks because their gradients are."""
        if tracked.kind != "model":
            return tracked.kind == "optimizer"
        synced = {id(p) for model in self._context.models for p in weights_of(model)}
        return bool(synced) and synced.issuperset(map(id, weights_of(tracked.obj)))

    def models(self) -> list[Any]:
        objects = [tracked.obj for tracked in self.objects.values()]
        return [*self._context.models, *members(objects, "model")]


def _weights_in(tracked: Tracked) -> TensorFile:
    """The parameters of the models in an object, without their buffers."""
    wanted = set()
    for model in members(tracked.obj, "model"):
        buffers = backends.owner_of_model(model, "track").training.buffers(model)
        wanted |= set(map(identity_of, weights_of(model))) - set(map(identity_of, buffers))
    tensors = tracked.flat()[1] if wanted else {}
    tensors = {key: x for key, x in tensors.items() if 0 not in x.shape}  # These have no identity.
    return TensorFile.of_flat(
        None, {key: x for key, x in tensors.items() if identity_of(x) in wanted}
    )
