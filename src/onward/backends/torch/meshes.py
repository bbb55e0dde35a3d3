"""The `Meshes` protocol for PyTorch."""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from onward.backends.protocol import Array
from onward.backends.torch import dtensors, group, initial_values, optimizers, tensors, training
from onward.backends.torch.group import dist

whole_draws = initial_values.whole_draws
materialize, without_values = initial_values.materialize, initial_values.without_values


def device_mesh(axes: Mapping[str, int], device: torch.device) -> Any:
    from torch.distributed.tensor import _random

    mesh = dist.init_device_mesh(device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))
    # Earlier versions of torch have only the private name.
    set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    for each in mesh.get_all_groups():
        set_timeout(group.PATIENCE, each)
    if device.type == "cuda" and _random._rng_tracker is None:
        # torch would make it at the first random operation of each attempt, and then give all ranks
        # the state of rank 0's generator.
        _random._rng_tracker = _random.OffsetBasedRNGTracker(mesh, run_state_sync=False)
    return mesh


@dataclasses.dataclass(frozen=True)
class Subgroup:
    process_group: Any

    def all_reduce(self, array: Array) -> None:
        group.on_arrays(lambda x: dist.all_reduce(x, group=self.process_group), array)

    def broadcast_tensors(self, tensors: Sequence[Tensor], /) -> None:
        group.broadcast_within(self.process_group, tensors)

    def sum_tensor(self, x: Tensor) -> Tensor:
        dist.all_reduce(x, group=self.process_group)
        return x

    def gather_rows(self, rows: Tensor, local: Tensor) -> None:
        dist.all_gather(list(rows), local, self.process_group)


def subgroup(partition: Sequence[Sequence[int]]) -> Subgroup:
    return Subgroup(dist.new_subgroups_by_enumeration(partition, group.PATIENCE)[0])


def ranks_of(x: Any) -> frozenset[int]:
    return frozenset(x.device_mesh.mesh.flatten().tolist())


def peers_of(model: nn.Module) -> frozenset[int]:
    has_fsdp, groups = any(hasattr(layer, "reshard") for layer in model.modules()), set()
    spread: list[Any] = list(filter(dtensors.is_dtensor, model.parameters()))
    for mesh, placements in {(p.device_mesh, p.placements) for p in spread}:
        # FSDP's own axes come first, up to the one along which it shards.
        sharded = (axis for axis, each in enumerate(placements) if dtensors.is_shard_like(each))
        first = next(sharded, 0) + 1 if has_fsdp else 0
        groups |= {mesh.get_group(axis) for axis in range(first, mesh.ndim)}
    return frozenset(rank for each in groups for rank in dist.get_process_group_ranks(each))


@contextmanager
def pipelines_watched(note: Callable[[list[int]], None]) -> Iterator[None]:
    """A stage learns its shapes from a pass in each attempt, and an unbroken run has only one."""
    stages: Any = getattr(sys.modules.get("torch.distributed.pipelining"), "PipelineStage", None)
    if stages is None:
        yield
        return
    prepare = stages._prepare_forward_infra

    def prepare_without_trace(stage: Any, *arguments: Any, **keywords: Any) -> Any:
        note(dist.get_process_group_ranks(stage.group or dist.group.WORLD))
        buffers, state = [x.data for x in training.buffers(stage.submod)], tensors.random_state()
        before = [x.clone() for x in buffers]
        try:
            return prepare(stage, *arguments, **keywords)
        finally:
            tensors.assign(buffers, before)
            tensors.set_random_state(state)

    stages._prepare_forward_infra = prepare_without_trace
    try:
        yield
    finally:
        stages._prepare_forward_infra = prepare


def share_copies(x: Any) -> None:
    for axis, placement in enumerate(x.placements):
        if placement.is_replicate() and x.device_mesh.size(axis) > 1:
            group.broadcast_within(x.device_mesh.get_group(axis), [x._local_tensor])


def settle_gradients(parameters: Sequence[Any]) -> None:
    """Sequence parallelism leaves each rank one term of each norm's gradient. One sum does all."""
    pending: dict[Any, list[Any]] = {}
    for p in parameters:
        if dtensors.is_dtensor(p.grad) and p.grad.placements != p.placements:
            if all(each.is_replicate() for each in p.placements) and not any(
                map(dtensors.is_shard_like, p.grad.placements)
            ):
                pending.setdefault((p.device_mesh, p.grad.placements, p.grad.dtype), []).append(p)
            else:
                p.grad = p.grad.redistribute(placements=p.placements)
    for (mesh, placements, _), alike in pending.items():
        flat = torch.cat([p.grad._local_tensor.flatten() for p in alike])
        total = type(alike[0].grad).from_local(flat, mesh, placements).full_tensor()
        for p, part in zip(alike, total.split([p.numel() for p in alike]), strict=True):
            p.grad = dtensors.sharded_like(part.view(p.shape), p)


def owned_by_rank(optimizer: Any) -> set[int] | None:
    return set(optimizers.owned(optimizer)) if optimizers.is_split(optimizer) else None
