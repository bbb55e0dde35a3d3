"""Two ranks over gloo."""

import functools
import itertools
import os
import time

import mmengine.dist
import numpy as np
import torch
import torch.distributed

import onward
from onward import dist

import timing
from timing import Timed, quiet_run


def compare(title, ours, peers, floor=None, **options):
    def together(contender):
        def timed():
            dist.barrier()
            began = time.perf_counter()
            result = contender()
            return (
                result if isinstance(result, Timed) else Timed(time.perf_counter() - began, result)
            )

        return timed

    peers = {name: together(peer) for name, peer in peers.items()}
    timing.compare(
        title, together(ours), peers, floor and together(floor), show=dist.is_main(), **options
    )


def time_a_mean():
    for names in (20, 200):
        values = {f"metric{n:03}": torch.tensor(float(n + dist.rank())) for n in range(names)}

        def ours(values=values):
            return [dist.mean(values) for _ in range(100)][-1]["metric001"].item()

        def with_mmengine(values=values):
            for _ in range(100):
                mmengine.dist.all_reduce_dict(means := dict(values), "mean")
            return means["metric001"].item()

        def one_all_reduce(flat=torch.stack(list(values.values()))):  # noqa: B008
            for _ in range(100):
                torch.distributed.all_reduce(sums := flat.clone())
            return sums[1].item() / 2

        compare(
            f"The mean of {names} metrics over 2 ranks",
            ours,
            {"MMEngine": with_mmengine},
            one_all_reduce,
            per=100,
        )


def time_a_gather():
    for megabytes in (32, 320):
        array = np.full(megabytes * 250_000, dist.rank(), np.float32)
        rows = torch.from_numpy(np.stack([array, array]))

        def with_torch(array=array):
            torch.distributed.all_gather_object(found := [None, None], {"array": array})
            return [each["array"][-1] for each in found]

        def bytes_alone(rows=rows):
            for rank, row in enumerate(rows):
                torch.distributed.broadcast(row, rank)
            return rows[:, -1].tolist()

        compare(
            f"Gathering an object of {megabytes} MB",
            lambda array=array: [each["array"][-1] for each in dist.gather({"array": array})],
            {"torch": with_torch},
            bytes_alone,
            turns=5 if megabytes < 100 else 2,
        )


def time_training():
    steps, size = 22, 128
    torch.manual_seed(0)
    data = torch.randn(steps * size, 1024)
    folder = dist.broadcast(os.path.abspath("run"))

    def make():
        torch.manual_seed(0)
        widths = [1024, 2048, 2048, 2048, 10]
        model = torch.nn.Sequential(*itertools.starmap(torch.nn.Linear, itertools.pairwise(widths)))
        return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def timed(each_step, model):
        """The first two steps set DDP up."""
        moments = [time.perf_counter() for _ in each_step]
        return Timed(moments[-1] - moments[1], model[0].weight.detach().clone())

    def stock():
        model, optimizer = make()
        parallel = torch.nn.parallel.DistributedDataParallel(model)

        def each_step():
            for batch in data.split(size):
                parallel(batch.chunk(2)[dist.rank()]).square().mean().backward()
                optimizer.step(), optimizer.zero_grad()
                yield

        return timed(each_step(), model)

    def ours(exact):
        with quiet_run(dir=folder, exact=exact) as run:
            model, optimizer = make()
            run.track(model=run.parallel(model), optimizer=optimizer)

            def each_step():
                loader = onward.Loader(data, size, micro_batch_size=size // 2, shuffle=False)
                for step in run.steps(loader, steps=steps):
                    for x in step:
                        step.backward(loss := model(x).square().mean())
                        run.log(loss=loss)
                    optimizer.step(), optimizer.zero_grad()
                    yield

            return timed(each_step(), model)

    for exact in (False, True):
        compare(
            f"A step of 10.5 million parameters on 2 ranks{', `exact`' * exact}",
            functools.partial(ours, exact),
            {"stock DDP": stock},
            same=functools.partial(torch.allclose, atol=1e-6),
            per=steps - 2,
            turns=5,
        )
