"""Initial weights that do not depend on how a model is spread over the ranks."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from onward.backends.torch import dtensors

_aten = torch.ops.aten
_FILLS = (_aten.normal_.default, _aten.uniform_.default, _aten.bernoulli_.float)
_MAKES = (_aten.rand_like.default, _aten.randn_like.default)
_UNWRITTEN = 0xA5  # Each byte of a tensor that has memory and no values yet.


@contextmanager
def whole_draws() -> Iterator[None]:
    """On the CPU, torch would give all shards the same values, since the ranks share a seed."""
    from torch.distributed.tensor import DTensor

    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers
    added = [operation for operation in (*_FILLS, *_MAKES) if operation not in handlers]
    handlers.update(dict.fromkeys(added, _draw_whole))
    try:
        yield
    finally:
        for operation in added:
            handlers.pop(operation, None)


def _draw_whole(operation: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    x, shard = arguments[0], dtensors.shard(arguments[0])
    assert shard is not None
    drawn = operation(shard.values.new_empty(x.shape), *arguments[1:], **keywords)
    for axis, runs in enumerate(shard.region):
        pieces = [drawn.narrow(axis, start, length) for start, length in runs]
        drawn = torch.cat(pieces, axis) if pieces[1:] else pieces[0]
    if operation in _MAKES:
        return dtensors.sharded_like(drawn.clone(), x)
    shard.values.copy_(drawn)
    return x


def _tensors(layer: nn.Module, *, recurse: bool) -> Iterator[tuple[str, Tensor]]:
    return itertools.chain(
        layer.named_parameters(recurse=recurse), layer.named_buffers("", recurse)
    )


def _bytes_of(x: Tensor) -> Tensor:
    shard = dtensors.shard(x)
    return (shard.values if shard else x.detach()).reshape(-1).view(torch.uint8)


def materialize(model: nn.Module, device: torch.device, seed: Callable[[str], None]) -> str | None:
    empty = [
        (name, layer)
        for name, layer in _children_first(model, "")
        if any(x.is_meta for _, x in _tensors(layer, recurse=True))
        and not any(not x.is_meta for _, x in _tensors(layer, recurse=False))
    ]
    if not any(x.is_meta for _, x in _tensors(model, recurse=True)):
        return None
    is_all_empty = all(x.is_meta for x in model.parameters())
    _give_memory(model, device)
    methods = ["`reset_parameters`"]
    with whole_draws(), torch.no_grad():
        for name, layer in empty:
            seed(name)
            getattr(layer, "reset_parameters", getattr(layer, "_reset_parameters", list))()
        # These cover the whole model, so they would overwrite a part that came with values.
        own: Any = model
        if is_all_empty and hasattr(own, "init_weights"):
            seed(f"{empty[0][0]}/all")
            own.init_weights()
            methods.append("`init_weights`")
        elif is_all_empty and hasattr(own, "_init_weights"):
            for name, layer in empty:
                seed(f"{name}/again")
                own._init_weights(layer)
            methods.append("`_init_weights`")
    return " and then ".join(methods)


def _children_first(layer: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """As constructors initialise them. Wrappers add nothing to the names."""
    for key, child in layer.named_children():
        is_wrapped = key in ("_orig_mod", "_checkpoint_wrapped_module")
        yield from _children_first(child, name if is_wrapped else f"{name}.{key}")
    yield name, layer


def _give_memory(model: nn.Module, device: torch.device) -> None:
    """Not `to_empty`, which unties tied weights, and empties the tensors that have values."""

    def allocated(x: Tensor) -> Tensor:
        if not x.is_meta:
            return x
        made = torch.empty_like(x, device=device, memory_format=torch.contiguous_format)
        _bytes_of(made).fill_(_UNWRITTEN)
        return made

    swapped = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model._apply(allocated)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swapped)


def without_values(model: nn.Module) -> list[str]:
    """A tensor of a single byte could have that value by chance."""
    every = ((name, _bytes_of(x)) for name, x in _tensors(model, recurse=True))
    return [name for name, x in every if len(x) > 1 and bool((x[:64] == _UNWRITTEN).all())]
