"""Comparing the ranks' weights, and deciding whether a run may move to another number of ranks."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from onward.checkpoints.checkpoint import Checkpoint
from onward.checkpoints.kinds import members, weights_of
from onward.checkpoints.shards import local_shard, parsed, part_in, shard_of
from onward.checkpoints.tensor_file import TensorFile
from onward.checkpoints.tracked import Tracked
from onward.checkpoints.tracked_state import has_same_mesh
from onward.config.settings import spelt
from onward.dist import collectives, mesh, world
from onward.errors import OnwardError, listed
from onward.run.checks import sampling
from onward.run.context import Context

_OPTIMIZER_STATE = re.compile(r"(^|\.)state\.")  # In the key of a tensor in a file.
_PEERS_PARTED = (
    "Those ranks have the same batch, so most likely the parameter sees only each rank's part of "
    "the activations. Put its layer into the plan, as with `SequenceParallel()` for a norm."
)
_EQUAL_SHARDS = (
    "All shards of this {} begin with the same values, since the ranks share a seed. Take the mesh "
    "from `run.mesh` before you initialise the model, or give it to `run.parallel` while it is "
    "still on the meta device."
)
_EQUAL_STAGES = (
    "`{}` and `{}` are in different stages, and begin with the same values. If they are tied, the "
    "pipeline unties them, so add up their gradients before each update. If each stage has "
    "initialised itself, they have drawn the same numbers: initialise the whole model before you "
    "cut it, or leave it to `run.parallel` on the meta device."
)


def compare_weights(context: Context, objects: Mapping[str, Tracked]) -> None:
    """Notice parallel models whose parameters differ between the ranks. All ranks must call."""
    if context.backend is None or context.replicas is None or not world.is_distributed():
        return
    training = context.backend.training
    names = {id(model): name for name, t in objects.items() for model in members(t.obj, "model")}
    parameters, digests, current = {}, {}, mesh.current()
    for number, replica in enumerate(context.replicas.synced):
        name = names.get(id(replica.model)) or type(replica.model).__name__ + str(number)
        ranks = current.along(replica.span, world.rank())
        for key, parameter in training.parameters(replica.model).items():
            shard = context.backend.tensors.shard(parameter)
            values, region = (shard.values, shard.region) if shard else (parameter, ())
            # A shard that is no larger than its share of the tensor has no copy on another rank.
            has_copies = math.prod(values.shape) * len(ranks) > math.prod(parameter.shape)
            if has_copies and context.backend.tensors.is_dense(values):
                parameters[f"{name}.{key}"] = parameter
                digests[f"{name}.{key}", ranks[0], region] = sampling.whole_digest(values)
    optimizers = {name: list(members(each.obj, "optimizer")) for name, each in objects.items()}
    rates = {name: list(map(training.rates, found)) for name, found in optimizers.items()}
    by_rank, firsts = collectives.gather((digests, rates)), dict[Any, int]()
    for rank, (theirs, _) in enumerate(by_rank):
        holders = {place: firsts.setdefault(place, rank) for place in theirs}
        parted = [
            place for place, first in holders.items() if by_rank[first][0][place] != theirs[place]
        ]
        if parted and rank == world.rank():
            keys, first = [key for key, _, _ in parted], holders[parted[0]]
            trained = {id(p) for found in optimizers.values() for x in found for p in weights_of(x)}
            is_trained = id(parameters[keys[0]]) in trained
            cause = _cause(
                first, by_rank[first][1], rates, is_trained, len(keys) == len(parameters)
            )
            if current.data_ranks[first] == current.data_ranks[rank]:
                cause = _PEERS_PARTED
            context.findings.notice(
                "ranks",
                keys[0].partition(".")[0],
                f"The ranks' weights have parted: {listed(keys, 3)} on ranks {first} and {rank}. "
                f"{cause} If the ranks differ on purpose, write `run.parallel(model, sync=False)`.",
            )
        if parted:
            return


def look_for_equal_shards(context: Context) -> None:
    """Notice a model whose ranks have all drawn the same initial values. All ranks must call."""
    if context.backend is None or context.replicas is None or not world.is_distributed():
        return
    local = {}
    for number, model in enumerate(context.replicas.models):
        for key, parameter in context.backend.training.parameters(model).items():
            if (shard := shard_of(parameter)) and _is_varied_matrix(shard.values):
                place = number, key, tuple(shard.values.shape)
                local[place] = shard.region, sampling.tensor_digest(shard.values)
    shards: dict[Any, dict[Any, int]] = {}
    for of_rank in collectives.gather(local):
        for place, (region, digest) in of_rank.items():
            shards.setdefault(place, {})[region] = digest
    for number, model in enumerate(context.replicas.models):
        compared = [each for place, each in shards.items() if place[0] == number and len(each) > 1]
        if compared and all(len(set(each.values())) == 1 for each in compared):
            context.findings.notice("ranks", "shards", _EQUAL_SHARDS.format(type(model).__name__))


def look_for_equal_stages(context: Context) -> None:
    """Weights of two stages that begin equal may be copies on purpose, so this stops no run."""
    if (
        context.backend is None
        or context.replicas is None
        or not (current := mesh.current()).has_peers
    ):
        return
    local = {
        sampling.tensor_digest(values): (current.along(replica.span, world.rank())[0], key)
        for replica in context.replicas.synced
        for key, parameter in context.backend.training.parameters(replica.model).items()
        if _is_varied_matrix(values := local_shard(parameter))
        and context.backend.training.is_trainable(parameter)
    }
    firsts: dict[int, tuple[int, str]] = {}
    for digest, (stage, key) in (x for each in collectives.gather(local) for x in each.items()):
        other_stage, other_key = firsts.setdefault(digest, (stage, key))
        if other_stage != stage and other_key != key:
            message = _EQUAL_STAGES.format(other_key, key)
            context.findings.notice("ranks", "stages", message, stops=False)
            return


def _is_varied_matrix(values: Any) -> bool:
    """The weights of a norm, and those that begin at zero, are equal on purpose."""
    return values.ndim > 1 and bool((values.flatten() != values.flatten()[:1]).any())


def _cause(
    first: int, rates: dict[str, Any], other: dict[str, Any], is_trained: bool, is_all: bool
) -> str:
    for name in (name for name in rates if repr(rates[name]) != repr(other.get(name))):
        return (
            f"`{name}` has the learning rates {rates[name]} on rank {first} and {other.get(name)} "
            "on the other. Step a scheduler on all ranks, with one value such as `dist.mean(loss)`."
        )
    written = (
        "a forward pass or the script writes to the parameter from this rank's data; do that "
        "before `run.parallel`, or with a value that all ranks share"
    )
    unsynced = (
        "the optimizer uses a gradient that was not synced; call `step.backward` for every loss "
        "that trains, and `optimizer.step` after the loop over the micro-batches, on all ranks"
    )
    causes = [unsynced, written] if is_all else [written, unsynced]
    return f"Most likely {causes[0]}. Or {causes[1]}." if is_trained else f"Most likely {written}."


def check_change_of_ranks(
    checkpoint: Checkpoint, objects: Mapping[str, Tracked], *, is_accepted: bool
) -> None:
    """Raise if the run cannot go on with this number of ranks. All ranks must call."""
    manifest = checkpoint.manifest
    if has_same_mesh(manifest):
        return
    axes = ", ".join(f"{name}={size}" for name, size in (manifest.mesh or {}).items())
    way_out = f"Go on with {manifest.ranks} ranks{f' and the mesh {axes}' if axes else ''}"
    if differing := collectives.decided_by_main(lambda: _differing(checkpoint, objects)):
        raise OnwardError(
            f"The parameters or the optimizer state in {listed(differing)} differed between the "
            f"{manifest.ranks} ranks that saved them, so they cannot be dealt to "
            f"{world.world_size()}. {way_out}, or start a new run from rank 0's weights with "
            f"{spelt('weights')}."
        )
    if not is_accepted and (own := collectives.decided_by_main(lambda: _of_peers(checkpoint))):
        raise OnwardError(
            f"Each stage or peer has saved its own tensors in {listed(own)}, and only models and "
            f"optimizers can be joined. {way_out}, or give all ranks rank 0's with "
            f"{spelt('resume')}."
        )
    gathers = manifest.checks is not None and manifest.checks.gathers
    if gathers and manifest.data_size != mesh.data_size() and not is_accepted:
        raise OnwardError(
            "The script exchanges values between the ranks before `step.backward`, as a "
            "contrastive loss does, so its loss depends on how the batch is shared out. "
            f"{way_out}, or accept the change with {spelt('resume')}."
        )


def _differing(checkpoint: Checkpoint, objects: Mapping[str, Tracked]) -> list[str]:
    """The objects in which two ranks of one stage had other values for the same weights."""
    found = []
    for name in filter(checkpoint.has_rank_files, objects.keys() & checkpoint.kinds):
        weights = set(checkpoint.manifest.finite_weights.get(name, ()))
        has_optimizer = any(True for _ in members(objects[name].obj, "optimizer"))
        by_stage: dict[int, dict[str, TensorFile]] = {}
        for rank, stage in enumerate(checkpoint.stages_of(name).of_ranks):
            file = checkpoint.file_of(name, rank)
            by_stage.setdefault(stage, {})[file] = checkpoint.read(file, verify=False)

        def counts(
            key: str, weights: set[str] = weights, has_optimizer: bool = has_optimizer
        ) -> bool:
            return key in weights or (has_optimizer and bool(_OPTIMIZER_STATE.search(key)))

        if any(_differ(files, counts) for files in by_stage.values()):
            found.append(name)
    return sorted(found)


def _of_peers(checkpoint: Checkpoint) -> list[str]:
    """The objects, such as a dict with a stage's EMA, whose tensors differed between peers."""
    peers = [n for n, each in enumerate(checkpoint.manifest.data_rank_of_each) if each == 0]
    found = []
    for name in filter(checkpoint.has_rank_files, checkpoint.kinds if peers[1:] else ()):
        if checkpoint.kinds[name] not in ("model", "optimizer"):
            names = {checkpoint.file_of(name, rank) for rank in peers}
            files = {file: checkpoint.read(file, verify=False) for file in names}
            found += [name] * _differ(files, bool)
    return found


def _differ(files: dict[str, TensorFile], counts: Callable[[str], bool]) -> bool:
    """A tensor is read only if it was written twice, which a replica that is equal is not."""
    holders: dict[Any, dict[str, TensorFile]] = {}
    whole_keys = set()
    for name, file in files.items():
        parts = {node["tensor"]: part_in(file, node)[:2] for node in parsed(file)[1]}
        keys = list(filter(counts, file.tensors))
        whole_keys.add(frozenset(keys).difference(parts))
        for key in keys:
            holders.setdefault((key, parts.get(key)), {})[file.replicas.get(key, name)] = file
    return len(whole_keys) > 1 or any(
        len({sampling.whole_digest(file.tensors[key][1]) for file in copies.values()}) > 1
        for (key, _), copies in holders.items()
        if len(copies) > 1
    )
