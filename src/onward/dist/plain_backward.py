"""`PlainBackward`: averaging the gradients of a `loss.backward()` that the script calls itself."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

from onward.backends.protocol import Backend
from onward.dist import world
from onward.dist.replicas import Replica, Replicas, Syncing, distinct_parameters
from onward.dist.tally import Tally
from onward.errors import OnwardError

_BUCKET_VALUES = 1 << 24


class _NoSync:
    """A model's `no_sync`. That of a copy or a pickle does nothing, and needs no `onward`."""

    def __init__(self) -> None:
        self.is_entered = False

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        before, self.is_entered = self.is_entered, True
        try:
            yield
        finally:
            self.is_entered = before

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (contextlib.nullcontext,)


def give_no_sync(model: Any) -> None:
    """Give a model DDP's `no_sync`, unless it is a wrapper that has its own."""
    if not hasattr(type(model), "no_sync") and type(getattr(model, "no_sync", None)) is not _NoSync:
        model.no_sync = _NoSync()


class PlainBackward:
    """It acts on several ranks, within `syncing`.

    Attributes:
        is_evaluating: Whether the script is in `run.evaluate`, where the ranks' batches are uneven.
    """

    def __init__(self, backend: Backend, replicas: Replicas, tally: Tally) -> None:
        self.is_evaluating = False
        self.tally = tally
        self._backend, self._replicas = backend, replicas
        self._is_suspended = False
        self._reached: dict[int, Replica] = {}  # By the backward pass that is under way.

    @contextlib.contextmanager
    def syncing(self) -> Iterator[None]:
        self.tally.start()
        with contextlib.ExitStack() as hooks:
            for number, replica in enumerate(self._replicas.whole):
                hook = functools.partial(self._note_gradient, number, replica)
                for parameter in distinct_parameters(replica.model, self._backend):
                    hooks.callback(self._backend.sync.on_gradient(parameter, hook))
            yield

    def suspend(self, is_suspended: bool) -> None:
        """In a pass of `run.steps`, the exchange is `step.backward`'s."""
        self._is_suspended = is_suspended

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Keep every backward pass local, also one through the script's own DDP."""
        before, self.is_evaluating = self.is_evaluating, True
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "is_evaluating", before)
            for wrapper in (x for replica in self._replicas.whole for x in replica.wrappers):
                stack.enter_context(wrapper.no_sync())
            yield

    def end_step(self) -> None:
        self._reached = {}  # A backward pass that raised never came to its end.
        self.tally.note_step()
        self._replicas.share_buffers()

    def _note_gradient(self, number: int, replica: Replica) -> None:
        if number in self._reached or self._is_suspended or self.is_evaluating:
            return
        if replica.syncing is Syncing.WRAPPER:
            if not any(wrapper.is_exchanging() for wrapper in replica.wrappers):
                return
            self.tally.note_exchange(number)  # Now, since the wrapper waits before `_exchange`.
        elif getattr(getattr(replica.model, "no_sync", None), "is_entered", False):
            return
        if not self._reached:
            self._backend.sync.after_this_backward(self._exchange)
        self._reached[number] = replica

    def _exchange(self) -> None:
        reached, self._reached = self._reached, {}
        for number, replica in sorted(reached.items()):
            if replica.syncing is Syncing.RUN:
                self.tally.note_exchange(number)
                parameters = distinct_parameters(replica.model, self._backend)
                trained = list(filter(self._backend.training.is_trainable, parameters))
                for bucket in _buckets(trained, self._backend):
                    _average(bucket, self._backend)


def _buckets(parameters: list[Any], backend: Backend) -> Iterator[list[Any]]:
    """Parameters of one type, in an order that a resume repeats."""
    dtype = backend.tensors.dtype
    for _, alike in itertools.groupby(sorted(parameters, key=dtype), dtype):
        bucket, values = list[Any](), 0
        for parameter in alike:
            if values > _BUCKET_VALUES:
                yield bucket
                bucket, values = [], 0
            bucket.append(parameter)
            values += math.prod(parameter.shape)
        yield bucket


def _average(parameters: list[Any], backend: Backend) -> None:
    """A parameter that has no gradient on any rank keeps none."""
    ops, training, like = backend.tensors, backend.training, parameters[0].detach()
    gradients = list(map(training.gradient, parameters))
    if not all(each is None or ops.is_dense(each) for each in gradients):
        raise OnwardError(
            "`run.parallel` cannot average a sparse gradient after a plain `backward`. Wrap the "
            "model in DDP yourself, or use `run.steps` and `step.backward`."
        )
    sizes = [math.prod(parameter.shape) for parameter in parameters]
    pieces = [
        ops.full([size], 0, like) if each is None else each.detach().reshape([-1])
        for size, each in zip(sizes, gradients, strict=True)
    ]
    # One more value for each parameter counts the ranks on which it has a gradient.
    missing = [number for number, each in enumerate(gradients) if each is None]
    marks = ops.full([len(parameters)], 1, like)
    for number in missing:
        marks[number] = 0
    flat = ops.concatenate([*pieces, marks])
    flat /= world.world_size()
    flat = world.group().sum_tensor(flat)
    is_used = ops.to_numpy(flat[-len(parameters) :] != 0) if missing else None
    for number in (number for number in missing if is_used is not None and is_used[number]):
        training.set_gradient(parameters[number], training.new_gradient(parameters[number]))
        gradients[number] = training.gradient(parameters[number])
    ends = itertools.accumulate(sizes)
    pairs = [
        (each, flat[end - size : end].reshape(each.shape))
        for each, size, end in zip(gradients, sizes, ends, strict=True)
        if each is not None
    ]
    ops.assign([target for target, _ in pairs], [mean for _, mean in pairs])
