"""The protocol for tensors."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

Tensor = Any
Array = NDArray[Any]

# A part of a tensor. For each axis, it has the start and the length of each run of indices.
Region = tuple[tuple[tuple[int, int], ...], ...]
# Where the ranks along an axis of a mesh each hold one term of a tensor's value: that axis, the
# operation that combines the terms, such as "sum" or "norm 2", and the number of this rank's term.
Terms = tuple[tuple[int, str, int], ...]


class Shard(NamedTuple):
    """What one rank holds of a tensor that is spread over several."""

    values: Tensor
    region: Region
    terms: Terms = ()


class Tensors(Protocol):
    """Tensors and the global random generator. NumPy arrays meet this protocol too.

    Types go by NumPy's names, such as `float32`. "The host" is the CPU and its memory.

    No method waits for a device while it holds the interpreter's lock. Code outside the backends
    must therefore not call a device tensor's `item` or `numpy`, since some of those do hold it.
    """

    NAME: str  # "torch", "paddle" or "numpy".
    wrap: Callable[[Array], Tensor]  # `from_numpy` for NumPy's own types, as fast as it can be.

    def is_tensor(self, value: Any) -> bool:
        """Whether `value` is a tensor of this framework."""

    def is_dense(self, x: Tensor) -> bool:
        """Whether `x` is an ordinary tensor, and not a sparse or nested one."""

    def dtype(self, x: Tensor) -> str:
        """The name of the type of `x`, such as `float32` or `bfloat16`."""

    def device(self, x: Tensor) -> Any:
        """The accelerator that holds `x`, or None if `x` is on the host."""

    def identity(self, x: Tensor) -> Hashable:
        """A key that is equal for tied tensors, and differs between a tensor and its copy.

        Raises:
            TypeError: If `x` cannot be stored in one piece. The message is a phrase that says
                what `x` is.
        """

    def to_parts(self, x: Tensor) -> dict[str, Any] | None:
        """A sparse tensor as plain values and dense tensors, which share its memory.

        The parts are "layout", "shape", "values" and the layout's indices. Repeated indices stay
        as they are. Returns None if `x` is not sparse.
        """

    def from_parts(self, parts: dict[str, Any]) -> Tensor:
        """The sparse tensor that `to_parts` took apart.

        Raises:
            ValueError: If the parts do not make a valid tensor, as when an index is out of range.
        """

    def shard(self, x: Tensor) -> Shard | None:
        """This rank's shard, or None if `x` is an ordinary tensor.

        Raises:
            TypeError: If `x` is spread in a way that cannot be stored.
        """

    def sharded_like(self, piece: Tensor, like: Tensor, terms: Terms = ()) -> Tensor:
        """A tensor that is sharded as `like` is, with `piece` as this rank's values.

        They are one of the `terms` if any are given, whatever terms `like` has.
        """

    def to_numpy(self, x: Tensor) -> Array:
        """The values of `x` on the host, sharing its memory where that is possible.

        A type that NumPy lacks comes as its bits: bfloat16 as uint16, for example.
        """

    def from_numpy(self, array: Array, dtype: str | None = None) -> Tensor:
        """A tensor on the host that shares the array's memory where that is possible.

        If `dtype` is a type that NumPy lacks, `array` holds the bits that `to_numpy` gave.
        """

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        """A copy of `x` in that type, with no gradient. It is a copy even if the type is equal."""

    def move(self, x: Tensor, device: Any) -> Tensor:
        """`x` on `device`. A copy to a GPU does not wait for the GPU."""

    def copy_to(self, x: Tensor, device: Any) -> Tensor:
        """A copy of the host tensor `x` on `device`. It may wait, and takes no pinned memory."""

    def assign(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        """Copy each source's values into its target, which keeps its memory and its type.

        Targets on the host can be read as soon as this returns.
        """

    def host_buffers(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """For each tensor, an uninitialized, contiguous one on the host, of its shape and type.

        Those for a GPU's tensors are pinned where the framework allows it. They may be parts of one
        allocation, which lasts as long as any of them.
        """

    def full(self, shape: Sequence[int], value: Any, like: Tensor) -> Tensor:
        """A tensor of `shape` that is filled with `value`, with the type and device of `like`."""

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        """Join tensors along their first axis."""

    def rows(self, x: Tensor, indices: Array) -> Tensor:
        """`x[indices]`, for a NumPy array of int64 indices into the first axis."""

    def pick(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        """What NumPy's `take_along_axis` gives."""

    def scalar(self, x: Tensor) -> Any:
        """The only value in `x`, without waiting for a device.

        On the host the result is a Python number. On an accelerator it is a copy of `x`, which
        `numbers` reads later.

        Raises:
            ValueError, RuntimeError: If `x` does not have exactly one element.
        """

    def numbers(self, copies: Sequence[Tensor]) -> list[Any]:
        """Turn the copies that `scalar` gave into Python numbers, reading many in one transfer."""

    def collate(self, samples: Sequence[Any]) -> Any:
        """Stack samples into a batch of tensors, going into tuples and dicts."""

    def seeders(self) -> list[Callable[[int], object]]:
        """Functions that seed the global generators of the host and of the selected device.

        Each takes a seed of up to 63 bits.
        """

    def last_seed(self) -> int:
        """What the host's global generator was last seeded with."""

    def random_state(self) -> Any:
        """The state of the global generators. Reading it does not change what they draw next."""

    def set_random_state(self, state: Any) -> None:
        """Put the global generators back to what `random_state` gave."""

    def normal(self, shape: Sequence[int]) -> Array:
        """Draw standard normal float64 values from the framework's global generator."""
