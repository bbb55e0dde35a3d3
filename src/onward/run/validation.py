"""Checking that the tracked and the parallel objects make one model on all ranks."""

from collections.abc import Mapping

from onward.checkpoints.kinds import identity_of, members, weights_of
from onward.checkpoints.shards import local_shard
from onward.checkpoints.tracked import Tracked
from onward.dist import collectives, world
from onward.errors import OnwardError
from onward.run.context import Context


def check_parallel(context: Context, objects: Mapping[str, Tracked]) -> None:
    """Before a loop: every parallel model is tracked, and every trained parameter is synced."""
    if context.backend is None or context.replicas is None:
        return
    training, ops = context.backend.training, context.backend.tensors
    for model in members([tracked.obj for tracked in objects.values()], "model"):
        if context.backend.sync.take_over(model):  # The script has wrapped it in DDP itself.
            context.replicas.add(model)
    tensors = (x for tracked in objects.values() for x in tracked.flat()[1].values())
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
                "train its own. Put them in a module, and pass that to `run.parallel`."
            )


def check_rates(context: Context, objects: Mapping[str, Tracked]) -> None:
    """Equal gradients give equal weights only at equal rates. All ranks must call."""
    if context.backend is None or not context.parallel_models or not world.is_distributed():
        return
    rates = context.backend.training.rates
    local = {
        name: [rates(optimizer) for optimizer in members(tracked.obj, "optimizer")]
        for name, tracked in objects.items()
    }
    first, *others = collectives.gather(local)
    for rank, other in enumerate(others, 1):
        for name in (name for name in first if repr(first[name]) != repr(other.get(name))):
            raise OnwardError(
                f"`{name}` has the learning rates {first[name]} on rank 0 and {other.get(name)} "
                f"on rank {rank}, so their weights have parted, and no checkpoint is made of them. "
                "Step a scheduler on all ranks, and with one value, such as `dist.mean(loss)`."
            )
