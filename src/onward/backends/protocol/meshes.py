"""The protocols for models that are spread over a mesh of ranks. Only torch meets them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from onward.backends.protocol.tensors import Array, Tensor


class Subgroup(Protocol):
    """Some of the ranks, all of which must call. A `Group` is such a one of all ranks."""

    def all_reduce(self, array: Array) -> None:
        """Replace `array` with its sum over these ranks."""

    def broadcast_tensors(self, tensors: Sequence[Tensor], /) -> None:
        """Give the tensors the values of the first of these ranks."""

    def sum_tensor(self, x: Tensor) -> Tensor:
        """The sum of a contiguous tensor over these ranks. It may reuse `x`."""

    def gather_rows(self, rows: Tensor, local: Tensor) -> None:
        """Fill row N of `rows` with the `local` of the Nth of these ranks."""


class Meshes(Protocol):
    """The framework's own ways to spread a model."""

    def device_mesh(self, axes: Mapping[str, int], device: Any) -> Any:
        """The framework's mesh of all ranks, the last axis changing fastest. All must call."""

    def subgroup(self, partition: Sequence[Sequence[int]]) -> Subgroup:
        """Make a group of each of these sets of ranks, and return this rank's. All must call."""

    def ranks_of(self, x: Tensor) -> frozenset[int]:
        """The ranks that hold a sharded tensor together, this one among them."""

    def peers_of(self, model: Any) -> frozenset[int]:
        """The ranks that compute with a model together, on one batch. There may be none."""

    def pipelines_watched(self, note: Callable[[list[int]], None]) -> AbstractContextManager[None]:
        """In the block, the trial pass of a pipeline's stage changes no buffer and no generator.

        `note` is given the ranks of the pipeline then. It acts only if pipelines are imported.
        """

    def share_copies(self, x: Tensor) -> None:
        """Where several ranks hold the same shard of `x`, give all the first one's values."""

    def settle_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Spread each gradient as its parameter is. The ranks that hold them must call."""

    def owned_by_rank(self, optimizer: Any) -> set[int] | None:
        """If the ranks share an optimizer's parameters out, the numbers of this rank's."""

    def whole_draws(self) -> AbstractContextManager[None]:
        """In the block, a sharded tensor gets its part of the draws that the whole would get."""

    def materialize(self, model: Any, device: Any, seed: Callable[[str], None]) -> str | None:
        """Give a model that was built on the meta device memory and initial values.

        `seed(name)` is called before each layer is initialised.

        Returns:
            The methods that have given the values, for the log. None if it had memory already.
        """

    def without_values(self, model: Any) -> list[str]:
        """The parameters and buffers that nothing has written to since `materialize`."""
