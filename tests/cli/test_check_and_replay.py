"""`onward check` and `onward replay`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import onward

from processes import Job, clean_environment, command, wait_for

SCRIPT = """
import copy, os, time, numpy as np, torch, onward

config = onward.parse_args({"flaw": "none", "gone": 1})
with onward.start(config, checkpoint_every=4, mirror="copies") as run:
    x = torch.randn(64, 3)
    x[37] = 1000 if config.flaw == "sample" else 1
    model = run.parallel(torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(3, 3)))
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    ema, rng, began = copy.deepcopy(model), np.random.default_rng(0), 0.0
    objects = dict(model=model, optimizer=optimizer, scheduler=scheduler, ema=ema, rng=rng)
    run.track(**{name: thing for name, thing in objects.items() if name != config.flaw})
    del objects
    for step in run.steps(onward.Loader(x, 4, micro_batch_size=2), epochs=1):
        for batch in step:
            noise = os.getpid() * 1e-5 * (config.flaw == "kernel")
            noise += onward.dist.world_size() ** 4 * (config.flaw == "ranks")
            loss = (model(batch) + rng.random() * (config.flaw == "rng") + noise).square().mean()
            step.backward(loss)
            run.log(loss=loss)
        optimizer.step(), optimizer.zero_grad(), scheduler.step()
        ema[1].weight.data.lerp_(model[1].weight.data, 0.1)
        began = time.time()
"""


@pytest.mark.parametrize(
    ("flaw", "expected"),
    [
        (
            "optimizer",
            r"step 4 in `model.1.weight`.*\nLikely cause: an untracked optimizer: `optimizer`",
        ),
        (
            "scheduler",
            r"step 4 in `optimizer`.*\nLikely cause: an untracked scheduler: `scheduler`",
        ),
        ("ema", r"\nLikely cause: an untracked model, such as an EMA copy: `ema`"),
        ("rng", r"step 4 in .* the logged `loss`.*\nLikely cause: a private generator: `rng`"),
        ("kernel", r"step 1 in .*\nLikely cause: a kernel that is not deterministic"),
    ],
)
def test_check_names_the_step_the_tensor_and_the_cause(write, flaw, expected):
    done = command("check", write("train.py", SCRIPT), f"flaw={flaw}")
    assert (done.returncode, done.stdout.count("Likely cause")) == (1, 1), done.stdout + done.stderr
    assert re.search(expected, done.stdout), done.stdout
    assert [path.name for path in Path().iterdir()] == ["train.py"]


def test_check_passes_the_starters(framework):
    command("new", ".", *(["--paddle"] if framework == "paddle" else []))
    done = command("check", "train.py")
    assert (done.returncode, done.stdout[:18]) == (0, "It resumes exactly"), (
        done.stdout + done.stderr
    )


@pytest.mark.parametrize(
    ("flaw", "status", "expected"),
    [("none", 0, "on one rank"), ("ranks", 1, "depends on the rank")],
)
def test_check_on_another_number_of_ranks(write, flaw, status, expected):
    done = command("check", "-n", 2, "--steps", 2, write("train.py", SCRIPT), f"flaw={flaw}")
    assert (done.returncode, expected in done.stdout) == (status, True), done.stdout + done.stderr
    assert "It resumes exactly on 2 ranks" in done.stdout


def test_replay_reproduces_a_bad_samples_loss_and_names_it(write):
    def stored():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    Job(
        [write("train.py", SCRIPT), "flaw=sample", "~gone", "--dir=run", "--keep=9", "--fresh"]
    ).succeed()
    spike, before = max(onward.open_run("run").metrics, key=lambda row: row["loss"]), stored()
    done = command("replay", "run", "--step", spike["step"], "--each", "--json")
    found = json.loads(done.stdout or done.stderr)
    assert found["values"] == found["recorded"] == {"loss": spike["loss"]}
    assert max(found["each"], key=lambda part: part["values"]["loss"])["samples"] == [37]
    assert 37 in max(found["micro_batches"], key=lambda part: part["values"]["loss"])["samples"]
    words = [sys.executable, "-m", "onward", "replay", "run", "--step", "7", "--debug"]
    typed = "p 'at', step.index\ncontinue\n"
    text = subprocess.run(
        words, input=typed, env=clean_environment(), capture_output=True, text=True
    ).stdout
    assert all(
        part in text
        for part in ("from step 4", "('at', 6)", "Step 7 has the samples [", "(as recorded)")
    ), text
    assert stored() == before


def test_replay_takes_the_config_that_the_step_had(write):
    script = """
import random, onward
with onward.start(onward.parse_args(dict(lr=0.1)), dir="run") as run:
    for step in run.steps(steps=4):
        run.log(lr=run.config.lr, draw=random.random())
"""
    Job([write("train.py", script), "--stop-at=2"], framework="none").wait()
    Job(["train.py", "--resume", "run", "lr=0.9", "--seed=3"], framework="none").succeed()
    for step, lr in ((2, 0.1), (3, 0.9)):
        found = json.loads(command("replay", "run", "--step", step, "--json").stdout)
        assert (found["values"], found["values"]["lr"], found["changes"]) == (
            found["recorded"],
            lr,
            [],
        )


def test_a_check_that_is_ended_leaves_no_scratch_folder(write, tmp_path):
    script = write("train.py", "import time, onward\nonward.start()\ntime.sleep(600)")
    (scratch := tmp_path / "scratch").mkdir()
    words = [sys.executable, "-m", "onward", "check", script]
    with subprocess.Popen(words, env=clean_environment(TMPDIR=scratch)) as checking:
        wait_for(lambda: list(scratch.glob("*/unbroken/run/run.json")))
        checking.terminate()
    assert (checking.returncode, list(scratch.iterdir())) == (143, [])


def test_replay_says_when_the_script_now_loads_another_config(write):
    script = """
import onward
with onward.start(onward.load_config("c.yaml"), dir="run") as run:
    for step in run.steps(steps=2):
        run.log(lr=run.config.lr)
"""
    write("c.yaml", "lr: 0.1"), Job([write("train.py", script)], framework="none").succeed()
    write("c.yaml", "lr: 0.5")
    assert "Not as it ran: lr: 0.1 -> 0.5" in command("replay", "run", "--step", 1).stdout
