"""The protocol for devices."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol


class Devices(Protocol):
    """The device that a rank computes on."""

    def select_device(self, wanted: str | None, local_rank: int) -> Any:
        """Make this rank's device the current one, and return it.

        `wanted` is the `device` setting, such as "cpu", "gpu" or "0,1". None takes a GPU if there
        is one.

        Raises:
            OnwardError: If a GPU is wanted and there is none for this rank.
        """

    def is_accelerator(self, device: Any) -> bool:
        """Whether a device that `select_device` returned is something other than the CPU."""

    def place(self, model: Any, device: Any) -> None:
        """Move the model's parameters and buffers to `device`, in place."""

    def peak_memory(self, device: Any) -> int:
        """The most bytes that tensors have taken on an accelerator. It is 0 if that is unknown."""

    def fixed_threads(self) -> AbstractContextManager[None]:
        """Use a thread count that does not depend on the launcher, until the block ends."""

    def deterministic_kernels(
        self, device: Any, strict: bool, overrule: bool, report: Callable[[str], None]
    ) -> AbstractContextManager[None]:
        """Use deterministic kernels wherever there are any, until the block ends.

        Args:
            device: What `select_device` returned.
            strict: Whether an operation that has no such kernel is an error.
            overrule: Whether to change flags that the script has set itself.
            report: Called with the name of an operation that ran without such a kernel, if the
                framework tells.
        """

    def is_deterministic(self, device: Any) -> bool:
        """Whether the framework's flags, as they are now, make it repeat its results."""

    def environment(self, device: Any) -> dict[str, Any]:
        """What the bits of a result depend on, as JSON values.

        The framework's version is under the framework's name, and the hardware is under "device".
        """
