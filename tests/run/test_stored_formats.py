"""What an earlier release stored opens whole, and resumes as it would have."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import onward

from processes import Job, command

FIXTURES = Path(__file__).absolute().parents[1] / "fixtures"


def test_a_run_of_format_1_opens_and_the_same_command_continues_it(torch_kit):
    shutil.copytree(FIXTURES / "format-1", ".", dirs_exist_ok=True)
    [folder] = Path("runs").iterdir()
    stored = onward.open_run(folder)
    unbroken = [json.loads(line) for line in Path("unbroken.jsonl").read_text().splitlines()]
    assert (stored.status, stored.metrics) == ("paused", unbroken[:6])
    assert stored.config == {"lr": 0.1, "last": 0.1, "steps": 6}
    assert stored.load(model=torch_kit.nn.Linear(1, 1), step="last") == 3
    assert [command(name, folder).returncode for name in ("verify", "ls", "show", "logs")] == [
        0
    ] * 4
    assert "at step 3" in Job(["train.py"]).succeed().output
    # The samples and the draws are text, and must be equal. The losses depend on the hardware.
    assert stored.metrics == [
        {name: pytest.approx(v, rel=1e-3) if "loss" in name else v for name, v in row.items()}
        for row in unbroken
    ]


def test_a_saved_file_of_format_1_loads():
    state = onward.load(FIXTURES / "format-1" / "saved.safetensors", framework="numpy")
    assert repr(state) == repr({"half": np.float32([1.5]), 1: (np.float32(2), {3}, None)})
