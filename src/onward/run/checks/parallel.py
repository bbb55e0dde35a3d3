"""Checking, before a loop, that the tracked and the parallel objects make one model."""

from collections.abc import Mapping
from typing import Any

from onward import backends
from onward.checkpoints.kinds import identity_of, members, weights_of
from onward.checkpoints.shards import local_shard
from onward.checkpoints.tracked import Tracked
from onward.dist import spread, world
from onward.errors import OnwardError
from onward.run.checks.coverage import plain_kind
from onward.run.checks.survey import Survey
from onward.run.context import Context


def notice_own_wrappers(context: Context, survey: Survey) -> None:
    """Find the script's own DDP around a tracked model. All ranks must call."""
    if context.replicas is None:
        return
    candidates: list[Any] = list(survey.coverage.models)
    if world.is_distributed():  # The script may have tracked only the model inside the wrapper.
        found = (each.value for each in survey.variables if plain_kind(each.value) == "model")
        tracked = set(map(id, survey.coverage.weights))
        candidates += (x for x in found if not tracked.isdisjoint(map(id, weights_of(x))))
    for model in candidates:
        if backends.owner_of(model) is context.backend:
            context.replicas.notice_wrappers(model)


def check_peers(context: Context, survey: Survey) -> None:
    """Look for a model on a mesh, such as a teacher, that `run.parallel` has not seen."""
    if context.backend is None or not world.is_distributed():
        return
    judged = {id(p) for model in context.parallel_models for p in weights_of(model)}
    every = [*survey.coverage.models, *(each.value for each in survey.variables)]
    models = (
        x for x in every if plain_kind(x) == "model" and backends.owner_of(x) is context.backend
    )
    found = [(model, weights_of(model)) for model in models]
    # Whole models come first, since a layer alone does not show that FSDP shards it.
    for obj, weights in sorted(found, key=lambda pair: -len(pair[1])):
        if judged.isdisjoint(map(id, weights)):
            spread.check_peers_share_batch(obj, context.backend)
        judged.update(map(id, weights))


def check_parallel(context: Context, objects: Mapping[str, Tracked]) -> None:
    """Every parallel model is tracked, and every trained parameter is in a parallel model."""
    if context.backend is None or context.replicas is None:
        return
    training, ops = context.backend.training, context.backend.tensors
    tensors = (x for tracked in objects.values() for x in tracked.storable()[1].values())
    saved = {ops.identity(x) for x in tensors if ops.is_tensor(x)}
    for model in context.parallel_models:
        trained = filter(training.is_trainable, weights_of(model))
        if any(identity_of(p) not in saved for p in trained if 0 not in local_shard(p).shape):
            raise OnwardError(
                f"The {type(model).__name__} given to `parallel` is not tracked, so a resume "
                "would start it from scratch. Add `run.track(model=model)` before the loop."
            )
    synced = {id(p) for model in context.parallel_models for p in weights_of(model)}
    for name, tracked in objects.items() if world.is_distributed() or context.exact else ():
        optimized = (p for each in members(tracked.obj, "optimizer") for p in weights_of(each))
        if any(training.is_trainable(p) and id(p) not in synced for p in optimized):
            raise OnwardError(
                f"`{name}` trains parameters that are in no parallel model, so each rank would "
                "train its own. Put them in a module, and pass that to `run.parallel`. If the "
                "script exchanges the gradients itself, or the ranks differ on purpose, write "
                "`run.parallel(model, sync=False)`."
            )
