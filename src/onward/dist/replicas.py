"""The models that every rank holds, and the default way to sync them: DDP's all-reduce."""

import enum
import math
from typing import Any

import numpy as np
import xxhash

from onward.backends.protocol import Backend, Reducer, Wrapper
from onward.dist import collectives, mesh, spread, world
from onward.errors import OnwardError

_BUCKET_VALUES = 25 * 2**20 // 4  # As in DDP.


def distinct_parameters(model: Any, backend: Backend) -> list[Any]:
    """A model's parameters, with tied ones included once."""
    return list({id(p): p for p in backend.training.parameters(model).values()}.values())


def _gains_nothing_from_overlap(model: Any, backend: Backend) -> bool:
    """Whether it fills only one of DDP's buckets. Runs without a mesh have always used DDP."""
    if not mesh.is_declared() or mesh.data_size() == 1:
        return False
    layers = backend.training.layers(model).values()
    values = sum(math.prod(p.shape) for p in distinct_parameters(model, backend))
    return values <= _BUCKET_VALUES and not any(getattr(x, "sparse", 0) is True for x in layers)


class Syncing(enum.Enum):
    """Who exchanges a model's gradients."""

    RUN = "The run does, in `step.backward`."
    WRAPPER = "The script's own DDP does, until the script first calls `step.backward`."
    SCRIPT = "The script does, or the ranks differ on purpose: `sync=False`."


class Replica:
    """This rank's copy or part of one model, and the reducer that exchanges its gradients.

    Attributes:
        has_fsdp: Whether FSDP shards it, and so exchanges gradients along the axes of its mesh.
        is_spread: Whether FSDP or another plan has spread any of its parameters over ranks.
        has_reducer: Whether its gradients are exchanged during the backward pass, and not after.
            DDP's reducer cannot take shards.
        span: The axes along which the ranks hold this model, and not another stage of it.
        unsynced: Its parameters, by the data axes along which no plan exchanges their gradients.
    """

    def __init__(self, model: Any, backend: Backend, sync: bool) -> None:
        self.model, self._backend = model, backend
        self.syncing = Syncing.RUN if sync else Syncing.SCRIPT
        self.wrappers: list[Wrapper] = []
        self.has_fsdp = backend.sync.is_sharded(model)
        # Found now, since FSDP swaps the parameters of a model from its forward pass on.
        parameters = distinct_parameters(model, backend)
        self.is_spread = any(map(backend.tensors.shard, parameters))
        self.has_reducer = not (self.is_spread or _gains_nothing_from_overlap(model, backend))
        self.span = spread.span_of(parameters)
        self._unsynced = spread.by_missing_axes(parameters, mesh.current().data)
        self.trainable: list[Any] = []  # As of the last `refresh`.
        self.reducer: Reducer | None = None
        self._reduced_ids: list[int] = []  # The `id` of each parameter that the reducer covers.
        self._reached = False
        self._witness: Any = None

    @property
    def unsynced(self) -> dict[spread.Axes, list[Any]]:
        if self.is_spread:
            return self._unsynced
        return dict.fromkeys(self._unsynced, distinct_parameters(self.model, self._backend))

    def begin_alike(self) -> None:
        """Give each copy of a tensor the values of the first rank that holds it."""
        backend, ops = self._backend, self._backend.tensors
        every = [*distinct_parameters(self.model, backend), *backend.training.buffers(self.model)]
        spread.check_mesh_is_known(self.model, every, backend)
        for x in filter(ops.shard, every) if backend.meshes else ():
            backend.meshes.share_copies(x)  # type: ignore[union-attr]
        spread.share(spread.by_missing_axes(every, self.span), backend)

    def average(self) -> None:
        """Exchange the gradients now, without the reducer."""
        spread.average_gradients(self.unsynced, self._backend)

    def adopt(self, wrappers: list[Wrapper]) -> None:
        """Leave the exchange to those of the script's own wrappers that are new."""
        for wrapper in (each for each in wrappers if each not in self.wrappers):
            if len({mesh.current().data_ranks[n] for n in wrapper.ranks()}) < mesh.data_size():
                raise OnwardError(
                    "This model's DDP spans only some of the ranks that share out the batch, but a "
                    "run averages gradients over all of them. Make the DDP wrapper without "
                    "`process_group`, declare the groups with `run.mesh`, or leave the exchange to "
                    "the wrapper with `run.parallel(model, sync=False)`."
                )
            wrapper.prepare()
            self.wrappers.append(wrapper)
            self.syncing = Syncing.WRAPPER

    def take_over(self) -> None:
        """Call it for each backward pass, since the end of a `no_sync` block switches DDP on."""
        for wrapper in self.wrappers:
            wrapper.switch_off()
            self.syncing = Syncing.RUN

    def refresh(self) -> bool:
        """Make the reducer cover exactly the parameters that are unfrozen. False if none are.

        A reducer that also covered parameters that were unfrozen earlier would add in another
        order than the one that is made after a resume.
        """
        is_ours = self.syncing is Syncing.RUN and self.has_reducer
        parameters = distinct_parameters(self.model, self._backend) if is_ours else ()
        self.trainable = list(filter(self._backend.training.is_trainable, parameters))
        ids = list(map(id, self.trainable))
        if ids and ids != self._reduced_ids:
            self.reducer = None  # This removes the old hooks, before the new ones are added.
            group = mesh.data_group() if mesh.current().has_peers else None
            self.reducer, self._reduced_ids = self._backend.sync.reducer(self.model, group), ids
        return bool(ids)

    def has_no_gradient(self) -> bool:
        """Judged by one parameter, since this is asked in every pass."""
        training = self._backend.training
        if self._witness is None or not training.is_trainable(self._witness):
            trained = filter(training.is_trainable, distinct_parameters(self.model, self._backend))
            self._witness = next(trained, None)
        return self._witness is not None and training.gradient(self._witness) is None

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
        self._ranks = mesh.data_size()
        self._replicas: list[Replica] = []
        self._exchanged = False  # Whether this pass's latest `backward` exchanged the gradients.
        self._accumulated = False  # Whether there are gradients that have not been exchanged yet.
        self._began_clear: list[Replica] = []
        self._must_agree = False  # On whether the script's wrappers are to be taken over.
        # A loss is multiplied by its share of the batch and by this, which turns DDP's mean over
        # the data ranks into a sum.
        self.scale = self._ranks

    def follow_mesh(self) -> None:
        """The run has a mesh now. Call it before the first `add`."""
        self.scale = self._ranks = mesh.data_size()

    @property
    def models(self) -> list[Any]:
        return [replica.model for replica in self._replicas]

    @property
    def synced(self) -> list[Replica]:
        """Those whose copies are to stay equal."""
        return [each for each in self._replicas if each.syncing is not Syncing.SCRIPT]

    @property
    def any_sharded(self) -> bool:
        """Whether FSDP shards a model. If so, every rank must run the models equally often."""
        return any(replica.has_fsdp for replica in self._replicas)

    @property
    def synced_models(self) -> list[Any]:
        return [each.model for each in self.synced]

    def allows_plain_backward(self, shares_are_equal: bool) -> bool:
        """Whether `loss.backward()` is right, where each rank has a single micro-batch.

        On a mesh, a pipeline's schedule makes the backward passes, and `end_pass` averages.
        """
        return all(
            each.syncing is Syncing.SCRIPT
            or (each.syncing is Syncing.RUN and shares_are_equal and mesh.is_declared())
            or (
                each.syncing is Syncing.WRAPPER
                and shares_are_equal
                and each.wrappers[0].WORKS_IN_MICRO_BATCHES
            )
            for each in self._replicas
        )

    def add(self, model: Any, *, sync: bool = True) -> None:
        """With `sync`, give every rank rank 0's weights, and keep them equal from now on."""
        if not any(known is model for known in self.models):
            self._replicas.append(replica := Replica(model, self._backend, sync))
            if sync and world.is_distributed():
                self._check_same_model(replica)
                replica.begin_alike()
        if sync:
            self.notice_wrappers(model)

    def _check_same_model(self, replica: Replica) -> None:
        """A broadcast between different models would hang, or overwrite a pipeline's stage."""
        spread.check_peers_share_batch(replica.model, self._backend)
        parameters = self._training.parameters(replica.model).items()
        local = xxhash.xxh3_64_intdigest(
            repr([(k, tuple(p.shape)) for k, p in parameters]).encode()
        )
        by_rank, rank = collectives.gather(local), world.rank()
        if others := [n for n in mesh.current().along(replica.span, rank) if by_rank[n] != local]:
            raise OnwardError(
                f"Ranks {rank} and {others[0]} gave `run.parallel` models with different "
                "parameters. If these are the stages of a pipeline, declare its axis first: "
                "`run.mesh(pp=2, dp=-1)`. If they differ on purpose, add `sync=False`."
            )

    def notice_wrappers(self, model: Any) -> None:
        """Work with any DDP that the script itself has put in or around this model."""
        ids = set(map(id, distinct_parameters(model, self._backend)))
        alike = [
            each
            for each in self._replicas
            if not ids.isdisjoint(map(id, distinct_parameters(each.model, self._backend)))
        ]
        if any(each.syncing is Syncing.SCRIPT for each in alike):
            return
        if wrappers := self._sync.wrappers(model):
            if not alike:
                self._replicas.append(Replica(model, self._backend, sync=True))
            (alike or self._replicas)[-1].adopt(wrappers)
            self._must_agree = self._ranks > 1

    def remove(self, model: Any) -> None:
        self._replicas = [replica for replica in self._replicas if replica.model is not model]

    def _from_main(self, tensors: list[Any]) -> None:
        """Give the tensors the values that the first data rank has."""
        if tensors and self._ranks > 1:
            spread.share(spread.by_missing_axes(tensors, mesh.current().data), self._backend)

    def _buffers(self) -> list[Any]:
        return [x for model in self.synced_models for x in self._training.buffers(model)]

    def _tell_wrappers(self, in_micro_batches: bool) -> None:
        for replica in self._replicas:
            for wrapper in replica.wrappers if replica.syncing is Syncing.WRAPPER else ():
                wrapper.in_micro_batches(in_micro_batches)

    def _take_over(self, has_backward: bool) -> None:
        """Switch the script's own wrappers off if it calls `step.backward`.

        In the first pass the ranks agree on that, since one of them may skip its micro-batch.
        """
        if self._must_agree:
            has_backward, self._must_agree = any(collectives.gather(has_backward)), False
        for replica in self._replicas if has_backward else ():
            replica.take_over()

    def begin_pass(self, micro_batches: int) -> None:
        self._exchanged = False
        if self._ranks > 1:
            self._tell_wrappers(in_micro_batches=True)
            self._refresh()
        else:
            self._began_clear = [each for each in self._replicas if each.has_no_gradient()]

    def undo_pass(self) -> None:
        """On a single rank, drop the gradients of a failed pass if there were none before it."""
        for replica in self._began_clear:
            for parameter in distinct_parameters(replica.model, self._backend):
                self._training.set_gradient(parameter, None)

    def _refresh(self) -> list[Replica]:
        """The replicas that have parameters to train, each with an up-to-date reducer."""
        return [replica for replica in self._replicas if replica.refresh()]

    def backward(self, loss: Any, last: bool) -> None:
        """In the rank's `last` micro-batch, gradients are exchanged while they are computed."""
        if self._ranks > 1:
            self._take_over(has_backward=True)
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
        if last and self._ranks > 1:
            self._average_the_rest()

    def _average_the_rest(self) -> None:
        for replica in self._replicas:
            if not replica.has_reducer and replica.syncing is Syncing.RUN:
                replica.average()

    def _reached_anywhere(self, active: list[Replica]) -> list[Replica]:
        """The replicas that a loss has used on any rank.

        This costs one tiny all-reduce, and saves exchanging a model that has no new gradients.
        """
        if len(active) < 2:
            return active
        flags = np.array([replica.take_reached() for replica in active], np.int64)
        mesh.data_group().all_reduce(flags)
        return [replica for replica, flag in zip(active, flags, strict=True) if flag]

    def end_micro_batch(self, number: int) -> None:
        """There is nothing to do, because the gradients accumulate in the parameters."""

    def end_pass(self) -> None:
        if self._ranks == 1:
            return
        self._take_over(has_backward=False)
        self._tell_wrappers(in_micro_batches=False)
        # The other ranks wait for this rank's gradients, even if it skipped its last `backward`.
        if not self._exchanged and (active := self._refresh()):
            self.backward(self._backend.tensors.full([], 0, active[0].trainable[0]), last=True)
        elif not self._exchanged:
            self._average_the_rest()
        # Take rank 0's buffers after every pass, as DDP does. If this waited for the next save or
        # evaluation, the result would depend on how often those happen.
        self.share_buffers()

    def share_buffers(self) -> None:
        if self._ranks > 1:
            self._from_main(self._buffers())

    def end_step_without_pass(self) -> None:
        """The script's own DDP would have sent rank 0's buffers in its next forward pass."""
        models = [each.model for each in self._replicas if each.syncing is Syncing.WRAPPER]
        self._from_main([x for model in models for x in self._training.buffers(model)])

    def close(self) -> None:
        """Drop the reducers. They refer to the process group, which cannot end while they do."""
        for replica in self._replicas:
            replica.drop_reducer()
