"""What only a GPU can show. These start new interpreters: CUDA does not survive a fork."""

import functools
import os
import subprocess
import sys

import pytest

import onward

from processes import PATIENCE, SUPPORT, environment_with_gpus

torch = pytest.importorskip("torch")

SCRIPT = """
import torch, onward, toys

config = onward.parse_args({"workers": 0})
kit = toys.Kit("torch")
with onward.start(config, exact=True, log_every=4) as run:
    model = run.parallel(kit.net())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(growth_interval=3)
    run.track(model=model, optimizer=optimizer, scaler=scaler)
    loader = onward.Loader(toys.Noisy(kit), 12, micro_batch_size=3, num_workers=config.workers)
    for step in run.steps(loader, steps=8):
        for x, y in step:
            assert x.is_cuda
            with torch.autocast("cuda", torch.float16):
                loss = kit.loss(model, x, y)
            step.backward(scaler.scale(loss))
            run.log(loss=loss, draw=torch.rand((), device=run.device))
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    onward.dist.print("bits", kit.bits(model, optimizer))
"""

NO_SYNC = """
import torch, onward, toys

kit, meter = toys.Kit("torch"), onward.Meter()
with onward.start(dir="run", log_every=10) as run:
    model = run.parallel(kit.net())
    optimizer = torch.optim.AdamW(model.parameters())
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(onward.Loader(toys.arrays(), 8, micro_batch_size=4), steps=20):
        torch.cuda.set_sync_debug_mode("error" if 10 <= step.index < 19 else "default")
        for x, y in step:
            step.backward(loss := kit.loss(model, x, y))
            run.log(loss=loss, accuracy=onward.accuracy(model(x), y))
            meter.update(loss, len(x))
        onward.set_lr(optimizer, 0.01)
        kit.update(optimizer)
assert meter.count == 160
"""


def printed(code, environment):
    words = [sys.executable, "-c", code]
    return subprocess.check_output(words, env=environment, text=True, timeout=PATIENCE)


@functools.cache
def gpus():
    """This process cannot count them, since they are hidden from it."""
    if not torch.backends.cuda.is_built():
        return 0
    return int(printed("import torch; print(torch.cuda.device_count())", environment_with_gpus()))


SEEN = """
import os, conftest, processes

for each in os.environ, processes.clean_environment(), processes.environment_with_gpus():
    print(repr(each.get("CUDA_VISIBLE_DEVICES")))
"""


@pytest.mark.parametrize("given", [{}, {"CUDA_VISIBLE_DEVICES": "2,3"}])
def test_the_machines_gpus_are_hidden_from_all_tests_but_these(given):
    paths = {"PYTHONPATH": f"{SUPPORT}{os.pathsep}{SUPPORT.parents[1]}"}
    names = os.environ.keys() - {"CUDA_VISIBLE_DEVICES", "TEST_HIDDEN_GPUS"}
    seen = printed(SEEN, {name: os.environ[name] for name in names} | paths | given)
    assert seen.split() == ["''", "''", repr(given.get("CUDA_VISIBLE_DEVICES"))]


def train(ranks, *words, status=0):
    launcher = [sys.executable, "-m", "onward", "run", "-n", str(ranks), "train.py"]
    done = subprocess.run(
        [*launcher, *words], env=environment_with_gpus(), capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    return done.stdout.split()[-1:]


@pytest.mark.parametrize("ranks", [1, 2])
def test_cuda_dropout_and_mixed_precision_resume_exactly_also_over_nccl(write, ranks):
    if gpus() < ranks:
        pytest.skip("this needs a GPU for each rank")
    write("train.py", SCRIPT)
    unbroken = train(1, "--dir=unbroken")
    train(ranks, "--dir=run", "--stop-at=3", "workers=2", status=75)
    assert train(ranks, "--dir=run") == unbroken
    rows = onward.open_run("run").metrics
    assert rows == onward.open_run("unbroken").metrics
    assert len({row["draw"] for row in rows}) == 8


@pytest.mark.parametrize("ranks", [1, 2])
def test_nothing_waits_for_the_device_between_flushes(write, ranks):
    if gpus() < ranks:
        pytest.skip("this needs a GPU for each rank")
    write("train.py", NO_SYNC)
    train(ranks)
    assert len(onward.open_run("run").metrics) == 20
