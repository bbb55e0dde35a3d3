"""The protocol for the objects that train."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

from onward.backends.protocol.tensors import Tensor

Kind = Literal["model", "optimizer", "scheduler", "generator"]


class Training(Protocol):
    """Models, optimizers, schedulers and gradients."""

    DECAY_KEYS: tuple[str, ...]  # The keys under which a parameter group has its weight decay.

    def kind(self, obj: Any) -> Kind | None:
        """Which kind of this framework's objects `obj` is, or None if it is none of them.

        A wrapper that stands in for an optimizer is an "optimizer" too, whatever its class is.
        """

    def state(self, obj: Any) -> dict[Any, Any]:
        """The state of an object that has a `kind`. Its tensors are not copies.

        The keys are the same in every process: they have no prefixes from wrappers such as DDP,
        and no generated names. An optimizer's state has torch's layout, with "param_groups", and
        "state" by each parameter's position.
        """

    def load(self, obj: Any, state: dict[Any, Any]) -> None:
        """Restore what `state` gave, in place.

        A model copies the values, and `state` may have only some of its keys. Other objects may
        keep the tensors of `state`, so the caller must not use those again. An optimizer's
        tensors that exist already keep their memory, if their shapes and types are the saved ones.
        """

    def parameters(self, model: Any) -> dict[str, Tensor]:
        """The parameters, by their keys in `state`. A tied one is there under each of its names."""

    def layers(self, model: Any) -> dict[str, Any]:
        """The layers by name, parents first, beginning with the model itself under "".

        Each has `training`, `train()` and `eval()`.
        """

    def buffers(self, model: Any) -> list[Tensor]:
        """The saved tensors that are not parameters to train, such as batch norm's statistics."""

    def statistics(self, model: Any) -> list[Tensor]:
        """The running statistics and the counters of the model's normalisation layers."""

    def buffers_of_layer(self, layer: Any) -> dict[str, tuple[Tensor | None, bool]]:
        """Each buffer of this layer, not of its children, and whether `state` includes it."""

    def set_buffer(self, layer: Any, name: str, buffer: Tensor | None, persistent: bool) -> None:
        """Replace a layer's buffer or add one. If it is `persistent`, `state` includes it."""

    def remove_buffer(self, layer: Any, name: str) -> None:
        """Make a layer forget a buffer, as if it had never been registered."""

    def metric_state(self, layer: Any) -> dict[str, Any]:
        """What a layer has accumulated if it is a torchmetrics metric. Empty for other layers."""

    def load_metric(self, layer: Any, state: dict[str, Any]) -> None:
        """Restore what `metric_state` gave. The layer keeps the tensors of `state`."""

    def inner_optimizers(self, optimizer: Any) -> list[Any]:
        """The optimizers that this one wraps, at any depth, from the outermost."""

    def scheduler_in(self, optimizer: Any) -> Any:
        """The scheduler whose state is part of the optimizer's, or None."""

    def detached_scheduler(self, scheduler: Any) -> Any:
        """A copy of a scheduler, whose steps reach no real optimizer."""

    def step_again(self, scheduler: Any) -> None:
        """Move a scheduler's count back by one, and step it. Its rate is not moved back."""

    def optimized(self, optimizer: Any) -> list[Tensor]:
        """The parameters of all the optimizer's groups, in order."""

    def is_trainable(self, x: Tensor) -> bool:
        """Whether `x`, a parameter or a computed tensor, takes part in backward passes."""

    def set_trainable(self, parameter: Tensor, trainable: bool) -> None:
        """Unfreeze or freeze a parameter."""

    def gradient(self, parameter: Tensor) -> Tensor | None:
        """The parameter's gradient, which may be sparse, or None if it has none."""

    def new_gradient(self, parameter: Tensor) -> Tensor:
        """A new tensor with the shape, type and layout of the parameter's gradient.

        Its values are arbitrary.
        """

    def set_gradient(self, parameter: Tensor, gradient: Tensor | None) -> None:
        """Replace the gradient, or with None remove it. The next backward pass adds to it."""

    def sparse_parts(self, gradient: Tensor) -> dict[str, Any]:
        """A sparse gradient as dense tensors and plain values, which can be stored."""

    def set_sparse_gradient(self, parameter: Tensor, parts: dict[str, Any]) -> None:
        """Give the parameter the sparse gradient that `sparse_parts` took apart."""

    def evaluating(self, models: Sequence[Any]) -> AbstractContextManager[None]:
        """Use eval mode and record no gradients. Afterwards each layer has its old mode again."""

    def rates(self, optimizer: Any) -> list[float]:
        """The current learning rates: one for each group in torch, and the only one in Paddle."""

    def set_lr(self, optimizer: Any, lr: float) -> None:
        """Set the learning rate. A group that had half the optimizer's rate gets half of `lr`.

        Raises:
            OnwardError: If the optimizer was made in a way that does not allow it.
        """
