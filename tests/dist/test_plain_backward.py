"""A plain `backward` within `run.epochs`, `run.gather`, and DataLoaders on several ranks."""

import pickle

import numpy as np
import pytest

import onward
from onward import dist

import toys
from processes import launch
from resuming import moved


def data_parallel(kit, own_ddp=False, norm=True, **settings):
    """It updates on every second batch, and its epochs have three."""
    import contextlib

    class Noisy(toys.Noisy, kit.data.Dataset):
        pass

    with onward.start(**{"dir": "run", **settings}) as run:
        dist.barrier()
        bare, data, hook_calls = kit.net(norm), Noisy(kit, 36), []
        if kit.is_torch:
            sampler = kit.data.DistributedSampler(data)
            loader = kit.data.DataLoader(data, 4, sampler=sampler)
            model = kit.nn.parallel.DistributedDataParallel(bare) if own_ddp else run.parallel(bare)
        else:
            sampler = kit.data.DistributedBatchSampler(data, 4, shuffle=True)
            loader = kit.data.DataLoader(data, batch_sampler=sampler)
            model = kit.lib.DataParallel(bare) if own_ddp else run.parallel(bare)
        if own_ddp and kit.is_torch:
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

            def hook(state, bucket):
                hook_calls.append(1)
                return allreduce_hook(state, bucket)

            model.register_comm_hook(None, hook)
        optimizer = kit.optimizer("Adam", model.parameters(), 0.05)
        scaler = kit.lib.amp.GradScaler("cpu", growth_interval=2) if kit.is_torch else None
        run.track(model=model, optimizer=optimizer, scaler=[scaler])
        for epoch in run.epochs(3):
            sampler.set_epoch(epoch)
            for i, (x, y) in run.batches(loader):
                updates = (3 * epoch + i) % 2
                with contextlib.nullcontext() if updates else model.no_sync():
                    loss = kit.loss(model, x, y)
                    (scaler.scale(loss) if scaler else loss).backward()
                if updates and scaler:
                    scaler.unscale_(optimizer)
                    kit.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                    scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
                elif updates:
                    kit.update(optimizer)
                run.log(loss=loss)
            with run.evaluate("test", kit.data.DataLoader(Noisy(kit, 7), batch_size=2)) as test:
                for x, y in test:  # The ranks have unequal numbers of batches.
                    with kit.lib.enable_grad():
                        (kit.loss(model, x, y) * 0).backward()
                    test.collect(y=y)
            assert kit.array(test.results["y"]).tolist() == toys.arrays(7)[1].tolist()
    assert len(set(dist.gather(kit.bits(bare)))) == 1
    assert bool(hook_calls) == (own_ddp and kit.is_torch)
    return kit.bits(bare, optimizer), onward.open_run(run.dir).metrics


@pytest.mark.parametrize("own_ddp", [False, True])
def test_it_resumes_exactly_on_three_ranks_from_within_an_accumulation(framework, own_ddp):
    options = {"framework": framework, "own_ddp": own_ddp}
    unbroken = moved(data_parallel, [(3, None)], dir="unbroken", **options)
    assert moved(data_parallel, [(3, 1), (3, 5), (3, None)], **options) == unbroken


def test_another_number_of_ranks_is_refused():
    launch(data_parallel, 2, stop_at=5).wait()
    assert "trained on 2 ranks, and now has 3" in launch(data_parallel, 3).wait().output


def gradients(kit, lengths):
    """Of a loss of the rank's own part, and of a contrastive loss. One layer is used by rank 0."""
    with onward.start(dir=f"run{len(lengths)}") as run:
        model = run.parallel(kit.nn.Sequential(*(kit.nn.Linear(6, 6) for _ in range(3))))
        run.track(model=model)
        x, rank, found = kit.tensor(toys.arrays(6)[0]), dist.rank(), []
        for epoch in run.epochs(2):
            if epoch:
                z = run.gather(model[0](x[sum(lengths[:rank]) :][: lengths[rank]]))
                ((z @ z.T).tanh() * kit.tensor(np.arange(36.0).reshape(6, 6))).mean().backward()
            else:
                loss = model[0](x[rank :: len(lengths)]).tanh().mean()
                (loss + len(lengths) * model[1](x).mean() if rank == 0 else loss).backward()
            found.append(kit.gradients(model))
    return found


def test_the_gradient_is_that_of_one_process_on_the_whole_batch(framework):
    [alone] = launch(gradients, 1, framework, lengths=[6]).results()
    assert alone[0]["2.weight"] is None
    for of_rank in launch(gradients, 3, framework, lengths=[3, 1, 2]).results():
        for ours, expected in zip(of_rank, alone, strict=True):
            assert ours.pop("2.weight") is ours.pop("2.bias") is None
            for name, gradient in ours.items():
                np.testing.assert_allclose(gradient, expected[name], rtol=1e-4, atol=1e-5)


def mistaken(kit, mistake, own_ddp=False):
    with onward.start(dir="run", log_every=50) as run:
        dist.barrier()
        model, rank = kit.net(norm=mistake == "skip", dropout=0), dist.rank()
        model = kit.nn.parallel.DistributedDataParallel(model) if own_ddp else run.parallel(model)
        run.track(model=model)
        rows = {"same": range(8), "unequal": range(8 + rank)}.get(mistake, range(rank, 16, 2))
        loader = kit.data.DataLoader([np.float32([[n] * 6] * 2) for n in rows], batch_size=None)
        for _ in run.epochs(1):
            for i, x in run.batches(loader):
                if not (mistake == "skip" and (i, rank) == (5, 1)) and (mistake, i) != (
                    "turns",
                    4 + rank,
                ):
                    model(x).sum().backward()


@pytest.mark.parametrize(
    ("framework", "mistake", "own_ddp", "expected"),
    [
        ("torch", "skip", False, "called `backward` unequally often"),
        ("torch", "skip", True, "called `backward` unequally often"),
        ("paddle", "skip", False, "called `backward` unequally often"),
        ("torch", "turns", False, "called `backward` unequally often"),
        ("torch", "same", False, "All ranks get the same batches"),
        ("torch", "unequal", False, "unequal numbers of batches (8, 9)"),
    ],
)
def test_a_mistake_is_an_error_and_never_a_hang(framework, mistake, own_ddp, expected):
    job = launch(mistaken, 2, framework, mistake=mistake, own_ddp=own_ddp).wait()
    assert (0 in job.statuses, expected in job.output) == (False, True), job.output


def draws(kit, seed):
    with onward.start(dir=str(seed)) as run:
        if seed is not None:
            kit.seed(7 + seed * dist.rank())
        run.track(state={})
        for _ in run.epochs(1):
            head = kit.draw()
            for _ in run.batches(onward.Loader(range(2), 2)):
                body = kit.draw()
    return head, body


@pytest.mark.parametrize(("seed", "is_alike"), [(None, False), (0, True), (1, False)])
def test_draws_differ_by_rank_unless_the_script_seeded_all_alike(framework, seed, is_alike):
    first, second = launch(draws, 2, framework, seed=seed).results()
    assert (first[0] == second[0], first[1] == second[1]) == (is_alike, False)


def evaluated(kit):
    import torch

    rows = kit.data.TensorDataset(torch.arange(11))
    samplers = [
        {
            "sampler": kit.data.DistributedSampler(rows, 2, dist.rank()),
            "batch_size": 2,
            "drop_last": True,
        },
        {"sampler": kit.data.SubsetRandomSampler([9, 2, 4]), "batch_size": 2},
        {"batch_sampler": [[0, 1, 2], [3], [4, 5]]},
    ]
    found = []
    with onward.start(dir="run") as run:
        for options in samplers:
            with run.evaluate("test", kit.data.DataLoader(rows, **options)) as test:
                for [x] in test:
                    test.collect(x=x), test.log(mean=x.float().mean())
            found.append((test.results["x"].tolist(), test.results["mean"]))
    return found


def test_an_evaluation_counts_each_sample_of_a_dataloader_once():
    expected = [(list(range(11)), 5), ([2, 4, 9], 5), (list(range(6)), 2.5)]
    assert launch(evaluated, 2).results() == [expected] * 2


def test_a_parallel_model_can_still_be_pickled_without_onward(torch_kit):
    torch = torch_kit.lib
    with onward.start(dir="run") as run:
        model = run.parallel(torch.nn.Linear(1, 1))
        with model.no_sync():
            assert pickle.loads(pickle.dumps(model))(torch.ones(1)) == model(torch.ones(1))
    assert b"onward" not in pickle.dumps(model)
