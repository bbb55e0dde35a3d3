"""Comparing the ranks' weights, and deciding whether a run may move to another number of ranks."""

import re
from collections.abc import Mapping
from typing import Any

from onward.checkpoints.checkpoint import Checkpoint
from onward.checkpoints.kinds import members, weights_of
from onward.checkpoints.shards import is_sharded
from onward.checkpoints.tracked import Tracked
from onward.config.settings import spelt
from onward.dist import collectives, world
from onward.errors import OnwardError, listed
from onward.run.checks import sampling
from onward.run.context import Context

_OPTIMIZER_STATE = re.compile(r"(^|\.)state\.")  # In the key of a tensor in a file.


def compare_weights(context: Context, objects: Mapping[str, Tracked]) -> None:
    """Notice parallel models whose parameters differ between the ranks. All ranks must call."""
    if context.backend is None or context.replicas is None or not world.is_distributed():
        return
    training = context.backend.training
    names = {id(model): name for name, t in objects.items() for model in members(t.obj, "model")}
    parameters = {
        f"{names.get(id(model)) or type(model).__name__ + str(number)}.{key}": parameter
        for number, model in enumerate(context.replicas.synced_models)
        for key, parameter in training.parameters(model).items()
        if not is_sharded(parameter) and context.backend.tensors.is_dense(parameter)
    }
    optimizers = {name: list(members(each.obj, "optimizer")) for name, each in objects.items()}
    rates = {name: list(map(training.rates, found)) for name, found in optimizers.items()}
    by_rank = collectives.gather((list(map(sampling.whole_digest, parameters.values())), rates))
    for rank, (digests, other_rates) in enumerate(by_rank):
        pairs = zip(parameters, by_rank[0][0], digests, strict=False)
        if parted := [name for name, first, other in pairs if first != other]:
            trained = {id(p) for found in optimizers.values() for x in found for p in weights_of(x)}
            is_trained = id(parameters[parted[0]]) in trained
            cause = _cause(by_rank[0][1], other_rates, is_trained, len(parted) == len(parameters))
            context.findings.notice(
                "ranks",
                parted[0].partition(".")[0],
                f"The ranks' weights have parted: {listed(parted, 3)} on ranks 0 and {rank}. "
                f"{cause} If the ranks differ on purpose, write `run.parallel(model, sync=False)`.",
            )
            return


def _cause(rates: dict[str, Any], other: dict[str, Any], is_trained: bool, is_all: bool) -> str:
    for name in (name for name in rates if repr(rates[name]) != repr(other.get(name))):
        return (
            f"`{name}` has the learning rates {rates[name]} on rank 0 and {other.get(name)} on "
            "the other. Step a scheduler on all ranks, with one value such as `dist.mean(loss)`."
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
    if manifest.ranks == world.world_size():
        return
    way_out = f"Go on with {manifest.ranks} ranks"
    if differing := collectives.decided_by_main(lambda: _differing(checkpoint, objects)):
        raise OnwardError(
            f"The parameters or the optimizer state in {listed(differing)} differed between the "
            f"{manifest.ranks} ranks that saved them, so they cannot be dealt to "
            f"{world.world_size()}. {way_out}, or start a new run from rank 0's weights with "
            f"{spelt('weights')}."
        )
    if manifest.checks is not None and manifest.checks.gathers and not is_accepted:
        raise OnwardError(
            "The script exchanges values between the ranks before `step.backward`, as a "
            "contrastive loss does, so its loss depends on how the batch is shared out. "
            f"{way_out}, or accept the change with {spelt('resume')}."
        )


def _differing(checkpoint: Checkpoint, objects: Mapping[str, Tracked]) -> list[str]:
    found = []
    for name in filter(checkpoint.has_rank_files, objects.keys() & checkpoint.kinds):
        ranks = range(checkpoint.manifest.ranks)
        files = [checkpoint.read(checkpoint.file_of(name, rank), verify=False) for rank in ranks]
        weights = set(checkpoint.manifest.finite_weights.get(name, ()))
        has_optimizer = any(True for _ in members(objects[name].obj, "optimizer"))
        digests = [
            {
                key: sampling.whole_digest(array)
                for key, (_, array) in file.tensors.items()
                if key in weights or (has_optimizer and _OPTIMIZER_STATE.search(key))
            }
            for file in files
            if not file.is_sharded
        ]
        if any(each != digests[0] for each in digests):
            found.append(name)
    return sorted(found)
