"""Checking that the tracked and the parallel objects make one model on all ranks."""

from collections.abc import Mapping

from onward.checkpoints.shards import own_part
from onward.checkpoints.tracked import Tracked, identity_of, members, weights_of
from onward.dist import collectives, world
from onward.errors import OnwardError
from onward.run.context import Context


def check_parallel(context: Context, objects: Mapping[str, Tracked]) -> None:
    if context.backend is None or context.replicas is None:
        return
    training, ops = context.backend.training, context.backend.tensors
    held = [tracked.obj for tracked in objects.values()]
    for model in members(held, "model"):
        if context.backend.sync.take_over(model):  # The user's own DDP.
            context.replicas.add(model)
    tensors = (x for tracked in objects.values() for x in tracked.flat()[1].values())
    stored = {ops.identity(x) for x in tensors if ops.is_tensor(x)}
    for model in context.models:
        trained = filter(training.is_trainable, weights_of(model))
        if any(identity_of(p) not in stored for p in trained if 0 not in own_part(p).shape):
            raise OnwardError(
                f"The {type(model).__name__} given to `parallel` is not tracked, so a resume "
                "would start it from scratch. Add `run.track(model=model)` before the loop."
            )
    synced = {id(p) for model in context.models for p in weights_of(model)}
    for name, tracked in objects.items() if world.is_distributed() or context.exact else ():
        optimized = (p for each in members(tracked.obj, "optimizer") for p in weights_of(each))
        if any(training.is_trainable(p) and id(p) not in synced for p in optimized):
            raise OnwardError(
                f"`{name}` trains parameters that are in no parallel model, so each rank would "
                "train its own. Put them in a module, and pass that to `run.parallel`."
            )


def check_rates(context: Context, objects: Mapping[str, Tracked]) -> None:
    """Equal gradients give equal weights only at equal rates. All ranks must call."""
    if context.backend is None or not context.models or not world.is_distributed():
        return
    rates = context.backend.training.rates
    own = {
        name: [rates(optimizer) for optimizer in members(tracked.obj, "optimizer")]
        for name, tracked in objects.items()
    }
    first, *others = collectives.gather(own)
    for rank, theirs in enumerate(others, 1):
        for name in (name for name in first if repr(first[name]) != repr(theirs.get(name))):
            raise OnwardError(
                f"`{name}` has the learning rates {first[name]} on rank 0 and {theirs.get(name)} "
                f"on rank {rank}, so their weights have parted, and no checkpoint is made of them. "
                "Step a scheduler on all ranks, and with one value, such as `dist.mean(loss)`."
            )
