"""The time from the launch of a script to the end of its first step, after a kill."""

import functools
import subprocess
import sys
import time
from pathlib import Path

from timing import Timed, compare

# Each script is killed in step `crash`, and has saved 10 steps before. Launched again, it prints
# the time at which it has taken a step, and is killed again.
SETUP = """
import os, sys, time, torch
from torch.utils.data import DataLoader
width, samples, crash, is_again = map(int, sys.argv[1:])
sys.argv[1:] = []
def build():
    model = torch.nn.Sequential(torch.nn.Linear(8, width), torch.nn.Linear(width, width))
    loader = DataLoader(range(samples), 256, shuffle=True)
    return model, torch.optim.AdamW(model.parameters()), loader
def train(model, optimizer, batch, i):
    if i >= crash - 12:
        model(batch.float().reshape(-1, 8)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    if is_again or i == crash:
        print(i, time.time(), flush=True)
        time.sleep(0 if is_again else 5)
        os.kill(os.getpid(), 9)
"""
ONWARD = """
import onward
run = onward.start(dir=f"onward-{width}", checkpoint_every=crash - 10)
model, optimizer, loader = build()
run.track(model=model, optimizer=optimizer)
for i, batch in run.batches(loader):
    train(model, optimizer, batch, i)
"""
ACCELERATE = """
import accelerate
accelerator, first = accelerate.Accelerator(cpu=True), is_again * (crash - 10)
model, optimizer, loader = accelerator.prepare(*build())
if is_again:
    accelerator.load_state(f"accelerate-{width}")
for i, batch in enumerate(accelerator.skip_first_batches(loader, first), first):
    train(model, optimizer, batch, i)
    if i == crash - 11:
        accelerator.save_state(f"accelerate-{width}")
"""
FABRIC = """
from lightning_fabric import Fabric
from torchdata.stateful_dataloader import StatefulDataLoader as DataLoader
fabric, (model, optimizer, loader) = Fabric(accelerator="cpu"), build()
state = {"model": model, "optimizer": optimizer, "loader": loader}
if is_again:
    fabric.load(f"fabric-{width}.pt", state)
for i, batch in enumerate(loader, is_again * (crash - 10)):
    train(model, optimizer, batch, i)
    if i == crash - 11:
        fabric.save(f"fabric-{width}.pt", state)
"""
FLOOR = """
model, optimizer, _ = build()
train(model, optimizer, torch.arange(256), crash - 10 if is_again else crash)
"""


def launch(name, *numbers):
    began = time.time()
    words = [sys.executable, f"{name}.py", *map(str, numbers)]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == -9, done.stderr
    step, ended = done.stdout.splitlines()[-1].split()
    return Timed(float(ended) - began, step)


def time_a_restart():
    scripts = {"ours": ONWARD, "first": ACCELERATE, "second": FABRIC, "floor": FLOOR}
    for width, samples in ((1500, 1_280_000), (4750, 12_800_000)):
        numbers = width, samples, samples // 256 * 9 // 10
        for name, text in scripts.items():
            Path(f"{name}.py").write_text(SETUP + text)
            launch(name, *numbers, 0)
        ours, first, second, floor = (functools.partial(launch, x, *numbers, 1) for x in scripts)
        compare(
            f"From launch to the first step after a kill: {width**2 * 12 / 1e6:.0f} MB of state, "
            f"late in {samples:,} samples",
            ours,
            {"Accelerate": first, "Fabric with torchdata": second},
            floor,
            turns=5,
        )
