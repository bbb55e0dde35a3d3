"""The models that every rank holds, and the default way to sync them: DDP's all-reduce."""

from typing import Any

import numpy as np

from onward.backends.protocol import Backend, Reducer
from onward.dist import world


def distinct_parameters(model: Any, backend: Backend) -> list[Any]:
    """A model's parameters, with tied ones included once."""
    return list({id(p): p for p in backend.training.parameters(model).values()}.values())


class _Replica:
    """This rank's copy of one model, and the reducer that exchanges its gradients."""

    def __init__(self, model: Any, backend: Backend) -> None:
        self.model, self._backend = model, backend
        self.sharded = backend.sync.is_sharded(model)  # If so, FSDP exchanges its gradients.
        self.trainable: list[Any] = []  # As of the last `refresh`.
        self.reducer: Reducer | None = None
        self._reduced_ids: list[int] = []  # The `id` of each parameter that the reducer covers.
        self._reached = False

    def refresh(self) -> bool:
        """Make the reducer cover exactly the parameters that are unfrozen. False if none are.

        A reducer that also covered parameters that were unfrozen earlier would add in another
        order than the one that is made after a resume.
        """
        parameters = () if self.sharded else distinct_parameters(self.model, self._backend)
        self.trainable = list(filter(self._backend.training.is_trainable, parameters))
        ids = list(map(id, self.trainable))
        if ids and ids != self._reduced_ids:
            self.reducer = None  # This removes the old hooks, before the new ones are added.
            self.reducer, self._reduced_ids = self._backend.sync.reducer(self.model), ids
        return bool(ids)

    def note_loss(self, reached_ids: set[int] | None) -> None:
        """A loss depends on the parameters with these ids. None means that it may use any."""
        self._reached |= reached_ids is None or not reached_ids.isdisjoint(self._reduced_ids)

    def take_reached(self) -> bool:
        """Whether a loss has depended on this model since the previous call."""
        reached, self._reached = self._reached, False
        return reached

    def arm(self, loss: Any, accumulated: bool) -> Any:
        """A loss whose backward pass also exchanges this model's gradients."""
        assert self.reducer is not None
        return self.reducer.arm(loss, accumulated)

    def drop_reducer(self) -> None:
        self.reducer, self._reduced_ids = None, []


class Replicas:
    """The models that were given to `run.parallel`, and the exchange of their gradients.

    A pass is one loop over a step's micro-batches. It calls `begin_pass`, then `backward` and
    `end_micro_batch` for each micro-batch, and then `end_pass`. All ranks must call `add`,
    `begin_pass` and `end_pass`. Their numbers of micro-batches may differ.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend, self._training, self._sync = backend, backend.training, backend.sync
        self._ranks = world.world_size()
        self._replicas: list[_Replica] = []
        self._exchanged = False  # Whether this pass's latest `backward` exchanged the gradients.
        self._accumulated = False  # Whether there are gradients that have not been exchanged yet.
        # A loss is multiplied by its share of the batch and by this, which turns DDP's mean over
        # the ranks into a sum.
        self.scale = self._ranks

    @property
    def models(self) -> list[Any]:
        return [replica.model for replica in self._replicas]

    @property
    def any_sharded(self) -> bool:
        """Whether FSDP shards a model. If so, every rank must run the models equally often."""
        return any(replica.sharded for replica in self._replicas)

    def add(self, model: Any) -> None:
        """Give every rank rank 0's weights, and sync the model from now on."""
        if any(known is model for known in self.models):
            return
        self._sync.take_over(model)
        self._replicas.append(replica := _Replica(model, self._backend))
        whole = [] if replica.sharded else distinct_parameters(model, self._backend)
        self._from_main([*whole, *self._training.buffers(model)])

    def remove(self, model: Any) -> None:
        self._replicas = [replica for replica in self._replicas if replica.model is not model]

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
        """The replicas that have parameters to train, each with an up-to-date reducer."""
        return [replica for replica in self._replicas if replica.refresh()]

    def backward(self, loss: Any, last: bool) -> None:
        """In the rank's `last` micro-batch, gradients are exchanged while they are computed."""
        if self._ranks > 1:
            active = self._refresh()
            if len(active) > 1:
                ids = self._sync.reached(loss)
                for replica in active:
                    replica.note_loss(ids)
            if last:
                for replica in self._reached_anywhere(active):
                    loss = replica.arm(loss, self._accumulated)
            self._exchanged, self._accumulated = last, not last
        if self._training.is_trainable(loss):
            loss.backward()

    def _reached_anywhere(self, active: list[_Replica]) -> list[_Replica]:
        """The replicas that a loss has used on any rank.

        This costs one tiny all-reduce, and saves exchanging a model that has no new gradients.
        """
        if len(active) < 2:
            return active
        flags = np.array([replica.take_reached() for replica in active], np.int64)
        world.group().all_reduce(flags)
        return [replica for replica, flag in zip(active, flags, strict=True) if flag]

    def end_micro_batch(self, number: int) -> None:
        """There is nothing to do, because the gradients accumulate in the parameters."""

    def end_pass(self) -> None:
        if self._ranks == 1:
            return
        # The other ranks wait for this rank's gradients, even if it skipped its last `backward`.
        if not self._exchanged and (active := self._refresh()):
            self.backward(self._backend.tensors.full([], 0, active[0].trainable[0]), last=True)
        # Take rank 0's buffers after every pass, as DDP does. If this waited for the next save or
        # evaluation, the result would depend on how often those happen.
        self._from_main(self._buffers())

    def close(self) -> None:
        """Drop the reducers. They refer to the process group, which cannot end while they do."""
        for replica in self._replicas:
            replica.drop_reducer()
