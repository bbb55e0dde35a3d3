"""Saving and restoring."""

import contextlib
import functools
import itertools
import re
import shutil
import time
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import onward

from timing import Timed, compare, quiet, quiet_run, steps_by_hand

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
def stall_of_a_run(model, optimizer=None, **settings):
    tracked = {"model": model} | ({"optimizer": optimizer} if optimizer else {})
    with steps_by_hand(tracked, keep=1, checkpoint_every=10**9, **settings) as (run, steps):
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


def with_adam(size):
    """Weights, and Adam's two moments, of 1 GiB in all."""
    model = torch.nn.ParameterList(torch.rand(size) for _ in range((1 << 28) // 3 // size))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.rand_like(parameter)
    optimizer.step()
    return model, optimizer


def time_saves_with_adam():
    model, optimizer = with_adam(1 << 22)
    gradients, x = [each.grad for each in model.parameters()], torch.rand(512, 512)
    state = [*model.parameters(), *(v for s in optimizer.state.values() for v in s.values())]
    copies = [torch.zeros_like(each) for each in state]

    def update():
        """It changes all the state, and leaves no gradient to save."""
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()
        optimizer.zero_grad()

    def compute():
        update()
        for _ in range(100):
            x @ x

    @torch.no_grad()
    def one_copy():
        for copy, each in zip(copies, state, strict=True):
            copy.copy_(each)

    update()
    with stall_of_a_run(model, optimizer=optimizer) as stall:
        title = "Training stalled by a checkpoint of 1 GiB of weights and Adam's state"
        compare(title, lambda: update() or stall(), floor=one_copy, turns=7)

    def ours():
        with onward.start(dir="whole", fresh=True, checkpoint_every=3, keep=1) as run:
            run.track(model=model, optimizer=optimizer)
            for _ in run.steps(steps=9):
                compute()
        shutil.rmtree("whole")

    def with_dcp():
        stager, writing = DefaultStager(StagingOptions(False, True, True, False)), None
        for step in range(1, 10):
            if writing is not None:  # The update would otherwise change what is being copied.
                writing.staging_completion.result()
            compute()
            if step % 3 == 0:
                if writing is not None:
                    writing.upload_completion.result()
                    shutil.rmtree("dcp")
                both = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                writing = dcp.async_save(
                    both, checkpoint_id="dcp", no_dist=True, async_stager=stager
                )
        writing.upload_completion.result()
        shutil.rmtree("dcp")
        stager.close()

    def no_saves():
        for _ in range(9):
            compute()

    title = "A whole run of 9 steps, with 3 saves of that 1 GiB"
    compare(title, ours, {"dcp.async_save": with_dcp}, no_saves, turns=3, above=True)


def time_lora():
    """It counts the bytes that the process writes, and not the time."""
    import accelerate
    import peft
    import transformers

    def written():
        return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])

    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, fan_in_fan_out=True))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    tokens, sizes = torch.randint(50_000, (2, 16)), []
    with quiet_run(checkpoint_every=1) as run, quiet():
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(steps=7):
            while onward.open_run(run.dir).journal()["step"] < step.index:
                time.sleep(0.05)
            sizes.append(written())
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.prepare(model, optimizer)
    before = written()
    accelerator.save_state("accelerate")
    theirs, ours = written() - before, max(b - a for a, b in itertools.pairwise(sizes[2:]))
    cells = f"{ours / 1e6:.2f} MB | Accelerate {theirs / 1e6:.0f} MB | | {ours / theirs:.2%} of it"
    print(f"| Written by a save of distilgpt2 with LoRA, from the third on | {cells} | |")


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
    with steps_by_hand({"model": model}, keep=1, checkpoint_every=10**9) as (run, steps):
        with quiet():
            next(steps)

        def stepping(save):
            if save:
                for parameter in model.parameters():  # Otherwise nothing would be written.
                    parameter.data += 1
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
