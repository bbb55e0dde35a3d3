"""What an earlier release stored opens whole, and resumes as it would have."""

import json
import os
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


# Each was paused by release 9fe910d on this many ranks and at this step.
PAUSED = {
    "loops": (1, 9),
    "stream": (1, 6),
    "ranks": (2, 3),
    "fsdp": (2, 3),
    "exact": (2, 3),
    "paddle": (1, 3),
}


def read_json(path):
    return json.loads(Path(path).read_text())


def timeless(manifest):
    """Without what format 2 has added: the checks' part, anchors, and more of a stream."""
    loops = [loop | {"anchors": None} for loop in manifest["phases"]]
    files = {name: entry for name, entry in manifest["files"].items() if "_stream" not in name}
    blanked = dict.fromkeys(("time", "checksum", "format", "checks", "from_config"))
    return manifest | blanked | {"files": files, "phases": loops}


def train(name, ranks, **variables):
    return Job(["train.py"], ranks, "paddle" if name == "paddle" else "torch", **variables).wait()


@pytest.mark.parametrize(
    ("name", "ranks"),
    [*((name, ranks) for name, (ranks, _) in PAUSED.items()), ("exact", 3), ("paddle", 2)],
)
def test_a_paused_run_continues_to_the_bytes_that_its_release_gives_unbroken(name, ranks):
    shutil.copytree(FIXTURES / f"format-1-{name}", ".", dirs_exist_ok=True)
    [folder] = Path("runs").iterdir()
    assert command("verify", folder).returncode == 0
    assert f"at step {PAUSED[name][1]}" in train(name, ranks).succeed().output
    assert (folder / "metrics.jsonl").read_text() == Path("unbroken.jsonl").read_text()
    last = max(folder.glob("checkpoints/step-*")) / "manifest.json"
    assert read_json(last)["files"] == read_json("unbroken-manifest.json")["files"]


@pytest.mark.parametrize("name", PAUSED)
def test_a_new_run_stores_what_the_release_stored_and_what_the_checks_need(name):
    fixture, (ranks, step) = FIXTURES / f"format-1-{name}", PAUSED[name]
    shutil.copy(fixture / "train.py", ".")
    assert train(name, ranks, ONWARD_STOP_AT=step).statuses == [75] * ranks
    [released] = (fixture / "runs").iterdir()
    folder = Path("runs", released.name)
    # After step 5, that script changes its batch size. The release began a new epoch there.
    alike = 5 if name == "loops" else step
    new, old = ((each / "metrics.jsonl").read_bytes().splitlines() for each in (folder, released))
    assert len(new) == len(old)
    assert [
        a for a, b in zip(new, old, strict=True) if a != b and json.loads(a)["step"] <= alike
    ] == []
    assert onward.open_run(folder).checkpoints == onward.open_run(released).checkpoints
    for path in released.glob("checkpoints/*/manifest.json"):
        new, old = read_json(folder / path.relative_to(released)), read_json(path)
        assert old["step"] > alike or timeless(new) == timeless(old)
    old, new = (read_json(each / "run.json") for each in (released, folder))
    assert [new.pop(key) for key in ("first_format", "deterministic", "keep")] == [2, True, 1]
    assert list(new) == list(old)
    assert list(new["attempts"][0]) == [*old["attempts"][0], "id"]
    assert new["code"]["train.py"] == old["code"]["train.py"]
    varying = dict.fromkeys(("id", "attempts", "reason", "code", "format"))
    varying |= {"latest": None} if alike < step else {}
    assert new | varying == old | varying


@pytest.mark.parametrize("place", ["runs", "mirror"])
def test_a_paused_run_is_found_although_more_of_its_config_now_counts_as_secret(place):
    shutil.copy(FIXTURES / "format-1-secrets/train.py", ".")
    shutil.copytree(FIXTURES / "format-1-secrets/runs", place)
    [name] = os.listdir(place)
    variables = {"DB_PASSWORD": "imagenet", "ONWARD_MIRROR": "mirror"}
    assert "at step 2" in Job(["train.py"], 1, "none", **variables).succeed().output
    assert (os.listdir("runs"), len(onward.open_run(f"runs/{name}").metrics)) == ([name], 4)
    assert "made-up" not in Path("runs", name, "run.json").read_text()
    assert "already finished" in Job(["train.py"], 1, "none").succeed().output


@pytest.mark.parametrize(("name", "framework"), [("epochs", "torch"), ("shards", "none")])
def test_a_run_of_format_2_continues(name, framework):
    """One was paused within an epoch. The other has `Shards`, a batch ramp and shared files."""
    shutil.copytree(FIXTURES / f"format-2-{name}", ".", dirs_exist_ok=True)
    [folder] = Path("runs").iterdir()
    assert "at step 5" in Job(["train.py"], 1, framework).succeed().output
    assert (folder / "metrics.jsonl").read_text() == Path("unbroken.jsonl").read_text()


def test_a_saved_file_of_format_1_loads():
    state = onward.load(FIXTURES / "format-1" / "saved.safetensors", framework="numpy")
    assert repr(state) == repr({"half": np.float32([1.5]), 1: (np.float32(2), {3}, None)})
