"""`onward replay`."""

import json
import subprocess
import sys
from pathlib import Path

import onward

from flawed import SCRIPT
from processes import Job, clean_environment, command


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
