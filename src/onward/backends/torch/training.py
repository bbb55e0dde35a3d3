"""The `Training` protocol for PyTorch."""

import bisect
import copy
import types
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from onward.backends.protocol import Kind
from onward.backends.torch import learning_rates, optimizers, tensors

DECAY_KEYS: tuple[str, ...] = ("weight_decay",)

_WRAPPERS = (DistributedDataParallel, nn.DataParallel)
_KINDS: tuple[tuple[type, Kind], ...] = (
    (nn.Module, "model"),
    (torch.optim.Optimizer, "optimizer"),
    (torch.optim.lr_scheduler.LRScheduler, "scheduler"),
    (torch.Generator, "generator"),
)
# What torchmetrics accumulates outside the states that a metric declares.
_METRIC_ATTRIBUTES = ("_update_count", "_num_vals_seen", "min_val", "max_val")
# Which metrics of a collection share their states. It finds that out at its first update.
_COLLECTION_ATTRIBUTES = ("_groups", "_groups_checked", "_state_is_copy")


def kind(obj: Any) -> Kind | None:
    found = next((name for base, name in _KINDS if isinstance(obj, base)), None)
    return found or ("optimizer" if optimizers.is_wrapper(obj) else None)


def bare(model: Any) -> Any:
    """The model inside any wrappers from DDP, `DataParallel` or `torch.compile`."""
    while isinstance(model, _WRAPPERS) or "_orig_mod" in model._modules:
        model = model.module if isinstance(model, _WRAPPERS) else model._orig_mod
    return model


def _plain(key: str) -> str:
    return key.replace("_orig_mod.", "")  # From `torch.compile` on a part of the model.


def state(obj: Any) -> dict[Any, Any]:
    if isinstance(obj, nn.Module):
        return {_plain(key): value for key, value in bare(obj).state_dict().items()}
    if kind(obj) == "optimizer":
        return optimizers.state(obj)
    return {"state": obj.get_state()} if kind(obj) == "generator" else dict(obj.state_dict())


def load(obj: Any, state: dict[Any, Any]) -> None:
    if isinstance(obj, nn.Module):
        whole = bare(obj).state_dict()  # This dict also carries the layers' version numbers.
        whole.update({key: state[_plain(key)] for key in whole if _plain(key) in state})
        bare(obj).load_state_dict(whole)
    elif isinstance(obj, torch.Generator):
        obj.set_state(state["state"])
    elif kind(obj) == "optimizer":
        optimizers.load(obj, state)
    else:
        obj.load_state_dict(state)


def parameters(model: nn.Module) -> dict[str, Tensor]:
    return {_plain(name): p for name, p in bare(model).named_parameters(remove_duplicate=False)}


def layers(model: nn.Module) -> dict[str, nn.Module]:
    # A compiled wrapper and the layer inside it share one mode, and here they share one name.
    return {_plain(f"{name}.")[:-1]: layer for name, layer in bare(model).named_modules()}


def buffers(model: nn.Module) -> list[Tensor]:
    """Expanded buffers are left out: they cannot be written to, so they cannot have changed."""
    return [
        buffer
        for layer in model.modules()
        for name, buffer in layer._buffers.items()
        if buffer is not None and name not in layer._non_persistent_buffers_set
        if torch.nn.parameter.is_lazy(buffer)
        or not tensors.is_dense(buffer)
        or 0 not in buffer.stride()
    ]


def statistics(model: nn.Module) -> list[Tensor]:
    """Found by their names, since fused and third-party layers do not share torch's base class."""
    return [
        buffer
        for layer in model.modules()
        for name, buffer in layer._buffers.items()
        if buffer is not None and name in ("running_mean", "running_var", "num_batches_tracked")
    ]


def buffers_of_layer(layer: nn.Module) -> dict[str, tuple[Tensor | None, bool]]:
    left_out = layer._non_persistent_buffers_set
    return {name: (buffer, name not in left_out) for name, buffer in layer._buffers.items()}


def set_buffer(layer: nn.Module, name: str, buffer: Tensor | None, persistent: bool) -> None:
    vars(layer).pop(name, None)  # A plain attribute would hide the buffer.
    layer._buffers[name] = buffer
    left_out = layer._non_persistent_buffers_set
    left_out.discard(name) if persistent else left_out.add(name)


def remove_buffer(layer: nn.Module, name: str) -> None:
    delattr(layer, name)


def metric_state(layer: nn.Module) -> dict[str, Any]:
    """Metrics are known by their attributes, so that torchmetrics need not be imported."""
    attributes = vars(layer)
    if "_defaults" in attributes and "_update_count" in attributes:
        names = [*attributes["_defaults"], *filter(attributes.__contains__, _METRIC_ATTRIBUTES)]
    elif "_groups_checked" in attributes:
        names = list(filter(attributes.__contains__, _COLLECTION_ATTRIBUTES))
    else:
        return {}
    return {name: getattr(layer, name) for name in names}


def load_metric(layer: nn.Module, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(layer, name, value)
    if "_computed" in vars(layer):  # Otherwise `compute` would return its last result.
        vars(layer)["_computed"] = None


def inner_optimizers(optimizer: Any) -> list[Any]:
    return optimizers.inner(optimizer)


def scheduler_in(optimizer: Any) -> None:
    return None


def detached_scheduler(scheduler: Any) -> Any:
    optimizer = scheduler.optimizer
    groups = [{k: x for k, x in each.items() if k != "params"} for each in optimizer.param_groups]
    stand_in = types.SimpleNamespace(param_groups=copy.deepcopy(groups), step=None)
    return copy.deepcopy(scheduler, {id(optimizer): stand_in})


def step_again(scheduler: Any) -> None:
    _count_back(scheduler)
    with warnings.catch_warnings(action="ignore"):  # They are about the order of the calls.
        scheduler.step()


def _count_back(scheduler: Any) -> None:
    inner = getattr(scheduler, "_schedulers", [])
    if hasattr(scheduler, "_milestones"):  # Of a sequence, only one is stepped.
        active = bisect.bisect(scheduler._milestones, scheduler.last_epoch)
        inner = inner[active : active + 1]
    for each in inner:
        _count_back(each)
    for name in vars(scheduler).keys() & {"last_epoch", "_step_count"}:
        vars(scheduler)[name] -= 1


def optimized(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return optimizers.parameters(optimizer)


def is_trainable(x: Tensor) -> bool:
    return x.requires_grad


def set_trainable(parameter: Tensor, trainable: bool) -> None:
    parameter.requires_grad_(trainable)


def gradient(parameter: Tensor) -> Tensor | None:
    return parameter.grad


def new_gradient(parameter: Tensor) -> Tensor:
    return torch.empty_like(parameter, dtype=getattr(parameter, "grad_dtype", None))


def set_gradient(parameter: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None and gradient is not parameter.grad and not parameter.is_contiguous():
        gradient = new_gradient(parameter).copy_(gradient)  # Fused optimizers need its layout.
    parameter.grad = gradient


def sparse_parts(gradient: Tensor) -> dict[str, Any]:
    parts = {"indices": gradient._indices(), "values": gradient._values()}
    return {**parts, "is_coalesced": gradient.is_coalesced()}


def set_sparse_gradient(parameter: Tensor, parts: dict[str, Any]) -> None:
    gradient = tensors.from_parts({**parts, "layout": "coo", "shape": parameter.shape})
    parameter.grad = gradient.to(parameter.device, copy=True)


@contextmanager
def evaluating(models: Sequence[nn.Module]) -> Iterator[None]:
    modes = [(layer, layer.training) for model in models for layer in model.modules()]
    try:
        for model in models:
            model.eval()
        with torch.no_grad():
            yield
    finally:
        for layer, training in modes:  # Parents first, since `train` also sets the children.
            if layer.training != training:
                layer.train(training)
            if reshard := getattr(layer, "reshard", None):  # FSDP would wait for a backward pass.
                reshard()


def rates(optimizer: torch.optim.Optimizer) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    holders = [optimizer, *optimizers.inner(optimizer)]
    defaults: dict[str, Any] = next((x.defaults for x in holders if hasattr(x, "defaults")), {})
    learning_rates.set_lr(optimizer.param_groups, defaults, lr)
