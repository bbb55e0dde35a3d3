"""`TrackedState`: all the objects that a run saves, and restoring them on every rank."""

import contextlib
import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

from onward import backends
from onward.checkpoints import gradients, groups, transfer
from onward.checkpoints.checkpoint import Checkpoint, extras_name
from onward.checkpoints.finite import not_finite
from onward.checkpoints.kinds import dicts_of_optimizers, identity_of, members, weights_of
from onward.checkpoints.modes import Modes
from onward.checkpoints.tensor_file import TensorFile, checksum_of
from onward.checkpoints.tracked import Tracked
from onward.dist import collectives, world
from onward.dist.replicas import Replicas
from onward.errors import CheckpointError, OnwardError

logger = logging.getLogger("onward")


class _AtLoopStart(NamedTuple):
    """How the script had set an object up when the latest loop began."""

    modes: Modes
    group_counts: list[int]


class TrackedState:
    """The tracked objects by name. All ranks must track the same names in the same order."""

    def __init__(
        self, replicas: Replicas | None, accelerator: Any, checkpoint: Checkpoint | None
    ) -> None:
        """All ranks must call. `checkpoint` is the one that the run resumes from."""
        self.objects: dict[str, Tracked] = {}
        # The keys of the weights in each object's file. Those that began as NaN or infinite, such
        # as a mask, are left out.
        self.finite_weights = dict(checkpoint.manifest.finite_weights) if checkpoint else {}
        self._replicas, self._accelerator = replicas, accelerator
        self._declared: dict[int, Any] = {}
        self._at_loop_start: dict[str, _AtLoopStart] = {}
        self._replaced_models: list[Any] = []  # Their names went to other objects since a loop.
        self._optimized: list[Any] = []  # The parameters that the last loop's optimizers had.
        self._all_see_checkpoints = all(
            collectives.gather(checkpoint is not None and checkpoint.is_on_this_machine())
        )

    def add(self, name: str, obj: Any) -> Tracked:
        """Track `obj`, in place of any object that had the name."""
        alike = [other for other in self.objects if other != name and other.lower() == name.lower()]
        if not name.isidentifier() or alike:
            raise OnwardError(
                f"`{name}` names a file, so it must be an identifier, and differ from the "
                "other tracked names by more than its case."
            )
        if name in self.objects:
            self._replaced_models += members(self.objects[name].obj, "model")
        tracked = Tracked(name, obj, self._declared)
        # State that cannot be stored is refused here, not at the first save.
        tracked.flat()
        if name in self.objects and self.objects[name].obj is obj:
            return self.objects[name]  # It knows which buffers have changed since the first time.
        tracked.extras.note_buffers()
        self.objects[name] = tracked
        return tracked

    def unstorable(self) -> dict[str, str]:
        """For each object that a save would store only in part, a message that says why.

        This copies no tensor, and no other rank needs to call.
        """
        refusals = {name: tracked.refusal() for name, tracked in self.objects.items()}
        return {name: refusal for name, refusal in refusals.items() if refusal}

    def _by_name(self) -> dict[str, Any]:
        return {name: tracked.obj for name, tracked in self.objects.items()}

    def of_kind(self, kind: str) -> list[Any]:
        """The models, or the optimizers, that are tracked alone or inside a dict or a list."""
        return list(members(self._by_name(), kind))

    def models(self) -> list[Any]:
        """The parallel models and the tracked ones."""
        return [*(self._replicas.models if self._replicas else ()), *self.of_kind("model")]

    def scored(self) -> list[str]:
        """The objects that decide a score: the models, or without any, all that do not optimize."""
        models = [name for name, obj in self._by_name().items() if list(members(obj, "model"))]
        others = [n for n, t in self.objects.items() if t.kind not in ("optimizer", "scheduler")]
        return models or others

    def forget_weights(self, name: str) -> None:
        """The name holds a new object, whose weights `watch_weights` has yet to see."""
        self.finite_weights.pop(name, None)

    def watch_weights(self, name: str, weights: TensorFile) -> None:
        """From now on, those of the `weights` that are finite must stay so."""
        keys = weights.tensors.keys()
        self.finite_weights[name] = sorted(keys - set(not_finite(weights, keys)))

    def begin_loop(self) -> None:
        """Note how the script has set the objects up. Call it for a skipped loop too."""
        self._at_loop_start = {
            name: _AtLoopStart(Modes(obj), groups.counts_in(obj))
            for name, obj in self._by_name().items()
        }
        self._optimized = gradients.clear_newcomers(self.of_kind("optimizer"), self._optimized)
        in_use = {*map(id, self._optimized), *map(id, self.of_kind("model"))}
        for model in self._replaced_models:
            if self._replicas and in_use.isdisjoint(map(id, [model, *weights_of(model)])):
                self._replicas.remove(model)
        self._replaced_models = []

    def modes(self) -> dict[str, Any]:
        """For a manifest: the layers in eval mode and the frozen parameters."""
        states = {name: start.modes.state() for name, start in self._at_loop_start.items()}
        return {name: state for name, state in states.items() if state}

    def added_groups(self) -> dict[str, Any]:
        """For a manifest: the parameter groups of the optimizers that gained some in this loop."""
        objects = self._by_name()
        return {
            name: groups.groups_of(objects[name], objects)
            for name, start in self._at_loop_start.items()
            if groups.counts_in(objects[name]) != start.group_counts
        }

    def restore(self, name: str, checkpoint: Checkpoint) -> None:
        """Give one object its state in the checkpoint. All ranks must call."""
        tracked = self.objects[name]
        # Format 1 took a wrapper around an optimizer for an ordinary object.
        was_wrapper = (checkpoint.kinds[name], tracked.kind) == ("object", "optimizer")
        if checkpoint.kinds[name] != tracked.kind and not was_wrapper:
            raise CheckpointError(
                f"`{name}` is tracked as {tracked.kind}, and was saved as "
                f"{checkpoint.kinds[name]}. Track each object under the name that it had."
            )
        records, extras = self._read(name, checkpoint), None
        if checkpoint.has(extras_name(name)):
            [extras] = self._read(extras_name(name), checkpoint)
        tracked.restore(records, self._accelerator, self._aliases_in(tracked), extras)

    def _read(self, name: str, checkpoint: Checkpoint) -> list[TensorFile]:
        """The files are not verified again, since rank 0 did that a moment ago."""
        if self._all_see_checkpoints:
            return checkpoint.files_of(name, _saved_rank(checkpoint), verify=False)
        local_file = checkpoint.file_of(name, _saved_rank(checkpoint))
        for file in sorted(set(collectives.gather(local_file))):
            if content := transfer.read_from_main(checkpoint, file, wanted=file == local_file):
                local = content
        if local.is_sharded:
            raise CheckpointError("A sharded checkpoint needs a disk that all ranks share.")
        return [local]

    def _aliases_in(self, tracked: Tracked) -> set[Any]:
        """The tensors of a dict or a list whose memory is another tracked object's too.

        `best = model.state_dict()` is such a dict until the script first replaces its entries.
        """
        if tracked.kind != "values" or not (local := _identities(tracked)):
            return set()
        others = (each for each in self.objects.values() if each is not tracked)
        shared = local.intersection(identity for each in others for identity in _identities(each))
        return shared and shared | dicts_of_optimizers(self._by_name())

    def restore_all(self, checkpoint: Checkpoint, *, strict: bool) -> None:
        """Restore whatever differs from the checkpoint, at a loop's start. All ranks must call.

        The script has run its set-up again, and the checkpoint already holds the effect of that
        set-up. Without `strict`, an object that does not fit is left as it is.
        """
        objects, manifest = self._by_name(), checkpoint.manifest
        for name, start in self._at_loop_start.items():
            # Modes come before weights, since some layers rewrite weights when their mode changes.
            start.modes.restore(manifest.modes.get(name))
            if strict and (saved := manifest.groups.get(name)):
                groups.add_missing(objects[name], saved, objects)

        def restore(names: Iterable[str]) -> None:
            for name in (name for name in names if name in checkpoint.kinds):
                with contextlib.suppress(*([] if strict else [CheckpointError])):
                    self.restore(name, checkpoint)

        restore([name for name, tracked in self.objects.items() if self._aliases_in(tracked)])
        restore(self.differing_from(checkpoint))

    def differing_from(self, checkpoint: Checkpoint) -> list[str]:
        """The objects that on some rank are not as in the checkpoint. All ranks must call."""
        local = [
            name
            for name, tracked in self.objects.items()
            if state_differs(tracked, checkpoint) or _extras_differ(tracked, checkpoint)
        ]
        return sorted({name for names in collectives.gather(local) for name in names})

    def has_weights_of(self, checkpoint: Checkpoint) -> bool:
        """Whether a score that is taken now is the checkpoint's score. All ranks must call.

        Extras do not count, because the evaluation itself may update a metric or fill a cache.
        """
        differs = any(state_differs(self.objects[name], checkpoint) for name in self.scored())
        return not any(collectives.gather(differs))


def state_differs(tracked: Tracked, checkpoint: Checkpoint) -> bool:
    if tracked.name not in checkpoint.kinds:
        return True
    saved = checkpoint.checksum(tracked.name, _saved_rank(checkpoint))
    return checksum_of(*tracked.storable()) != saved


def _extras_differ(tracked: Tracked, checkpoint: Checkpoint) -> bool:
    name = extras_name(tracked.name)
    if not checkpoint.has(name):  # Then a restore could only take back another checkpoint's.
        return tracked.extras.has_restored_buffers
    saved = checkpoint.checksum(name, _saved_rank(checkpoint))
    return checksum_of(*tracked.storable_extras()) != saved


def _saved_rank(checkpoint: Checkpoint) -> int:
    """The rank whose files this rank takes. On another number of ranks, all take rank 0's."""
    return world.rank() if checkpoint.manifest.ranks == world.world_size() else 0


def _identities(tracked: Tracked) -> set[Any]:
    return set(map(identity_of, tracked.storable()[1].values()))


def weights_in(tracked: Tracked) -> TensorFile:
    """The parameters of the models in an object, without their buffers."""
    wanted = set()
    for model in members(tracked.obj, "model"):
        buffers = backends.owner_of_model(model, "track").training.buffers(model)
        wanted |= set(map(identity_of, weights_of(model))) - set(map(identity_of, buffers))
    tensors = tracked.storable()[1] if wanted else {}
    # An empty tensor has no memory to be identified by.
    weights = {k: x for k, x in tensors.items() if 0 not in x.shape and identity_of(x) in wanted}
    return TensorFile.viewing(None, weights)
