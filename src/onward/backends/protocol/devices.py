"""The protocol for devices."""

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

    def be_deterministic(self, device: Any) -> AbstractContextManager[None]:
        """Use deterministic kernels, and a thread count that does not depend on the launcher.

        The framework's earlier settings come back when the block ends.
        """

    def environment(self, device: Any) -> dict[str, Any]:
        """What the bits of a result depend on, as JSON values.

        The framework's version is under the framework's name, and the hardware is under "device".
        """
