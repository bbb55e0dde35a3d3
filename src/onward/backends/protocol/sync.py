"""The protocols for gradient sync."""

from typing import Any, Protocol

from onward.backends.protocol.tensors import Tensor


class Reducer(Protocol):
    """Averages one model's gradients over the ranks while a backward pass runs."""

    def arm(self, loss: Tensor, accumulated: bool) -> Tensor:
        """Return a loss of the same value, whose backward pass averages the model's gradients.

        All ranks must call, and then run that backward pass, even if a rank's `loss` does not
        depend on the model. Other backward passes exchange nothing. `accumulated` says that such
        passes have left gradients, and those are averaged too.
        """


class Sync(Protocol):
    """The framework's own data parallelism."""

    def reached(self, loss: Tensor) -> set[int] | None:
        """The `id` of each parameter that `loss` depends on. None if the framework cannot tell."""

    def take_over(self, model: Any) -> bool:
        """Switch off the gradient sync of the script's own DDP wrappers in or around the model.

        Returns whether there were any.
        """

    def is_sharded(self, model: Any) -> bool:
        """Whether each rank holds a part of the model, which then syncs its own gradients."""

    def reducer(self, model: Any) -> Reducer:
        """Make a reducer for the parameters that are trainable now. All ranks must call."""
