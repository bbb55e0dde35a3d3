"""What `onward` needs from a framework.

A backend has one module for each protocol: `torch/tensors.py` meets `Tensors`, and so on. The tests
in `tests/backends/` hold every backend to the promises in these docstrings.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

from numpy.typing import NDArray

Tensor = Any
Array = NDArray[Any]
Kind = Literal["model", "optimizer", "scheduler", "generator"]


class Tensors(Protocol):
    """Tensors and the global random generator. NumPy arrays meet this protocol too.

    Types go by NumPy's names, such as `float32`. "The host" is the CPU and its memory.
    """

    NAME: str  # "torch", "paddle" or "numpy".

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
            TypeError: If `x` cannot be stored. The message is a phrase that says what `x` is.
        """

    def shard(self, x: Tensor) -> tuple[Tensor, tuple[int, ...]] | None:
        """This rank's piece of a sharded tensor, and the index in `x` at which the piece starts.

        Returns None if `x` is whole.
        """

    def sharded_like(self, piece: Tensor, like: Tensor) -> Tensor:
        """A tensor that is sharded in the same way as `like`, with `piece` as this rank's piece."""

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

    def assign(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        """Copy each source's values into its target, which keeps its memory and its type.

        Targets on the host can be read as soon as this returns.
        """

    def host_like(self, x: Tensor) -> Tensor:
        """An uninitialized, contiguous tensor on the host, with the shape and type of `x`.

        If `x` is on a GPU, the memory is pinned where the framework allows it.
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

    def random_state(self) -> Any:
        """The state of the global generators. Reading it does not change what they draw next."""

    def set_random_state(self, state: Any) -> None:
        """Put the global generators back to what `random_state` gave."""

    def normal(self, shape: Sequence[int]) -> Array:
        """Draw standard normal float64 values from the framework's global generator."""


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


class Training(Protocol):
    """Models, optimizers, schedulers and gradients."""

    DECAY_KEYS: tuple[str, ...]  # The keys under which a parameter group has its weight decay.

    def kind(self, obj: Any) -> Kind | None:
        """Which kind of this framework's objects `obj` is, or None if it is none of them."""

    def state(self, obj: Any) -> dict[Any, Any]:
        """The state of an object that has a `kind`. Its tensors are not copies.

        The keys are the same in every process: they have no prefixes from wrappers such as DDP,
        and no generated names. An optimizer's state has torch's layout, with "param_groups", and
        "state" by each parameter's position.
        """

    def load(self, obj: Any, state: dict[Any, Any]) -> None:
        """Restore what `state` gave, in place.

        A model copies the values, and `state` may have only some of its keys. Other objects may
        keep the tensors of `state`, so the caller must not use those again.
        """

    def parameters(self, model: Any) -> dict[str, Tensor]:
        """The parameters, by their keys in `state`. A tied one is there under each of its names."""

    def layers(self, model: Any) -> dict[str, Any]:
        """The layers by name, parents first, beginning with the model itself under "".

        Each has `training`, `train()` and `eval()`.
        """

    def buffers(self, model: Any) -> list[Tensor]:
        """The saved tensors that are not parameters to train, such as batch norm's statistics."""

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


class Data(Protocol):
    """Datasets and worker processes."""

    def columns(self, dataset: Any) -> tuple[Tensor, ...] | None:
        """The tensors of a `TensorDataset`. None for anything else, even for a subclass."""

    def subset(self, dataset: Any) -> tuple[Any, Sequence[int]] | None:
        """The dataset and indices of a `Subset`. None for anything else, even for a subclass."""

    def hide_worker(self) -> None:
        """Make the framework's `get_worker_info` return None in this process."""

    def workers(
        self,
        load: Callable[[Any], Any],
        jobs: Iterator[Any],
        count: int,
        setup: Callable[[int], None],
        pin: bool,
    ) -> tuple[Iterator[Any], Callable[[], None]]:
        """Start worker processes, without drawing from this process's global generators.

        Args:
            load: Makes the batch of one job, in a worker. What it raises is raised by the iterator.
            jobs: The jobs, which may have no end. A few are taken ahead of time.
            count: The number of workers.
            setup: Called in each worker before its first job, with the worker's number.
            pin: Whether to put the batches in pinned memory, where the framework can.

        Returns:
            An iterator of `load(job)` in the order of `jobs`, and a function that ends the workers.
        """


class KeyValueStore(Protocol):
    """Keys that all ranks share. No method waits for another rank, and any thread may call."""

    def put(self, key: str, text: str) -> None:
        """Set the text of a key, replacing any that it had."""

    def get(self, key: str) -> str | None:
        """The text of a key, or None if no rank has put it yet."""

    def count(self, key: str) -> int:
        """Add one to a counter that starts at 0, and return the new total, in one atomic step."""


class Group(Protocol):
    """The process group.

    All ranks must call each collective, in the same order. The collectives write their results in
    place, into contiguous arrays or tensors.
    """

    def position(self) -> tuple[int, int] | None:
        """This process's rank and the number of ranks, or None if there is no group."""

    def join(self, rank: int, size: int, local_rank: int, store_file: str | None) -> None:
        """Make the group of `size` ranks. All ranks must call.

        The ranks find each other through `store_file` if there is one and the framework can use
        it, or else at MASTER_ADDR and MASTER_PORT.
        """

    def leave(self) -> None:
        """End the group, so that the process can exit cleanly. A second call does nothing."""

    def store(self) -> KeyValueStore:
        """The group's key-value store."""

    def all_gather(self, rows: Array, local: Array) -> None:
        """Fill row N of `rows` with rank N's one-dimensional `local`."""

    def all_reduce(self, array: Array) -> None:
        """Replace `array` with its sum over the ranks."""

    def broadcast(self, array: Array, source: int) -> None:
        """Replace `array` with that of rank `source`."""

    def broadcast_tensors(self, tensors: Sequence[Tensor], /) -> None:
        """Give the tensors rank 0's values, on their own device. Their types may be mixed."""

    def trade_rows(self, rows: Tensor | None, received: Tensor, senders: Sequence[int]) -> None:
        """An all-to-all in which only some ranks send.

        Args:
            rows: On a sender, one row for each rank: row N goes to rank N. Elsewhere, None.
            received: Filled with one row from each sender, in the order of `senders`.
            senders: The ranks that send, in ascending order. The list is the same on all ranks.
        """

    def gather_rows(self, rows: Tensor, local: Tensor) -> None:
        """`all_gather` for tensors, on their own device."""


@dataclasses.dataclass(frozen=True)
class Backend:
    """One framework's modules."""

    tensors: Tensors
    devices: Devices
    training: Training
    sync: Sync
    data: Data
    group: Group

    @property
    def name(self) -> str:
        """The name of the framework: "torch" or "paddle"."""
        return self.tensors.NAME
