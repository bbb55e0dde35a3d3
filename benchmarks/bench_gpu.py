"""On a GPU: steps of real models, waits for the device, and the stall of a large checkpoint.

With REHEARSE=1 it runs at toy sizes on the CPU, which checks this code and measures nothing.
"""

import functools
import itertools
import math
import os
import time
import warnings

import torch
from lightning_fabric import Fabric
from lightning_fabric.loggers import CSVLogger
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import onward

from bench_checkpoints import stall_of_a_run, stall_of_dcp
from timing import Timed, compare, quiet

REAL = not os.environ.get("REHEARSE")
DEVICE = "cuda" if REAL else "cpu"
WHERE = "GPU" if REAL else "A rehearsal, not a measurement"
STEPS = 200 if REAL else 3


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.body = nn.Sequential(
            *(nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()),
            *(nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)),
        )
        wider = nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)
        self.around = nn.Sequential(*(wider if stride > 1 else ()))

    def forward(self, x):
        return (self.body(x) + self.around(x)).relu()


def resnet18():
    """In its usual form for images of 32 by 32."""
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(
        *(nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU()),
        *map(Block, widths, widths[1:]),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)),
    )


class GPT(nn.Module):
    def __init__(self, words=8192, length=256, width=384):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(length, width)
        layer = nn.TransformerEncoderLayer(width, 6, 4 * width, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 6, nn.LayerNorm(width), False)
        self.head = nn.Linear(width, words)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(length))

    def forward(self, x):
        hidden = self.layers(self.words(x) + self.places.weight, self.mask, is_causal=True)
        return self.head(hidden)


def workloads():
    size = 256 if REAL else 4
    images = torch.randn(size * STEPS, 3, 32, 32), torch.randint(10, (size * STEPS,))
    yield "ResNet-18", resnet18, TensorDataset(*images), size
    size = 32 if REAL else 1
    tokens = torch.randint(8192, (size * STEPS, 257))
    yield "a GPT of 17 million parameters", GPT, TensorDataset(tokens[:, :-1], tokens[:, 1:]), size


def update(model, optimizer, batches, backward=torch.Tensor.backward, log=lambda loss: None):
    for x, y in batches:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=REAL):
            loss = cross_entropy(model(x).flatten(0, -2), y.flatten())
        backward(loss), log(loss)
        optimizer.step(), optimizer.zero_grad()
    return loss


def timed(steps):
    """The loop alone, up to the moment when the device has done all its work."""
    began = time.perf_counter()
    last = steps().item()
    return Timed(time.perf_counter() - began, last)


def waits(steps):
    """How often the loop waits for the device. Call it inside a run, which captures warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        steps()
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def with_onward(make, dataset, size, measure=timed):
    with onward.start(dir="run", fresh=True, device="gpu" if REAL else "cpu") as run:
        optimizer = torch.optim.AdamW((model := run.parallel(make())).parameters(), 1e-4)
        run.track(model=model, optimizer=optimizer)
        # One step more than is timed, since the last would include the final checkpoint.
        steps = iter(run.steps(onward.Loader(dataset, size), steps=STEPS + 1))

        def loop():
            for step in itertools.islice(steps, STEPS):
                loss = update(model, optimizer, step, step.backward, lambda x: run.log(loss=x))
            return loss

        result = measure(loop)
        list(steps)
    return result


def with_fabric(make, dataset, size, measure=timed):
    fabric = Fabric(accelerator=DEVICE, devices=1, loggers=CSVLogger("fabric"))
    model, optimizer = fabric.setup(model := make(), torch.optim.AdamW(model.parameters(), 1e-4))
    loader = fabric.setup_dataloaders(DataLoader(dataset, size, True, pin_memory=REAL))
    log = functools.partial(fabric.log, "loss")
    return measure(lambda: update(model, optimizer, loader, fabric.backward, log))


def bare(make, dataset, size, measure=timed, *, loading=True):
    optimizer = torch.optim.AdamW((model := make().to(DEVICE)).parameters(), 1e-4)
    if loading:
        loader = DataLoader(dataset, size, True, pin_memory=REAL)
        batches = ([part.to(DEVICE, non_blocking=True) for part in batch] for batch in loader)
    else:
        batches = zip(*(part.to(DEVICE).split(size) for part in dataset.tensors), strict=True)
    return measure(lambda: update(model, optimizer, batches))


def time_steps():
    if REAL and not torch.cuda.is_available():
        print("| There is no GPU | | | | | |")
        return
    for name, *work in workloads():
        ours, floor = (
            functools.partial(with_onward, *work),
            functools.partial(bare, *work, loading=False),
        )
        peers = {"Fabric": with_fabric, "a bare loop": bare}
        peers = {peer: functools.partial(loop, *work) for peer, loop in peers.items()}
        same = functools.partial(math.isclose, rel_tol=0.1 if REAL else 0.5)
        compare(
            f"{WHERE}: a logged step of {name}", ours, peers, floor, same=same, per=STEPS, turns=3
        )
        if REAL:
            with quiet():
                own = ours(waits)
                theirs = "; ".join(f"{peer} {loop(waits)}" for peer, loop in peers.items())
            print(f"| Its waits for the device, in {STEPS} steps | {own} | {theirs} | | | |")


def time_the_stall():
    if REAL and not torch.cuda.is_available():
        return
    parts = (torch.rand(1 << (25 if REAL else 10), device=DEVICE) for _ in range(80))
    model = nn.ParameterList(parts)
    copies = [torch.empty(part.shape, pin_memory=REAL) for part in model]
    stager = DefaultStager(StagingOptions(REAL, False, False, REAL))

    @torch.no_grad()
    def one_copy():
        for copy, part in zip(copies, model, strict=True):
            copy.copy_(part, non_blocking=True)
        torch.cuda.synchronize() if REAL else None

    with stall_of_a_run(model, device="gpu" if REAL else "cpu") as ours:
        peers = {"dcp.async_save": functools.partial(stall_of_dcp, model, stager)}
        compare(f"{WHERE}: the stall of a 10 GiB checkpoint", ours, peers, one_copy, turns=2)
