"""The gradients that a step leaves behind, which are saved with their optimizer.

A later step may add to them. Even one that was zeroed counts, since an optimizer moves a parameter
whose gradient is zero and skips one that has none.
"""

from typing import Any

from onward import backends
from onward.checkpoints import shards

_PRESENT, _VALUES = "onward.with_gradient", "onward.gradients"


def left_in(optimizer: Any) -> dict[str, Any]:
    """Entries for the optimizer's state. Zeros take no room."""
    backend: Any = backends.owner_of(optimizer)
    training, present, values = backend.training, [], {}
    for number, gradient in enumerate(map(training.gradient, training.optimized(optimizer))):
        if gradient is None:
            continue
        if not backend.tensors.is_dense(gradient):
            values[number] = training.sparse_parts(gradient)
        # All ranks must store the same shards, whatever their own holds.
        elif shards.is_sharded(gradient) or (gradient != 0).any():
            values[number] = gradient
        present.append(number)
    return {_PRESENT: present, **({_VALUES: values} if values else {})}


def put_back(optimizer: Any, state: dict[str, Any]) -> None:
    """Takes its entries out of `state`."""
    backend: Any = backends.owner_of(optimizer)
    ops, training = backend.tensors, backend.training
    present, values = set(state.pop(_PRESENT)), state.pop(_VALUES, {})
    for number, parameter in enumerate(training.optimized(optimizer)):
        gradient, saved = None, values.get(number)
        if isinstance(saved, dict):
            training.set_sparse_gradient(parameter, saved)
            continue
        if number in present:
            # In place if it can be, since the script may have made it a view of its own buffer.
            gradient = training.gradient(parameter)
            if gradient is None or not ops.is_dense(gradient):
                gradient = training.new_gradient(parameter)
            gradient.zero_()
            if saved is not None:
                whole = not isinstance(saved, shards.ShardedTensor) and not shards.is_sharded(
                    parameter
                )
                ops.assign([gradient], [saved if whole else shards.fitted(saved, parameter)])
        training.set_gradient(parameter, gradient)


def clear_newcomers(optimizers: list[Any], earlier: list[Any]) -> list[Any]:
    """Gives the optimizers' parameters. Those not among the `earlier` ones lose their gradient.

    No optimizer has cleared or saved it, so it is a sum over the steps since the last resume.
    """
    known, found = set(map(id, earlier)), []
    for optimizer in optimizers:
        backend: Any = backends.owner_of(optimizer)
        found += (own := backend.training.optimized(optimizer))
        for parameter in (p for p in own if earlier and id(p) not in known):
            backend.training.set_gradient(parameter, None)
    return found
