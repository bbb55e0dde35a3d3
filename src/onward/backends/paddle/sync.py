"""The `Sync` protocol for Paddle."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import paddle

from onward.backends.paddle.training import bare, gradient, is_trainable
from onward.backends.protocol import Subgroup, Tensor, Wrapper


def reached(loss: Tensor) -> set[int] | None:
    return None


@dataclasses.dataclass(frozen=True)
class _Wrapper:
    WORKS_IN_MICRO_BATCHES: ClassVar[bool] = False
    _parallel: Any

    def ranks(self) -> list[int]:
        group = getattr(self._parallel, "group", None)
        return list(group.ranks if group else range(paddle.distributed.get_world_size()))

    def prepare(self) -> None:
        """It sends no buffers, and keeps its groups of gradients as they are."""

    def in_micro_batches(self, inside: bool) -> None:
        """Paddle cannot take back a forward pass that expects an exchange, so it is off inside."""
        self._parallel.grad_need_sync = not inside

    def switch_off(self) -> None:
        self._parallel.grad_need_sync = False

    def is_exchanging(self) -> bool:
        return bool(self._parallel.grad_need_sync)

    def no_sync(self) -> AbstractContextManager[Any]:
        block: AbstractContextManager[Any] = self._parallel.no_sync()
        return block


def gradients_are_on() -> bool:
    return bool(paddle.is_grad_enabled())


def on_gradient(parameter: Tensor, hook: Callable[[], None]) -> Callable[[], None]:
    was_frozen, parameter.stop_gradient = parameter.stop_gradient, False
    remove: Callable[[], None] = parameter.register_hook(lambda _: hook()).remove
    parameter.stop_gradient = was_frozen
    return remove


def after_this_backward(callback: Callable[[], None]) -> None:
    paddle.base.core.eager._add_backward_final_hook(callback)


def wrappers(model: Any) -> list[Wrapper]:
    layers = model.sublayers(include_self=True)
    return [_Wrapper(layer) for layer in layers if isinstance(layer, paddle.DataParallel)]


def is_sharded(model: Any) -> bool:
    return False


class _Holder(paddle.nn.Layer):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        # The reducer acts only once a gradient arrives, and the loss may not reach the model.
        zero = paddle.nn.initializer.Constant(0.0)
        self.anchor = self.create_parameter([1], dtype="float32", default_initializer=zero)

    def forward(self, loss: Tensor) -> Tensor:
        return loss + self.anchor.sum() * 0


class _Reducer:
    """`DataParallel` around the loss, so that the model stays as it is."""

    # Every wrapper is kept for the life of the process. Its hooks cannot be removed, and they would
    # crash if it were freed.
    _all: ClassVar[list[Any]] = []

    def __init__(self, model: Any) -> None:
        self._parallel = paddle.DataParallel(_Holder(bare(model)), find_unused_parameters=True)
        self._all.append(self._parallel)

    def arm(self, loss: Tensor, accumulated: bool) -> Tensor:
        # Paddle treats a parameter as unused unless this pass reaches it, even if an earlier pass
        # left a gradient. So make the loss reach each such parameter.
        for parameter in self._parallel.parameters() if accumulated else ():
            if is_trainable(parameter) and gradient(parameter) is not None:
                loss = loss + parameter.sum().astype(loss.dtype) * 0
        return self._parallel(loss)


def reducer(model: Any, group: Subgroup | None = None) -> _Reducer:
    return _Reducer(model)
