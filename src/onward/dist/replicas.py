"""The models that every rank holds, and the default way to sync them: DDP's all-reduce."""

import dataclasses
from typing import Any

import numpy as np

from onward.backends.protocol import Backend, Reducer
from onward.dist import world


@dataclasses.dataclass
class _Replica:
    model: Any
    sharded: bool
    trainable: list[Any] = dataclasses.field(default_factory=list)
    reducer: Reducer | None = None
    reduced: list[int] = dataclasses.field(default_factory=list)  # The ids that `reducer` is for.
    reached: bool = False  # By a loss since its last exchange.


class Replicas:
    """All ranks call each method together, except `backward` before their last micro-batch."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._training, self._sync = backend, backend.training, backend.sync
        self._ranks = world.world_size()
        self._replicas: list[_Replica] = []
        self._exchanged = self._accumulated = False
        # What a rank's loss is multiplied by, besides its share of the batch: DDP takes the mean.
        self.scale = self._ranks

    @property
    def models(self) -> list[Any]:
        return [replica.model for replica in self._replicas]

    @property
    def any_sharded(self) -> bool:
        """If so, every rank must run the models equally often."""
        return any(replica.sharded for replica in self._replicas)

    def add(self, model: Any) -> None:
        """Give every rank rank 0's weights, and sync the model from now on."""
        if any(known is model for known in self.models):
            return
        self._sync.take_over(model)
        self._replicas.append(_Replica(model, self._sync.is_sharded(model)))
        whole = [] if self._replicas[-1].sharded else self._parameters(model)
        self._from_main([*whole, *self._training.buffers(model)])

    def remove(self, model: Any) -> None:
        self._replicas = [replica for replica in self._replicas if replica.model is not model]

    def _parameters(self, model: Any) -> list[Any]:
        return list({id(p): p for p in self._training.parameters(model).values()}.values())

    def _from_main(self, tensors: list[Any]) -> None:
        if tensors and self._ranks > 1:
            world.group().broadcast_tensors(tensors)

    def _buffers(self) -> list[Any]:
        return [buffer for model in self.models for buffer in self._training.buffers(model)]

    def begin_pass(self, micro_batches: int) -> None:
        self._exchanged = False
        if self._ranks > 1:
            self._refresh()

    def _refresh(self) -> list[_Replica]:
        """The replicas that are being trained, each with a reducer for just what is unfrozen now.

        A reducer that depended on what was unfrozen earlier would add in another order after a
        resume.
        """
        active = []
        for replica in self._replicas:
            parameters = () if replica.sharded else self._parameters(replica.model)
            replica.trainable = list(filter(self._training.is_trainable, parameters))
            if ids := list(map(id, replica.trainable)):
                if ids != replica.reduced:
                    replica.reducer = None  # Its hooks go before the new ones come.
                    replica.reducer, replica.reduced = self._sync.reducer(replica.model), ids
                active.append(replica)
        return active

    def backward(self, loss: Any, last: bool) -> None:
        """In the rank's `last` micro-batch, gradients are exchanged while they are computed."""
        if self._ranks > 1:
            active = self._refresh()
            if len(active) > 1:
                ids = self._sync.reached(loss)
                for replica in active:
                    replica.reached |= ids is None or not ids.isdisjoint(replica.reduced)
            if last:
                for replica in self._reached_anywhere(active):
                    assert replica.reducer is not None
                    loss = replica.reducer.arm(loss, self._accumulated)
            self._exchanged, self._accumulated = last, not last
        if self._training.is_trainable(loss):
            loss.backward()

    def _reached_anywhere(self, active: list[_Replica]) -> list[_Replica]:
        """With several models, one tiny exchange saves sending those that no rank's loss used."""
        if len(active) < 2:
            return active
        flags = np.array([replica.reached for replica in active], np.int64)
        world.group().all_reduce(flags)
        for replica in active:
            replica.reached = False
        return [replica for replica, flag in zip(active, flags, strict=True) if flag]

    def end_micro_batch(self, number: int) -> None:
        """Gradients accumulate where they are."""

    def end_pass(self) -> None:
        if self._ranks == 1:
            return
        # A rank that skipped its last `backward` still owes the others its part.
        if not self._exchanged and (active := self._refresh()):
            self.backward(self._backend.tensors.full([], 0, active[0].trainable[0]), last=True)
        # As DDP does. Left for the next save or evaluation, the bits would depend on when that is.
        self._from_main(self._buffers())

    def close(self) -> None:
        """Let go of the process group, which can only end once nothing refers to it."""
        for replica in self._replicas:
            replica.reducer, replica.reduced = None, []
