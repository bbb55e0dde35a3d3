"""`onward check`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from flawed import SCRIPT
from processes import clean_environment, command, wait_for


@pytest.mark.parametrize(
    ("flaw", "expected"),
    [
        ("optimizer", r"step 4 in `model.1.weight`.*\nCause: `optimizer` is an optimizer"),
        ("scheduler", r"step 4 in `optimizer`.*\nCause: `scheduler` is a scheduler"),
        ("ema", r"would be refused.\nCause: `ema` is a model"),
        ("rng", r"step 4 in .* the logged `loss`.*\nCause: `rng` is a random generator"),
        ("kernel", r"step 1 in .*\nLikely cause: something that differs from launch to launch"),
        ("counter", r"step 4 in .*\nLikely cause: an untracked counter or tensor: `taken`\."),
    ],
)
def test_check_names_the_step_the_tensor_and_the_cause(write, flaw, expected):
    done = command("check", write("train.py", SCRIPT), f"flaw={flaw}")
    assert (done.returncode, done.stdout.count("ause: ")) == (1, 1), done.stdout + done.stderr
    assert re.search(expected, done.stdout), done.stdout
    assert [path.name for path in Path().iterdir()] == ["train.py"]


def test_check_passes_meters_timers_and_a_counter_that_affects_nothing(write):
    done = command("check", write("train.py", SCRIPT), "flaw=meters")
    assert (done.returncode, done.stdout[:18]) == (0, "It resumes exactly"), done.stdout
    assert "without effect so far: `taken`." in done.stdout


def test_check_passes_the_starters(framework):
    command("new", ".", *(["--paddle"] if framework == "paddle" else []))
    done = command("check", "train.py")
    assert (done.returncode, done.stdout[:18]) == (0, "It resumes exactly"), (
        done.stdout + done.stderr
    )


def test_check_fails_a_script_that_depends_on_the_number_of_ranks(write):
    """One that passes on one rank and on several is in `tests/run/test_meshing.py`."""
    done = command("check", "-n", 2, "--steps", 2, write("train.py", SCRIPT), "flaw=ranks")
    assert done.returncode == 1, done.stdout + done.stderr
    assert "depends on the rank" in done.stdout
    assert "It resumes exactly on 2 ranks" in done.stdout


def test_a_check_that_is_ended_leaves_no_scratch_folder(write, tmp_path):
    script = write("train.py", "import time, onward\nonward.start()\ntime.sleep(600)")
    (scratch := tmp_path / "scratch").mkdir()
    words = [sys.executable, "-m", "onward", "check", script]
    with subprocess.Popen(words, env=clean_environment(TMPDIR=scratch)) as checking:
        wait_for(lambda: list(scratch.glob("*/unbroken/run/run.json")))
        checking.terminate()
    assert (checking.returncode, list(scratch.iterdir())) == (143, [])
