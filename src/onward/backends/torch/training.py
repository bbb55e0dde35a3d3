"""The `Training` protocol for PyTorch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from onward.backends.protocol import Kind
from onward.errors import OnwardError

DECAY_KEYS: tuple[str, ...] = ("weight_decay",)

_WRAPPERS = (DistributedDataParallel, nn.DataParallel)
_KINDS: tuple[tuple[type, Kind], ...] = (
    (nn.Module, "model"),
    (torch.optim.Optimizer, "optimizer"),
    (torch.optim.lr_scheduler.LRScheduler, "scheduler"),
    (torch.Generator, "generator"),
)


def kind(obj: Any) -> Kind | None:
    return next((name for base, name in _KINDS if isinstance(obj, base)), None)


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
    return {"state": obj.get_state()} if kind(obj) == "generator" else dict(obj.state_dict())


def load(obj: Any, state: dict[Any, Any]) -> None:
    if isinstance(obj, nn.Module):
        whole = bare(obj).state_dict()  # This dict also carries the layers' version numbers.
        whole.update({key: state[_plain(key)] for key in whole if _plain(key) in state})
        bare(obj).load_state_dict(whole)
    elif isinstance(obj, torch.Generator):
        obj.set_state(state["state"])
    elif isinstance(obj, torch.optim.Optimizer):
        groups = list(obj.param_groups)
        obj.load_state_dict(state)
        _keep_groups(obj, groups)
        _keep_formats(obj, state)
    else:
        obj.load_state_dict(state)


def _keep_groups(optimizer: torch.optim.Optimizer, held: list[dict[str, Any]]) -> None:
    """Put the loaded values into the `held` groups, which the optimizer had before loading.

    Loading makes new dicts, but the script may still refer to an old group, or to its `lr` tensor.
    """
    for number, (old, new) in enumerate(zip(held, optimizer.param_groups, strict=False)):
        values = dict(new)
        if isinstance(old.get("lr"), Tensor) and isinstance(new.get("lr"), Tensor):
            values["lr"] = old["lr"].fill_(new["lr"].item())
        old.clear()
        old.update(values)
        optimizer.param_groups[number] = old


def _keep_formats(optimizer: torch.optim.Optimizer, state: dict[Any, Any]) -> None:
    """Give each loaded moment its saved type, and its parameter's memory layout.

    torch rounds moments to their parameter's type when it loads them, and a stored tensor has lost
    a layout such as `channels_last`.
    """
    numbers = [number for group in state.get("param_groups", ()) for number in group["params"]]
    for number, parameter in zip(numbers, optimized(optimizer), strict=False):
        for name, saved in state["state"].get(number, {}).items():
            loaded = optimizer.state[parameter].get(name)
            if not isinstance(saved, Tensor) or not isinstance(loaded, Tensor):
                continue
            strided = saved.shape == parameter.shape and not parameter.is_contiguous()
            if strided or loaded.dtype != saved.dtype:
                like = parameter if strided else loaded
                optimizer.state[parameter][name] = torch.empty_like(like, dtype=saved.dtype).copy_(
                    saved
                )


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
        if torch.nn.parameter.is_lazy(buffer) or buffer.is_sparse or 0 not in buffer.stride()
    ]


def statistics(model: nn.Module) -> list[Tensor]:
    """Found by their names, since fused and third-party layers do not share torch's base class."""
    return [
        buffer
        for layer in model.modules()
        for name, buffer in layer._buffers.items()
        if buffer is not None and name in ("running_mean", "running_var", "num_batches_tracked")
    ]


def optimized(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gradients_enabled() -> bool:
    return torch.is_grad_enabled()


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
    # Checked, since indices out of range would write outside the parameter.
    gradient = torch.sparse_coo_tensor(**parts, size=parameter.shape, check_invariants=True)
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
    groups = optimizer.param_groups
    # Each group's first rate is kept in the group. The ratios between the groups then survive a
    # rate of 0, and they are saved with the optimizer.
    for group in groups:
        if "base_lr" not in group:
            group["base_lr"] = float(group.get("initial_lr", group["lr"]))
    bases = [group["base_lr"] for group in groups]
    if "reference_lr" not in groups[0]:  # Once, since a rate that is a tensor is changed in place.
        default = float(optimizer.defaults.get("lr", 0))
        if "lr" in optimizer.defaults and not default and default in bases and any(bases):
            raise OnwardError(
                f"The optimizer was made with a rate of 0, and its groups have {bases}, so they "
                "have no ratios to keep. Make it with the schedule's peak rate."
            )
        groups[0]["reference_lr"] = (
            default if default and default in bases else next(filter(None, bases), 0)
        )
    reference = groups[0]["reference_lr"]
    for group, base in zip(groups, bases, strict=True):
        rate = lr if base == reference or not reference else lr * (base / reference)
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate
