"""The `Meshes` protocol, which only torch meets, and the regions of its sharded tensors."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onward import backends

from processes import launch

torch = pytest.importorskip("torch")


@given(st.integers(1, 20), st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3)), max_size=3))
def test_a_region_has_the_indices_that_torch_deals_to_the_rank(length, axes):
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    from onward.backends.torch import dtensors

    sizes = tuple(size for size, _ in axes)
    placements = tuple(_StridedShard(0, split_factor=n) if n else Shard(0) for _, n in axes)
    for coordinate in np.ndindex(sizes):
        expected = torch.arange(length)
        for placement, size, own in zip(placements, sizes, coordinate, strict=True):
            expected = placement._split_tensor(expected, size, with_padding=False)[0][own]
        [runs], _ = dtensors._held((length,), placements, sizes, coordinate)
        assert [
            n for start, count in runs for n in range(start, start + count)
        ] == expected.tolist()


def on_four_ranks():
    import torch
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, empty
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    from onward import backends, dist

    dist.barrier()
    backend, rank, saw, cpu = backends.named("torch"), dist.rank(), {}, torch.device("cpu")
    meshes, own = backend.meshes, torch.tensor([float(rank)])
    mesh = meshes.device_mesh({"dp": 2, "tp": 2}, cpu)
    subgroup = meshes.subgroup([[0, 2], [1, 3]])
    subgroup.all_reduce(array := np.array([rank]))
    subgroup.broadcast_tensors([first := own.clone()])
    subgroup.gather_rows(rows := torch.empty(2, 1), own)
    saw["subgroup"] = (
        array.item(),
        first.item(),
        subgroup.sum_tensor(own.clone()).item(),
        rows.tolist(),
    )

    model = parallelize_module(torch.nn.Linear(2, 2), mesh["tp"], ColwiseParallel())
    saw["ranks"] = meshes.ranks_of(model.weight), meshes.peers_of(model)
    meshes.share_copies(copy := DTensor.from_local(own.clone(), mesh, [Replicate(), Shard(0)]))
    saw["copy"] = copy.to_local().item()
    weight = torch.nn.Parameter(DTensor.from_local(torch.zeros(1), mesh["tp"], [Replicate()]))
    weight.grad = DTensor.from_local(own.clone(), mesh["tp"], [Partial()])
    meshes.settle_gradients([weight])
    saw["gradient"] = weight.grad.to_local().item()
    weights = [torch.nn.Parameter(torch.zeros(1)) for _ in range(4)]
    saw["owned"] = meshes.owned_by_rank(ZeroRedundancyOptimizer(weights, torch.optim.Adam))

    with meshes.whole_draws():
        torch.manual_seed(0)
        x = empty(5, 3, device_mesh=mesh, placements=[Shard(0), Shard(1)]).normal_()
        saw["draws"] = x.full_tensor().tolist(), torch.rand_like(x).full_tensor().tolist()

    norm, noted = torch.nn.BatchNorm1d(2), []
    stage = PipelineStage(norm, rank % 2, 2, cpu, group=mesh["tp"].get_group())
    with meshes.pipelines_watched(noted.append), torch.no_grad():
        ScheduleGPipe(stage, 2).step(*[torch.ones(4, 2)] * stage.is_first)
    saw["pipeline"] = noted, norm.num_batches_tracked.item()
    return saw


def test_each_method_keeps_its_promise_on_a_mesh_of_two_by_two():
    torch.manual_seed(0)
    draws = torch.empty(5, 3).normal_().tolist(), torch.rand(5, 3).tolist()
    for rank, saw in enumerate(launch(on_four_ranks, 4).results()):
        column, row = rank % 2, [rank // 2 * 2, rank // 2 * 2 + 1]
        total = 2 * column + 2
        assert saw.pop("subgroup") == (total, column, total, [[column], [column + 2]])
        assert saw == {
            "ranks": ({*row}, {*row}),
            "copy": column,
            "gradient": sum(row),
            "owned": {rank},
            "draws": draws,
            "pipeline": ([row], 2),
        }


def test_only_what_is_on_the_meta_device_is_given_values():
    meshes, names, real = backends.named("torch").meshes, [], torch.nn.Linear(2, 2)
    before = real.weight.tolist()
    model = torch.nn.Sequential(real, torch.nn.Linear(2, 2, device="meta"))
    model[1].register_buffer("table", torch.zeros(4, dtype=int, device="meta"))
    assert meshes.materialize(model, torch.device("cpu"), names.append) == "`reset_parameters`"
    assert (names, real.weight.tolist()) == ([".1", ""], before)
    assert meshes.without_values(model) == ["1.table"]
    assert meshes.materialize(model, torch.device("cpu"), names.append) is None
