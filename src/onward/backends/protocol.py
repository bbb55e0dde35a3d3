"""What `onward` needs from a framework. Each protocol is met by a module."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

from numpy.typing import NDArray

Tensor = Any
Array = NDArray[Any]
Kind = Literal["model", "optimizer", "scheduler", "generator"]


class Tensors(Protocol):
    """Tensors, devices and the global generator. Types have NumPy's names, such as `float32`."""

    NAME: str

    def is_tensor(self, value: Any) -> bool: ...

    def is_dense(self, x: Tensor) -> bool: ...

    def dtype(self, x: Tensor) -> str: ...

    def device(self, x: Tensor) -> Any:
        """The accelerator that holds `x`, or None if it is in the host's memory."""

    def identity(self, x: Tensor) -> Hashable:
        """Equal for tied tensors. Raises TypeError, naming what `x` is, if it cannot be stored."""

    def shard(self, x: Tensor) -> tuple[Tensor, tuple[int, ...]] | None:
        """If `x` is spread over the ranks: this rank's piece, and where in `x` that starts."""

    def sharded_like(self, piece: Tensor, like: Tensor) -> Tensor:
        """The tensor that is spread as `like` is, of which this rank has `piece`."""

    def to_numpy(self, x: Tensor) -> Array:
        """Shares memory if it can. A type that NumPy lacks comes as its bits."""

    def from_numpy(self, array: Array, dtype: str | None = None) -> Tensor:
        """Shares memory. With `dtype`, the array holds that type's bits."""

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        """A copy with no gradient."""

    def move(self, x: Tensor, device: Any) -> Tensor:
        """Does not wait for the device."""

    def assign(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        """Copy values in place. Those copied to the host can be read afterwards."""

    def host_like(self, x: Tensor) -> Tensor:
        """An empty, contiguous tensor on the host, pinned if `x` is on a GPU."""

    def full(self, shape: Sequence[int], value: Any, like: Tensor) -> Tensor: ...

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor: ...

    def rows(self, x: Tensor, indices: Array) -> Tensor: ...

    def pick(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        """NumPy's `take_along_axis`."""

    def scalar(self, x: Tensor) -> Any:
        """The one value in `x` as a number or, if reading it would wait, as a copy."""

    def numbers(self, copies: Sequence[Tensor]) -> list[Any]:
        """Read many copies that `scalar` gave, waiting once."""

    def collate(self, samples: Sequence[Any]) -> Any: ...

    def seeders(self) -> list[Callable[[int], object]]:
        """What seeds the host's generator, and that of the device in use, from 63 bits."""

    def random_state(self) -> Any: ...

    def set_random_state(self, state: Any) -> None: ...

    def normal(self, shape: Sequence[int]) -> Array:
        """Draw from the framework's generator on the host."""


class Devices(Protocol):
    """The device that a rank computes on."""

    def select_device(self, wanted: str | None, local_rank: int) -> Any:
        """Make this rank's device the current one. `wanted` is the `device` setting."""

    def is_accelerator(self, device: Any) -> bool: ...

    def place(self, model: Any, device: Any) -> None: ...

    def be_deterministic(self, device: Any) -> AbstractContextManager[None]:
        """Deterministic kernels, and a thread count that does not depend on the launcher."""

    def environment(self, device: Any) -> dict[str, Any]:
        """The version, thread count and device: what the bits depend on."""


class Training(Protocol):
    """Models, optimizers and their gradients."""

    DECAY_KEYS: tuple[str, ...]  # What optimizers call the weight decay of a group.

    def kind(self, obj: Any) -> Kind | None: ...

    def state(self, obj: Any) -> dict[Any, Any]:
        """Free of wrappers' prefixes and generated names. An optimizer has torch's layout."""

    def load(self, obj: Any, state: dict[Any, Any]) -> None:
        """A model copies from `state`, which may be partial. Others may keep its tensors."""

    def parameters(self, model: Any) -> dict[str, Tensor]:
        """By their names in `state`. A tied parameter is there under each of its names."""

    def layers(self, model: Any) -> dict[str, Any]:
        """By name, parents first. Each has `training`, `train()` and `eval()`."""

    def buffers(self, model: Any) -> list[Tensor]:
        """Those that are saved."""

    def optimized(self, optimizer: Any) -> list[Tensor]: ...

    def is_trainable(self, x: Tensor) -> bool: ...

    def set_trainable(self, parameter: Tensor, trainable: bool) -> None: ...

    def gradient(self, parameter: Tensor) -> Tensor | None: ...

    def new_gradient(self, parameter: Tensor) -> Tensor:
        """Of the right shape, type and layout, with any values."""

    def set_gradient(self, parameter: Tensor, gradient: Tensor | None) -> None: ...

    def sparse_parts(self, gradient: Tensor) -> dict[str, Any]:
        """A sparse gradient as dense tensors and plain values."""

    def set_sparse_gradient(self, parameter: Tensor, parts: dict[str, Any]) -> None: ...

    def evaluating(self, models: Sequence[Any]) -> AbstractContextManager[None]:
        """Eval mode and no gradients. Afterwards each layer is in the mode that it had."""

    def rates(self, optimizer: Any) -> list[float]: ...

    def set_lr(self, optimizer: Any, lr: float) -> None: ...


class Reducer(Protocol):
    """Averages one model's gradients over the ranks while `backward` runs."""

    def arm(self, loss: Tensor, accumulated: bool) -> Tensor:
        """Make the backward pass from the result exchange gradients, any `accumulated` ones too."""


class Sync(Protocol):
    """The framework's own data parallelism."""

    def reached(self, loss: Tensor) -> set[int] | None:
        """The `id` of each parameter that `loss` depends on. None if that cannot be told."""

    def take_over(self, model: Any) -> bool:
        """Switch off the gradient sync of the user's own data-parallel wrappers, if any."""

    def is_sharded(self, model: Any) -> bool:
        """Whether the ranks each hold a part of the model, which then syncs its own gradients."""

    def reducer(self, model: Any) -> Reducer:
        """All ranks must call."""


class Data(Protocol):
    """Datasets and worker processes."""

    def columns(self, dataset: Any) -> tuple[Tensor, ...] | None:
        """The tensors of a plain `TensorDataset`."""

    def subset(self, dataset: Any) -> tuple[Any, Sequence[int]] | None:
        """The dataset and the indices of a plain `Subset`."""

    def hide_worker(self) -> None:
        """From now on, code in this process is not told that it is in a worker."""

    def workers(
        self,
        load: Callable[[Any], Any],
        jobs: Iterator[Any],
        count: int,
        setup: Callable[[int], None],
        pin: bool,
    ) -> tuple[Iterator[Any], Callable[[], None]]:
        """Start processes that give `load(job)` for each job, in order; and the way to end them."""


class Store(Protocol):
    """Keys that all ranks share. Nothing here waits for another rank."""

    def put(self, key: str, text: str) -> None: ...

    def get(self, key: str) -> str | None: ...

    def count(self, key: str) -> int:
        """Add one, and give the new total."""


class Group(Protocol):
    """The process group. Collectives work in place on contiguous arrays, and all ranks call."""

    def position(self) -> tuple[int, int] | None:
        """The rank and the number of ranks, if there is a group."""

    def join(self, rank: int, size: int, local_rank: int, store_file: str | None) -> None:
        """Make the group. The ranks meet in the file, or else at MASTER_ADDR and MASTER_PORT."""

    def leave(self) -> None: ...

    def store(self) -> Store: ...

    def all_gather(self, rows: Array, own: Array) -> None: ...

    def all_reduce(self, array: Array) -> None: ...

    def broadcast(self, array: Array, source: int) -> None: ...

    def broadcast_tensors(self, tensors: Sequence[Tensor], /) -> None:
        """From rank 0, on their device."""

    def trade_rows(self, rows: Tensor | None, received: Tensor, senders: Sequence[int]) -> None:
        """Each of the `senders` gives its row N to rank N, which gets a row from each in turn."""

    def gather_rows(self, rows: Tensor, own: Tensor) -> None:
        """`all_gather` on the device."""


@dataclasses.dataclass(frozen=True)
class Backend:
    tensors: Tensors
    devices: Devices
    training: Training
    sync: Sync
    data: Data
    group: Group

    @property
    def name(self) -> str:
        return self.tensors.NAME
