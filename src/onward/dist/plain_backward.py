"""`PlainBackward`: averaging the gradients of a `loss.backward()` that the script calls itself."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from onward.backends.protocol import Backend
from onward.dist import mesh
from onward.dist.replicas import Replica, Replicas, Syncing, distinct_parameters
from onward.dist.tally import Tally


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
            for number, replica in enumerate(self._replicas.synced if mesh.data_size() > 1 else ()):
                if not replica.unsynced:
                    continue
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
            for wrapper in (x for replica in self._replicas.synced for x in replica.wrappers):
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
                replica.average()
