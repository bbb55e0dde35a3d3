"""A step under each of torch's plans, on four ranks, against the same plan in plain torch."""

import functools
import itertools
import os
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform
from torch.nn.parallel import DistributedDataParallel

import onward
from onward import dist

from timing import Timed, compare, quiet, quiet_run

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import plans

STEPS, BATCH, WIDTH, LENGTH = 5, 16, 128, 32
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
    """One call for all is fastest on DTensors, and refuses a mix of those and plain tensors."""
    is_uniform = len({type(parameter) for parameter in model.parameters()}) == 1
    return torch.optim.AdamW(model.parameters(), 1e-4, foreach=is_uniform)


def side_by_side(title, run, ours, theirs):
    compare(
        f"A step on 4 ranks: {title}",
        functools.partial(median_step, ours),
        {"plain torch": functools.partial(median_step, theirs)},
        turns=41,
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


def time_checkpoints():
    """Against torch's distributed checkpoint, from the call until the files are complete."""
    for width in (256, 832):

        def build(mesh, width=width):
            model = plans.spread(plans.Transformer(width), mesh, "fsdp+tp")
            for parameter in model.parameters():
                parameter.grad = torch.ones_like(parameter)
            update(optimizer := adam(model))
            return model, optimizer

        def ours(fresh):
            with onward.start(dir="sharded", fresh=fresh) as run:
                model, optimizer = build(run.mesh(**plans.MESHES["fsdp+tp"]))
                dist.barrier()
                began = time.perf_counter()
                run.track(model=run.parallel(model), optimizer=optimizer)
                for _ in run.steps(steps=1):
                    began = time.perf_counter()
                return Timed(time.perf_counter() - began)

        def theirs(is_saving):
            with onward.start(dir="plain", fresh=True) as run:
                model, optimizer = build(run.mesh(**plans.MESHES["fsdp+tp"]))
                dist.barrier()
                began, state = time.perf_counter(), get_state_dict(model, optimizer)
                (dcp.save if is_saving else dcp.load)(
                    dict(zip("mo", state, strict=True)), checkpoint_id="dcp"
                )
                if not is_saving:
                    set_state_dict(
                        model, optimizer, model_state_dict=state[0], optim_state_dict=state[1]
                    )
                return Timed(time.perf_counter() - began)

        size = sum(x.numel() for x in plans.Transformer(width).parameters()) * 12 / 1e6
        for work, is_saving in (("Saving", True), ("Restoring", False)):
            compare(
                f"{work} {size:.0f} MB under fsdp+tp on 4 ranks, with the checks",
                functools.partial(ours, is_saving),
                {"dcp": functools.partial(theirs, is_saving)},
                turns=5,
                show=dist.is_main(),
            )
