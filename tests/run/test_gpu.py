"""What only a GPU can show. These start new interpreters: CUDA does not survive a fork."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

import onward
from onward.rundir import timing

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


def needs(count):
    if gpus() < count:
        pytest.skip(f"this needs {count} GPUs" if count > 1 else "this needs a GPU")


def launched(script, ranks, *words, **variables):
    launcher = [sys.executable, "-m", "onward", "run", "-n", str(ranks), script]
    environment = environment_with_gpus() | variables
    return subprocess.run(
        [*launcher, *words], env=environment, capture_output=True, text=True, timeout=280
    )


def train(ranks, *words, status=0):
    done = launched("train.py", ranks, *words)
    assert done.returncode == status, done.stderr
    return done.stdout.split()[-1:]


@pytest.mark.parametrize("ranks", [1, 2])
def test_cuda_dropout_and_mixed_precision_resume_exactly_also_over_nccl(write, ranks):
    needs(ranks)
    write("train.py", SCRIPT)
    unbroken = train(1, "--dir=unbroken")
    train(ranks, "--dir=run", "--stop-at=3", "workers=2", status=75)
    assert train(ranks, "--dir=run") == unbroken
    rows = onward.open_run("run").metrics
    assert rows == onward.open_run("unbroken").metrics
    assert len({row["draw"] for row in rows}) == 8


@pytest.mark.parametrize("ranks", [1, 2])
def test_nothing_waits_for_the_device_between_flushes(write, ranks):
    needs(ranks)
    write("train.py", NO_SYNC)
    train(ranks)
    assert len(onward.open_run("run").metrics) == 20


def on_gpu(work, *words, ranks=1, **variables):
    """With several ranks, all share the first GPU, and exchange its tensors over gloo."""
    needs(1)
    if ranks > 1:
        words, variables = (*words, f"--device={','.join('0' * ranks)}"), {"GLOO": "1", **variables}
    return launched(SUPPORT / "on_gpu.py", ranks, f"work={work}", *words, **variables)


def bits_of(done):
    assert done.returncode == 0, done.stderr
    device, bits = done.stdout.split()[-2:]
    assert device == "cuda"
    return bits


ON_ONE_RANK = [
    *("convolutions", "attention", "attention in float32", "lstm", "upsampling"),
    *("compiled", "captured", "own loop"),
]


@pytest.mark.parametrize(
    ("work", "ranks"),
    [*((work, 1) for work in ON_ONE_RANK), ("convolutions", 3), ("own loop", 3)],
)
def test_a_crash_changes_no_bit_with_the_default_settings(work, ranks):
    unbroken = bits_of(on_gpu(work, "--dir=unbroken", ranks=ranks))
    crashed = on_gpu(work, "--dir=run", ranks=ranks, KILL_AT="7")
    assert crashed.returncode != 0
    resumed = on_gpu(work, "--dir=run", ranks=ranks)
    assert bits_of(resumed) == unbroken
    assert "repeated the last attempt bit for bit" in resumed.stderr, crashed.stderr
    assert "no deterministic kernel" not in resumed.stderr
    assert timing.windows_in(Path("run", timing.name_of(2)).read_bytes())[-1].device_memory > 0
    assert onward.open_run("run").metrics == onward.open_run("unbroken").metrics


def test_the_fastest_kernels_do_give_other_bits_so_that_comparison_can_fail():
    first, second = (on_gpu("attention", f"--dir={n}", "--deterministic=false") for n in "ab")
    assert bits_of(first) != bits_of(second)


def test_exact_gives_the_bits_of_one_rank_on_three_that_share_the_gpu():
    alone = bits_of(on_gpu("convolutions", "--dir=alone", "--exact"))
    assert bits_of(on_gpu("convolutions", "--dir=three", "--exact", ranks=3)) == alone


def test_an_operation_with_no_deterministic_kernel_is_named_or_refused():
    done = on_gpu("no deterministic kernel", "--dir=named")
    assert bits_of(done)
    assert done.stderr.count("`adaptive_avg_pool2d_backward_cuda` has no deterministic") == 1
    refused = on_gpu("no deterministic kernel", "--dir=refused", "--deterministic=strict")
    assert refused.returncode == 1
    assert "adaptive_avg_pool2d_backward_cuda" in refused.stderr


def test_a_run_moves_from_the_gpu_to_the_cpu_and_back():
    assert on_gpu("convolutions", "--dir=run", "--stop-at=3").returncode == 75
    on_cpu = on_gpu("convolutions", "--dir=run", "--stop-at=4", "--device=cpu")
    assert on_cpu.returncode == 75, on_cpu.stderr
    assert bits_of(on_gpu("convolutions", "--dir=run"))
    assert [row["step"] for row in onward.open_run("run").metrics] == list(range(1, 11))


@pytest.mark.parametrize(
    "call",
    [
        "train('fsdp+tp', meta=True, dropout=0.2)",
        "train('tp+sp', dropout=0.2)",
        "pipeline(norm=True, dropout=0.2)",
    ],
)
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_model_on_a_mesh_resumes_to_the_same_bits_over_nccl(write, call, ranks):
    needs(ranks)
    bits = "hashlib.sha256(b''.join(x.tobytes() for x in weights.values())).hexdigest()"
    lines = ["import hashlib, onward, plans", "onward.parse_args({})", f"weights = plans.{call}[0]"]
    write("train.py", "\n".join([*lines, f"onward.dist.print({bits})"]))
    unbroken = train(ranks, "--dir=unbroken")
    train(ranks, "--dir=run", "--stop-at=2", status=75)
    assert train(ranks, "--dir=run") == unbroken
