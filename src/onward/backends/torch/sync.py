"""The `Sync` protocol for PyTorch."""

import dataclasses
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from onward.backends.protocol import Subgroup, Wrapper
from onward.backends.torch.training import bare
from onward.errors import OnwardError

# The run syncs the buffers itself, so DDP must not. The option's name depends on torch's version.
_OPTIONS = inspect.signature(DistributedDataParallel).parameters
_NO_BUFFER_SYNC: dict[str, Any] = {
    "forward_sync_buffers" if "forward_sync_buffers" in _OPTIONS else "broadcast_buffers": False
}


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


@dataclasses.dataclass(frozen=True)
class _Wrapper:
    WORKS_IN_MICRO_BATCHES: ClassVar[bool] = True
    _ddp: Any

    def ranks(self) -> list[int]:
        return list(torch.distributed.get_process_group_ranks(self._ddp.process_group))

    def prepare(self) -> None:
        self._ddp.broadcast_buffers = False
        # Two ranks add in the same order whatever the buckets are.
        if self._ddp.process_group.size() > 2 and not (
            self._ddp.find_unused_parameters or self._ddp.static_graph
        ):
            self._settle_buckets()

    def _settle_buckets(self) -> None:
        """DDP rebuilds its buckets after a process's first backward pass, so make that pass now."""
        ddp = self._ddp
        is_sparse = any(getattr(layer, "sparse", None) is True for layer in ddp.modules())
        if ddp._has_rebuilt_buckets or is_sparse:
            return
        parameters = [p for p in ddp.parameters() if p.requires_grad]
        gradients = [None if p.grad is None else p.grad.clone() for p in parameters]
        with torch.enable_grad():
            ddp.reducer.prepare_for_forward()
            zero = torch.stack([p.flatten()[:1].real.sum().float() * 0 for p in parameters]).sum()
            ddp.reducer.prepare_for_backward([])
            zero.backward()
        ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient

    def in_micro_batches(self, inside: bool) -> None:
        """It can stay on, because `switch_off` also works after a forward pass."""

    def switch_off(self) -> None:
        ddp = self._ddp
        if ddp.require_backward_grad_sync:
            ddp.reducer._reset_state()
        ddp.require_backward_grad_sync = ddp.require_forward_param_sync = ddp.static_graph = False

    def is_exchanging(self) -> bool:
        return bool(self._ddp.require_backward_grad_sync)

    def no_sync(self) -> AbstractContextManager[Any]:
        block: AbstractContextManager[Any] = self._ddp.no_sync()
        return block


def gradients_are_on() -> bool:
    return torch.is_grad_enabled()


def on_gradient(parameter: Tensor, hook: Callable[[], None]) -> Callable[[], None]:
    if not (parameter.is_floating_point() or parameter.is_complex()):
        return lambda: None
    was_trainable, parameter.requires_grad = parameter.requires_grad, True
    remove: Callable[[], None] = parameter.register_post_accumulate_grad_hook(
        lambda _: hook()
    ).remove
    parameter.requires_grad = was_trainable
    return remove


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def wrappers(model: nn.Module) -> list[Wrapper]:
    found = [layer for layer in model.modules() if isinstance(layer, DistributedDataParallel)]
    return [_Wrapper(each) for each in found]


def is_sharded(model: nn.Module) -> bool:
    if not any(hasattr(layer, "reshard") for layer in model.modules()):
        return False
    if not hasattr(model, "reshard") and not hasattr(bare(model), "reshard"):
        raise OnwardError(
            "Only parts of this model are sharded. Call `fully_shard` on the whole model too."
        )
    if torch.__version__ < "2.13" and all(p.is_cpu for p in model.parameters()):
        raise OnwardError(
            "On the CPU, FSDP needs torch 2.13 or later: in 2.8 it adds the ranks' gradients up, "
            "where it should average them. Upgrade torch, or leave the model whole."
        )
    return True


class _Holder(nn.Module):
    """What DDP wraps: it holds the model's parameters, and its forward pass returns the loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        # DDP acts only once a gradient arrives, and a rank's loss may not reach the model. So the
        # first anchor is added to every loss. `_Reducer.arm` explains the second.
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

    def __init__(self, model: nn.Module, group: Any) -> None:
        # Without `find_unused_parameters` DDP rebuilds its buckets after a process's first step,
        # so a resumed run on three or more ranks would add in another order.
        self._ddp = DistributedDataParallel(
            _Holder(bare(model)),
            process_group=getattr(group, "process_group", None),
            find_unused_parameters=True,
            init_sync=False,
            **_NO_BUFFER_SYNC,
        )

    def arm(self, loss: Tensor, accumulated: bool) -> Tensor:
        with torch.enable_grad():
            # If the loss reaches every parameter, DDP warns users to turn off
            # `find_unused_parameters`, which a resume needs. If an unused parameter has no
            # gradient, DDP waits for the GPU. The second anchor is unused and has a gradient.
            self._ddp.module.anchor[1].real.backward()
            armed: Tensor = self._ddp(loss)
        return armed


def reducer(model: nn.Module, group: Subgroup | None = None) -> _Reducer:
    return _Reducer(model, group)
