"""The protocols for gradient sync."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol

from onward.backends.protocol.meshes import Subgroup
from onward.backends.protocol.tensors import Tensor


class Reducer(Protocol):
    """Averages one model's gradients over the ranks while a backward pass runs."""

    def arm(self, loss: Tensor, accumulated: bool) -> Tensor:
        """Return a loss of the same value, whose backward pass averages the model's gradients.

        All ranks must call, and then run that backward pass, even if a rank's `loss` does not
        depend on the model. Other backward passes exchange nothing. `accumulated` says that such
        passes have left gradients, and those are averaged too.
        """


class Wrapper(Protocol):
    """A DDP wrapper that the script has made itself. Two for the same wrapper are equal."""

    WORKS_IN_MICRO_BATCHES: ClassVar[bool]  # Whether it averages there until it is switched off.

    def ranks(self) -> list[int]:
        """Those over which it averages."""

    def prepare(self) -> None:
        """Let it average the gradients, in an order that a resume repeats. All ranks must call.

        It no longer sends the buffers, which would hang an evaluation with uneven batches.
        """

    def in_micro_batches(self, inside: bool) -> None:
        """Say that a loop over micro-batches begins or ends, in which `switch_off` may come."""

    def switch_off(self) -> None:
        """Make it exchange nothing from now on, not even for a forward pass that has been made."""

    def is_exchanging(self) -> bool:
        """Whether it is on, and the script is outside its `no_sync`."""

    def no_sync(self) -> AbstractContextManager[Any]:
        """Exchange nothing for the forward passes in the block."""


class Sync(Protocol):
    """The framework's own data parallelism."""

    def reached(self, loss: Tensor) -> set[int] | None:
        """The `id` of each parameter that `loss` depends on. None if the framework cannot tell."""

    def gradients_are_on(self) -> bool:
        """False under `no_grad`."""

    def on_gradient(self, parameter: Tensor, hook: Callable[[], None]) -> Callable[[], None]:
        """Call `hook` when a backward pass reaches the parameter, even if that is frozen now.

        Returns:
            A function that removes the hook.
        """

    def after_this_backward(self, callback: Callable[[], None]) -> None:
        """From within a backward pass, ask for a call once all its gradients are there."""

    def wrappers(self, model: Any) -> list[Wrapper]:
        """The script's own DDP wrappers in or around the model."""

    def is_sharded(self, model: Any) -> bool:
        """Whether each rank holds a part of the model, which then syncs its own gradients."""

    def reducer(self, model: Any, group: Subgroup | None = None) -> Reducer:
        """Make a reducer for the parameters that are trainable now.

        It averages over the `group`, or else over all ranks, and all of those must call.
        """
