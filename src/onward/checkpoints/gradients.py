"""The gradients that a step leaves behind, which are saved with their optimizer.

A later step may add to them. A gradient that was zeroed must be restored too, because an optimizer
updates a parameter whose gradient is zero but skips a parameter that has no gradient.
"""

from typing import Any

from onward import backends
from onward.checkpoints import shards

# Stored keys in an optimizer's state. A parameter is known by its number in the optimizer.
_PRESENT = "onward.with_gradient"  # The parameters that have a gradient.
_VALUES = "onward.gradients"  # The gradients that are not all zero.


def left_in(optimizer: Any) -> dict[str, Any]:
    """The gradients, as entries to add to the optimizer's state. Zeroed ones take no room."""
    backend: Any = backends.owner_of(optimizer)
    training, present, values = backend.training, [], {}
    for number, gradient in enumerate(map(training.gradient, training.optimized(optimizer))):
        if gradient is None:
            continue
        if not backend.tensors.is_dense(gradient):
            values[number] = training.sparse_parts(gradient)
        # Every rank must store its shard of a gradient, even if that shard is all zero.
        elif shards.is_sharded(gradient) or (gradient != 0).any():
            values[number] = gradient
        present.append(number)
    return {_PRESENT: present, **({_VALUES: values} if values else {})}


def put_back(optimizer: Any, state: dict[str, Any]) -> None:
    """Restore the gradients that `left_in` saved, and remove their entries from `state`."""
    backend: Any = backends.owner_of(optimizer)
    ops, training = backend.tensors, backend.training
    present, values = set(state.pop(_PRESENT)), state.pop(_VALUES, {})
    for number, parameter in enumerate(training.optimized(optimizer)):
        gradient, saved = None, values.get(number)
        if isinstance(saved, dict):
            training.set_sparse_gradient(parameter, saved)
            continue
        if number in present:
            # Reuse the existing gradient, which the script may have made a view of a buffer.
            gradient = training.gradient(parameter)
            if gradient is None or not ops.is_dense(gradient):
                gradient = training.new_gradient(parameter)
            gradient.zero_()
            if saved is not None and shards.is_sharded(parameter):
                gradient = shards.fitted(saved, parameter)
            elif saved is not None:
                is_sharded = isinstance(saved, shards.ShardedTensor)
                ops.assign([gradient], [shards.fitted(saved, parameter) if is_sharded else saved])
        training.set_gradient(parameter, gradient)


def renumbered(states: list[dict[str, Any]], sources: list[tuple[int, int]]) -> dict[str, Any]:
    """The entries for an optimizer whose parameters have these states and numbers in them."""
    present = [set(state[_PRESENT]) for state in states]
    found = {n: states[stage].get(_VALUES, {}).get(old) for n, (stage, old) in enumerate(sources)}
    return {
        _PRESENT: [n for n, (stage, old) in enumerate(sources) if old in present[stage]],
        _VALUES: {n: saved for n, saved in found.items() if saved is not None},
    }


def clear_newcomers(optimizers: list[Any], earlier: list[Any]) -> list[Any]:
    """Drop the gradient of each parameter that was not among the `earlier` loop's parameters.

    No optimizer has cleared or saved such a gradient. It is a sum over the steps since the last
    resume, so keeping it would make the result depend on when the run was resumed.

    Returns:
        The parameters of all the `optimizers`, to pass as `earlier` when the next loop begins.
    """
    known, found = set(map(id, earlier)), []
    for optimizer in optimizers:
        backend: Any = backends.owner_of(optimizer)
        found += (parameters := backend.training.optimized(optimizer))
        for parameter in (p for p in parameters if earlier and id(p) not in known):
            backend.training.set_gradient(parameter, None)
    return found
