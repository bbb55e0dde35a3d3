"""A step under each of torch's plans, on four ranks, against the same plan in plain torch."""

import functools
import itertools
import os
import statistics
import sys
import time
from pathlib import Path

import torch
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform
from torch.nn.parallel import DistributedDataParallel

import onward
from onward import dist

from timing import Timed, compare, quiet, quiet_run

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import plans

STEPS, BATCH, WIDTH, LENGTH = 8, 16, 128, 32
DATA = plans.tokens(1024, LENGTH)


def median_step(steps):
    """Both contenders live in one run, whose sync points the plain loop does not pass."""
    dist.barrier()
    times = [time.perf_counter() for _ in itertools.islice(steps, STEPS + 1)]
    return Timed(statistics.median(b - a for a, b in itertools.pairwise(times)))


def own_batches(data_rank, data_size):
    for rows in itertools.cycle(torch.randperm(len(DATA[0])).split(BATCH)):
        yield [column[rows.chunk(data_size)[data_rank]] for column in DATA]


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def adam(model):
    return torch.optim.AdamW(model.parameters(), 1e-4, foreach=False)


def side_by_side(title, run, ours, theirs):
    compare(
        f"A step on 4 ranks: {title}",
        functools.partial(median_step, ours),
        {"plain torch": functools.partial(median_step, theirs)},
        turns=11,
        show=dist.is_main(),
    )
    run.stop()
    with quiet():
        list(ours)


def time_plans():
    for plan in os.environ.get("PLANS", " ".join(plans.FIVE)).split():
        with quiet_run(checkpoint_every=10**9) as run:
            with quiet():
                mesh = run.mesh(**plans.MESHES[plan])
            model, plain = (plans.spread(plans.Transformer(WIDTH), mesh, plan) for _ in range(2))
            run.track(model=run.parallel(model), optimizer=(optimizer := adam(model)))
            if plan == "tp+sp":  # torch's own way to put DDP around tensor parallelism.
                _pre_dp_module_transform(plain)
            if "sdp" not in plan:
                plain = DistributedDataParallel(plain, process_group=mesh["dp"].get_group())
            peers = 2 if "tp" in plan else 1
            batches = own_batches(dist.rank() // peers, dist.world_size() // peers)

            def ours(model=model, optimizer=optimizer, run=run):
                for step in run.steps(onward.Loader(DATA, BATCH), steps=10**6):
                    for x, y, _ in step:
                        step.backward(loss := plans.loss_of(model(x), y))
                        run.log(loss=loss)
                    yield update(optimizer)

            def theirs(model, optimizer, batches):
                for x, y, _ in batches:
                    plans.loss_of(model(x), y).backward()
                    yield update(optimizer)

            run.ignore(plain, other := adam(plain), batches, loop := theirs(plain, other, batches))
            side_by_side(plan, run, ours(), loop)


def time_a_pipeline():
    with quiet_run(checkpoint_every=10**9) as run:
        with quiet():
            mesh = run.mesh(pp=2, dp=-1)
        number, group = mesh["pp"].get_local_rank(), mesh["pp"].get_group()
        model, plain = (plans.Transformer(WIDTH).keep_stage(number, 2) for _ in range(2))
        run.track(model=run.parallel(model), optimizer=(optimizer := adam(model)))
        shapes = torch.zeros(BATCH // 4, LENGTH, WIDTH, requires_grad=True)
        ends = (
            DATA[0][: BATCH // 4],
            shapes,
            torch.zeros(BATCH // 4, LENGTH, plans.WORDS, requires_grad=True),
        )

        def steps_of(model, optimizer, steps):
            stage = PipelineStage(
                model, number, 2, run.device, *ends[number : number + 2], group=group
            )
            schedule = ScheduleGPipe(stage, 2, plans.loss_of)
            for step in steps:
                for x, y, _ in step:
                    schedule.step(target=y) if number else schedule.step(x)
                yield update(optimizer)

        plain = DistributedDataParallel(plain, process_group=mesh["dp"].get_group())
        batches = ([batch] for batch in own_batches(mesh["dp"].get_local_rank(), 2))
        run.ignore(plain, other := adam(plain), batches, theirs := steps_of(plain, other, batches))
        ours = steps_of(model, optimizer, run.steps(onward.Loader(DATA, BATCH), steps=10**6))
        side_by_side("a pipeline of two stages", run, ours, theirs)
