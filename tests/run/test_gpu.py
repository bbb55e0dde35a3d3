"""What only a GPU can show. These start new interpreters: CUDA does not survive a fork."""

import subprocess
import sys

import pytest

import onward

from processes import clean_environment

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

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


def train(ranks, *words, status=0):
    launcher = [sys.executable, "-m", "onward", "run", "-n", str(ranks), "train.py"]
    done = subprocess.run(
        [*launcher, *words], env=clean_environment(), capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    return done.stdout.split()[-1:]


@pytest.mark.parametrize("ranks", [1, 2])
def test_cuda_dropout_and_mixed_precision_resume_exactly_also_over_nccl(write, ranks):
    if torch.cuda.device_count() < ranks:
        pytest.skip("this needs two GPUs")
    write("train.py", SCRIPT)
    unbroken = train(1, "--dir=unbroken")
    train(ranks, "--dir=run", "--stop-at=3", "workers=2", status=75)
    assert train(ranks, "--dir=run") == unbroken
    rows = onward.open_run("run").metrics
    assert rows == onward.open_run("unbroken").metrics
    assert len({row["draw"] for row in rows}) == 8


@pytest.mark.parametrize("ranks", [1, 2])
def test_nothing_waits_for_the_device_between_flushes(write, ranks):
    if torch.cuda.device_count() < ranks:
        pytest.skip("this needs two GPUs")
    write("train.py", NO_SYNC)
    train(ranks)
    assert len(onward.open_run("run").metrics) == 20
