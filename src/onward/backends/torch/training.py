"""The `Training` protocol for PyTorch."""

import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from onward.backends.devices import gpu_number
from onward.backends.protocol import Kind
from onward.backends.torch import tensors
from onward.ground.errors import OnwardError

DECAY_KEYS: tuple[str, ...] = ("weight_decay",)

_WRAPPERS = (DistributedDataParallel, nn.DataParallel)
_KINDS: tuple[tuple[type, Kind], ...] = (
    (nn.Module, "model"),
    (torch.optim.Optimizer, "optimizer"),
    (torch.optim.lr_scheduler.LRScheduler, "scheduler"),
    (torch.Generator, "generator"),
)


def kind(thing: Any) -> Kind | None:
    return next((name for base, name in _KINDS if isinstance(thing, base)), None)


def _bare(model: Any) -> Any:
    while isinstance(model, _WRAPPERS) or "_orig_mod" in model._modules:
        model = model.module if isinstance(model, _WRAPPERS) else model._orig_mod
    return model


def _plain(key: str) -> str:
    return key.replace("_orig_mod.", "")  # From `torch.compile` on a part of the model.


def state(thing: Any) -> dict[Any, Any]:
    if isinstance(thing, nn.Module):
        return {_plain(key): value for key, value in _bare(thing).state_dict().items()}
    return {"state": thing.get_state()} if kind(thing) == "generator" else dict(thing.state_dict())


def load(thing: Any, state: dict[Any, Any]) -> None:
    if isinstance(thing, nn.Module):
        whole = _bare(thing).state_dict()  # It carries the layers' versions.
        whole.update({key: state[_plain(key)] for key in whole if _plain(key) in state})
        _bare(thing).load_state_dict(whole)
    elif isinstance(thing, torch.Generator):
        thing.set_state(state["state"])
    else:
        thing.load_state_dict(state)
        if isinstance(thing, torch.optim.Optimizer):
            _keep_formats(thing, state)


def _keep_formats(optimizer: torch.optim.Optimizer, state: dict[Any, Any]) -> None:
    """Loading rounds moments to their parameter's type, and storing forgets `channels_last`."""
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


def select_device(wanted: str | None, local_rank: int) -> torch.device:
    if wanted in ("cpu", "mps") or (wanted is None and not torch.cuda.is_available()):
        chosen = torch.device(wanted or "cpu")
    else:
        chosen = torch.device("cuda", gpu_number(wanted, local_rank, torch.cuda.device_count()))
        torch.cuda.set_device(chosen)
    tensors.use_generator_of(chosen)
    return chosen


def is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"


def place(model: nn.Module, device: torch.device) -> None:
    model.to(device)


def parameters(model: nn.Module) -> dict[str, Tensor]:
    return {_plain(name): p for name, p in _bare(model).named_parameters(remove_duplicate=False)}


def buffers(model: nn.Module) -> list[Tensor]:
    """Less expanded ones, which cannot be written to and so cannot have changed."""
    return [
        buffer
        for layer in model.modules()
        for name, buffer in layer._buffers.items()
        if buffer is not None and name not in layer._non_persistent_buffers_set
        if torch.nn.parameter.is_lazy(buffer) or buffer.is_sparse or 0 not in buffer.stride()
    ]


def optimized(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_trainable(x: Tensor) -> bool:
    return x.requires_grad


def gradient(parameter: Tensor) -> Tensor | None:
    return parameter.grad


def set_gradient(parameter: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None and not parameter.is_contiguous():  # Fused optimizers need its layout.
        gradient = torch.empty_like(parameter).copy_(gradient)
    parameter.grad = gradient


def reached(loss: Tensor) -> set[int] | None:
    found, seen = set(), set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable"):
                found.add(id(node.variable))
            waiting.extend(following for following, _ in node.next_functions)
    return found


def take_over(model: nn.Module) -> bool:
    wrappers = [layer for layer in model.modules() if isinstance(layer, DistributedDataParallel)]
    for wrapper in wrappers:
        if wrapper.process_group.size() != torch.distributed.get_world_size():
            raise OnwardError(
                "This model's DDP spans only some of the ranks. A run spans them all."
            )
        wrapper.require_backward_grad_sync = wrapper.require_forward_param_sync = False
        wrapper.static_graph = False
    return bool(wrappers)


def is_sharded(model: nn.Module) -> bool:
    if not any(hasattr(layer, "reshard") for layer in model.modules()):
        return False
    if not hasattr(model, "reshard") and not hasattr(_bare(model), "reshard"):
        raise OnwardError(
            "Only parts of this model are sharded. Call `fully_shard` on the whole too."
        )
    return True


@contextmanager
def be_deterministic(device: torch.device) -> Iterator[None]:
    threads, strict = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    tuning = torch.backends.cudnn.benchmark
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS") or 1))
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        if device.type == "cuda":
            torch.use_deterministic_algorithms(strict)
            torch.backends.cudnn.benchmark = tuning


class _Holder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        # DDP acts only once a gradient arrives, and on some rank the loss may not reach the model.
        first = next(p for p in model.parameters() if p.requires_grad)
        self.anchor = nn.ParameterList([nn.Parameter(first.new_zeros(())) for _ in range(2)])

    def forward(self, loss: Tensor) -> Tensor:
        anchored: Tensor = loss + self.anchor[0].real * 0
        return anchored


class _Reducer:
    """DDP around the loss instead of around the model.

    The model stays as it is, so it can be copied, compiled, and called through any of its methods
    any number of times.
    """

    def __init__(self, model: nn.Module) -> None:
        # Without `find_unused_parameters` DDP rebuilds its buckets after a process's first step,
        # so a resumed run on three or more ranks would add in another order.
        self._ddp = DistributedDataParallel(
            _Holder(_bare(model)),
            find_unused_parameters=True,
            init_sync=False,
            forward_sync_buffers=False,
        )

    def arm(self, loss: Tensor, accumulated: bool) -> Tensor:
        with torch.enable_grad():
            # With no parameter outside the loss's graph, DDP advises users to turn off what a
            # resume needs. With one that has no gradient, it waits for the GPU. So have one with.
            self._ddp.module.anchor[1].real.backward()
            armed: Tensor = self._ddp(loss)
        return armed


def reducer(model: nn.Module) -> _Reducer:
    return _Reducer(model)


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
            if reshard := getattr(layer, "reshard", None):  # FSDP leaves that to `backward`.
                reshard()


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    groups = optimizer.param_groups
    # Kept in the groups, so that the ratios outlive a rate of 0 and are saved with the optimizer.
    for group in groups:
        if "base_lr" not in group:
            group["base_lr"] = float(group.get("initial_lr", group["lr"]))
    bases = [group["base_lr"] for group in groups]
    if "reference_lr" not in groups[0]:  # Once, since a rate that is a tensor is changed in place.
        own = float(optimizer.defaults.get("lr", 0))
        groups[0]["reference_lr"] = own if own and own in bases else next(filter(None, bases), 0)
    reference = groups[0]["reference_lr"]
    for group, base in zip(groups, bases, strict=True):
        rate = lr if base == reference or not reference else lr * (base / reference)
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate


def environment(device: torch.device) -> dict[str, Any]:
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else processor
    return {"torch": str(torch.__version__), "threads": torch.get_num_threads(), "device": hardware}
