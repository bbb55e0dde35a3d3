"""State that differs between the ranks comes back to each rank."""

from pathlib import Path

import pytest

import onward

import toys
from processes import launch


def resumed_and_unbroken(function, framework="torch", cwd=None, **options):
    """Both ranks' results after a pause at step 3, and those of a run without a pause."""
    job = launch(function, 2, framework, cwd=cwd, dir="run", stop_at=3, **options).wait()
    assert job.statuses == [75, 75], job.output
    resumed = launch(function, 2, framework, cwd=cwd, dir="run", **options).results()
    return resumed, launch(function, 2, framework, dir="unbroken", **options).results()


def files(folder="run"):
    last = max(Path(folder).glob("checkpoints/step-*"))
    return sorted(path.name.removesuffix(".safetensors") for path in last.glob("*.safetensors"))


def split_moments(width, zero=False, **settings):
    import torch.distributed as td
    from torch.distributed.optim import ZeroRedundancyOptimizer

    class EachRankUpdatesOne(torch.optim.Optimizer):  # noqa: F821
        def step(self):
            for owner, weight in enumerate(self.param_groups[0]["params"]):
                if owner == td.get_rank():
                    moments = self.state[weight]
                    moments["mean"] = 0.8 * moments.get("mean", 0) + weight.grad
                    weight.data -= 0.01 * moments["mean"]
                td.broadcast(weight.data, owner)

    kit = toys.Kit("torch")
    with onward.start(**settings) as run:
        layers = kit.nn.Linear(6, width, bias=False), kit.nn.Linear(width, 3, bias=False)
        model = run.parallel(kit.nn.Sequential(*layers))
        if zero:
            optimizer = ZeroRedundancyOptimizer(model.parameters(), kit.lib.optim.Adam, lr=0.01)
        else:
            optimizer = EachRankUpdatesOne(model.parameters(), {"lr": 0.01})
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(onward.Loader(toys.arrays(), 8), steps=6):
            for x, y in step:
                step.backward(kit.loss(model, x, y))
            kit.update(optimizer)
            onward.set_lr(optimizer, 0.01 / (step.index + 1))
    return kit.bits(model)


@pytest.mark.parametrize("width", [4, 30_000])  # Sent to rank 0, and written by its own rank.
@pytest.mark.parametrize("zero", [False, True])
def test_an_optimizer_that_is_split_over_the_ranks_resumes_to_the_same_bits(width, zero):
    resumed, unbroken = resumed_and_unbroken(split_moments, width=width, zero=zero)
    assert resumed == unbroken
    assert files() == ["model", "optimizer", "optimizer.rank-1"]
    assert [path.name for path in Path("run/checkpoints").glob(".*")] == []


def test_so_it_does_if_the_ranks_have_separate_disks():
    disks = [Path("first").absolute(), Path("second").absolute()]
    for disk in disks:
        disk.mkdir()
    resumed, unbroken = resumed_and_unbroken(split_moments, cwd=disks, width=30_000)
    assert resumed == unbroken
    assert files("first/run") == ["model", "optimizer", "optimizer.rank-1"]
    assert not Path("second/run/checkpoints").exists()


def local_modules(kit, **settings):
    with onward.start(**settings) as run:
        model, rank = run.parallel(kit.net(norm=False)), onward.dist.rank()
        bank, private = kit.Module(), kit.nn.Linear(2, 2)
        bank.register_buffer("total", kit.tensor([0.0]))
        model.register_buffer("seen", kit.tensor([0.0]), False)
        run.track(model=model, bank=bank, private=private)
        for _ in run.steps(steps=6):
            bank.total.add_(kit.tensor([rank + 1.0]))
            model.seen.add_(kit.tensor([float(rank)]))  # Only rank 1 changes it.
            kit.fill(private.bias, private.bias[0].item() + rank)
    return bank.total.item(), model.seen.item(), kit.bits(private)


def test_buffers_and_parameters_that_differ_come_back_to_each_rank(framework):
    resumed, unbroken = resumed_and_unbroken(local_modules, framework)
    assert resumed == unbroken
    assert [result[:2] for result in resumed] == [(6, 0), (12, 6)]
    assert [name for name in files() if name.startswith("model")] == [
        "model",
        "model.extras",
        "model.extras.rank-1",
    ]


def copied_names(kit):
    from onward.checkpoints.snapshot import Snapshots

    names, take = [], Snapshots.take
    Snapshots.take = lambda self, name, *flat: names.append(name) or take(self, name, *flat)
    toys.train(kit)
    return names


def test_a_rank_copies_nothing_that_equals_rank_0s(framework):
    first, second = launch(copied_names, 2, framework).results()
    assert ("model" in first, second) == (True, [])
    assert files() == ["model", "optimizer"]


def nan_on_rank_1(kit):
    with onward.start(dir="run", checkpoint_every=1) as run:
        run.track(model=(model := kit.nn.Linear(300, 300)))
        for step in run.steps(steps=3):
            if step.index == 2 and onward.dist.rank() == 1:
                kit.fill(model.bias, float("nan"))


def test_nan_on_another_rank_than_0_is_never_saved():
    job = launch(nan_on_rank_1, 2).wait()
    assert "`model` has weights that are not finite" in job.output
    assert onward.open_run("run").checkpoints[-1] == 2
