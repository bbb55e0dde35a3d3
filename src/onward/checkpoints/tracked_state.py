"""`TrackedState`: all the objects that a run saves, and restoring them on every rank."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from onward import backends
from onward.checkpoints import gradients, groups, transfer
from onward.checkpoints.checkpoint import Checkpoint, extras_name
from onward.checkpoints.finite import not_finite
from onward.checkpoints.from_config import FromConfig
from onward.checkpoints.kinds import (
    dicts_of_optimizers,
    identity_of,
    members,
    owned_by_rank,
    weights_of,
)
from onward.checkpoints.manifest import Manifest, Stages
from onward.checkpoints.modes import Modes
from onward.checkpoints.stages import Names, Saved, Wanted
from onward.checkpoints.tensor_file import TensorFile, checksum_of
from onward.checkpoints.tracked import Tracked
from onward.config.tree import Section
from onward.dist import collectives, mesh, world
from onward.dist.replicas import Replicas
from onward.errors import CheckpointError, OnwardError

logger = logging.getLogger("onward")

_NEEDS_ONE_DISK = "A sharded checkpoint needs a disk that all ranks share."


class _AtLoopStart(NamedTuple):
    """How the script had set an object up when the latest loop began."""

    modes: Modes
    group_counts: list[int]


class TrackedState:
    """The tracked objects by name. All ranks must track the same names in the same order."""

    def __init__(
        self,
        config: Section,
        replicas: Replicas | None,
        accelerator: Any,
        checkpoint: Checkpoint | None,
    ) -> None:
        """All ranks must call. `checkpoint` is the one that the run resumes from."""
        self.objects: dict[str, Tracked] = {}
        # The keys of the weights in each object's file. Those that began as NaN or infinite, such
        # as a mask, are left out.
        self.finite_weights = dict(checkpoint.manifest.finite_weights) if checkpoint else {}
        self.from_config = FromConfig(config)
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
        self.from_config.note(name, obj)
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
        """From now on, those of the `weights` that are finite must stay so. All ranks must call."""
        local = list(weights.tensors), not_finite(weights, weights.tensors)
        keys, others = zip(*collectives.gather(local), strict=True)
        self.finite_weights[name] = sorted(set().union(*keys).difference(*others))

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
        return _of_all_stages({name: state for name, state in states.items() if state})

    def added_groups(self) -> dict[str, Any]:
        """For a manifest: the parameter groups of the optimizers that gained some in this loop."""
        objects = self._by_name()
        added = {
            name: groups.groups_of(objects[name], objects)
            for name, start in self._at_loop_start.items()
            if groups.counts_in(objects[name]) != start.group_counts
        }
        return _of_all_stages(added)

    def stages(self) -> tuple[dict[str, Stages], set[str]]:
        """For a manifest, and the names of the objects that are split. All ranks must call."""
        local = {name: (each.is_split, self._stage_of(each)) for name, each in self.objects.items()}
        by_rank = collectives.gather(local)
        stages = {name: _stages([each[name][1] for each in by_rank]) for name in local}
        split = {name for name in local if any(each[name][0] for each in by_rank)}
        return {name: each for name, each in stages.items() if each}, split

    def _stage_of(self, tracked: Tracked) -> tuple[int, Names]:
        """The stage's first rank and, on that rank, its names."""
        if not mesh.is_declared() and owned_by_rank(tracked.obj) is None:
            return 0, []
        first, names = tracked.stage_ranks[0], list[str | None]()
        if first == world.rank() and tracked.kind == "model":
            names += backends.owner_of_model(tracked.obj, "track").training.state(tracked.obj)
        elif first == world.rank() and tracked.kind == "optimizer":
            models = {"": self._replicas.models if self._replicas else []}
            names += (name for group in groups.names_in(tracked.obj, models) for name in group)
        return first, names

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
        saved, extras = self._saved(tracked, checkpoint), None
        if checkpoint.has(extras_name(name)):
            extras = self._read(extras_name(name), checkpoint)[0]
        tracked.restore(saved, self._accelerator, self._aliases_in(tracked), extras)
        self.from_config.carry_over(
            name, tracked.obj, checkpoint.manifest.from_config.get(name, {})
        )

    def _saved(self, tracked: Tracked, checkpoint: Checkpoint) -> Saved:
        """This rank's files if the stages are as they were, and otherwise those of all stages."""
        name, is_own = tracked.name, has_same_mesh(checkpoint.manifest)
        before = (checkpoint.manifest.stages or {}).get(name)
        now = _stages(collectives.gather(self._stage_of(tracked)))
        if now == before and (is_own or now is None):
            return Saved([self._read(name, checkpoint)], is_own=is_own)
        if before is None or not any(before.of_ranks):
            saved = Saved([self._read(name, checkpoint)], before.names if before else ())
        elif self._all_see_checkpoints:
            saved = Saved.whole(checkpoint, name, verify=False)
        else:
            raise CheckpointError(_NEEDS_ONE_DISK)
        if now is None:
            return saved
        every = {name for names in now.names for name in names}
        return dataclasses.replace(
            saved, wanted=Wanted(now.names[now.of_ranks[world.rank()]], every)
        )

    def _read(self, name: str, checkpoint: Checkpoint) -> Sequence[TensorFile]:
        """The files are not verified again, since that was done a moment ago."""
        if self._all_see_checkpoints:
            return checkpoint.files_of(name, _saved_rank(checkpoint), verify=False)
        local_file = checkpoint.file_of(name, _saved_rank(checkpoint))
        for file in sorted(set(collectives.gather(local_file))):
            if content := transfer.read_from_main(checkpoint, file, wanted=file == local_file):
                local = content
        if local.is_sharded:
            raise CheckpointError(_NEEDS_ONE_DISK)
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


def has_same_mesh(manifest: Manifest) -> bool:
    """Whether each rank stands where it stood when the checkpoint was taken."""
    current = mesh.current()
    if manifest.data_rank_of_each != current.data_ranks:
        return False
    return not current.has_peers or [*(manifest.mesh or {}).items()] == [*current.axes.items()]


def _saved_rank(checkpoint: Checkpoint) -> int:
    """The rank whose files this rank takes. With another number of data ranks, that is rank 0."""
    if has_same_mesh(manifest := checkpoint.manifest):
        return world.rank()
    is_alike = manifest.data_size == mesh.data_size()
    return manifest.data_rank_of_each.index(mesh.data_rank()) if is_alike else 0


def _stages(by_rank: list[tuple[int, Names]]) -> Stages | None:
    """From each rank's `_stage_of`. None if there is one stage, and nothing to say of it."""
    firsts = sorted({first for first, _ in by_rank})
    stages = Stages([firsts.index(first) for first, _ in by_rank], [by_rank[n][1] for n in firsts])
    return None if stages.names == [[]] else stages


def _of_all_stages(local: dict[str, Any]) -> dict[str, Any]:
    """Join the ranks' trees, whose innermost lists hold names. All ranks must call."""

    def joined(trees: list[Any]) -> Any:
        if isinstance(trees[0], dict):
            keys = dict.fromkeys(key for tree in trees for key in tree)
            return {key: joined([tree[key] for tree in trees if key in tree]) for key in keys}
        if any(isinstance(item, list) for tree in trees for item in tree):
            return list(map(joined, map(list, itertools.zip_longest(*trees, fillvalue=[]))))
        return list(dict.fromkeys(name for tree in trees for name in tree))

    return dict(joined(collectives.gather(local))) if mesh.current().has_peers else local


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
