"""Saving and restoring."""

import contextlib
import functools
import itertools
import shutil
import time

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import onward

from timing import Timed, compare, quiet, quiet_run

SHAPES = {"1 GiB": (64, 1 << 22), "100 MiB": (100, 1 << 18), "20,000 small tensors": (20_000, 256)}


def make(count, size):
    layers = (torch.nn.ParameterList(torch.rand(size) for _ in range(4)) for _ in range(count // 4))
    blocks = (torch.nn.ModuleList(itertools.islice(layers, 50)) for _ in range(-(-count // 200)))
    return torch.nn.ModuleList(blocks)


def stall_of_dcp(model, stager):
    began = time.perf_counter()
    writing = dcp.async_save(
        model.state_dict(), checkpoint_id="dcp", no_dist=True, async_stager=stager
    )
    stall = time.perf_counter() - began
    getattr(writing, "upload_completion", writing).result()
    shutil.rmtree("dcp")
    return Timed(stall)


@contextlib.contextmanager
def stall_of_a_run(model, **settings):
    with quiet_run(keep=1, **settings) as run:
        run.track(model=model)
        steps = run.steps(steps=1000)
        with quiet():
            next(steps)

        def stall():
            run.save()
            began = time.perf_counter()
            step = next(steps)
            seconds = time.perf_counter() - began
            while onward.open_run(run.dir).journal()["step"] < step.index:
                time.sleep(0.05)
            return Timed(seconds)

        yield stall


def time_the_stall():
    for title, shape in SHAPES.items():
        model = make(*shape)
        copies = [torch.zeros_like(parameter) for parameter in model.parameters()]
        stager = DefaultStager(StagingOptions(False, False, False, False))

        @torch.no_grad()
        def one_copy(model=model, copies=copies):
            for copy, parameter in zip(copies, model.parameters(), strict=True):
                copy.copy_(parameter)

        with stall_of_a_run(model) as ours:
            peers = {"dcp.async_save": functools.partial(stall_of_dcp, model, stager)}
            compare(f"Training stalled by a checkpoint of {title}", ours, peers, one_copy, turns=5)


def time_restoring():
    for title, shape in SHAPES.items():
        saved, model = make(*shape), make(*shape)
        safetensors.torch.save_file(saved.state_dict(), "plain.safetensors")
        with quiet_run() as run, quiet():
            run.track(model=saved)
            for _ in run.steps(steps=1):
                pass

        def restored(restore, model=model):
            last = model[-1][-1][-1].detach().zero_()
            restore(model)
            return last.sum().item()

        def ours(model):
            onward.open_run("run").load(model=model)

        def unverified(model):
            model.load_state_dict(safetensors.torch.load_file("plain.safetensors"))

        def resuming(model=model):
            began = time.perf_counter()
            with onward.start(dir="run") as run:
                run.track(model=model)
                for _ in run.steps(steps=1):
                    pass
            return Timed(time.perf_counter() - began, model[-1][-1][-1].sum().item())

        peers = {"safetensors, unverified": functools.partial(restored, unverified)}
        compare(f"Restoring {title}, verified", functools.partial(restored, ours), peers, turns=5)
        if title == "1 GiB":
            compare(f"A whole resume of {title}, from `start` to the end", resuming, peers, turns=5)


def time_steps_beside_a_write():
    model, x = make(*SHAPES["1 GiB"]), torch.rand(256, 256)
    with quiet_run(keep=1) as run:
        run.track(model=model)
        steps = run.steps(steps=10**6)

        def stepping(save):
            if save:
                run.save()
            saved = next(steps).index * save
            began = time.perf_counter()
            for _ in range(300):
                next(steps), x @ x @ x
            elapsed = time.perf_counter() - began
            while onward.open_run(run.dir).journal()["step"] < saved:
                time.sleep(0.05)
            return Timed(elapsed)

        compare(
            "A step beside the write of 1 GiB",
            lambda: stepping(True),
            floor=lambda: stepping(False),
            per=300,
            turns=5,
        )
