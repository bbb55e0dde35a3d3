"""Checkpoints that were damaged after they were written."""

import os
import re
import shutil
from pathlib import Path

import pytest

import onward
from onward import OnwardError
from onward.checkpoints import manifest

import toys
from processes import command

LAST = Path("run/checkpoints/step-00000006")


def paused_at_six(kit):
    with pytest.raises(SystemExit):
        toys.train(kit, stop_at=6, checkpoint_every=2)


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.safetensors", "manifest.json"])
@pytest.mark.parametrize("damage", [flip, lambda path: os.truncate(path, 99), Path.unlink])
def test_a_damaged_checkpoint_is_named_and_kept_and_the_one_before_is_used(
    torch_kit, name, damage, capsys
):
    paused_at_six(torch_kit)
    damage(LAST / name)
    assert toys.train(torch_kit)[0] == toys.train(torch_kit, dir="unbroken")[0]
    assert re.search(
        f"{LAST / name} is (damaged|missing).* Going back to step 4", capsys.readouterr().err
    )
    assert any(Path("run/checkpoints/damaged-step-00000006").iterdir())


def test_with_no_whole_checkpoint_there_is_never_a_quiet_fresh_start(torch_kit):
    paused_at_six(torch_kit)
    assert command("verify", "run").returncode == 0
    for path in Path("run").glob("checkpoints/*/model.safetensors"):
        flip(path)
    verified = command("verify", "run")
    assert (verified.returncode, verified.stdout.count("DAMAGED  checkpoints/")) == (1, 3)
    for _ in range(2):
        with pytest.raises(OnwardError, match="Every checkpoint .* is damaged"):
            toys.train(torch_kit)
    shutil.rmtree("run/checkpoints")
    with pytest.raises(OnwardError, match="its checkpoints are gone"):
        toys.train(torch_kit)


@pytest.mark.parametrize("name", ["../step-00000004/model.safetensors", "/etc/hostname"])
def test_a_manifest_cannot_lead_out_of_its_folder(torch_kit, name):
    paused_at_six(torch_kit)
    entries = manifest.read(LAST)
    entries.files[name] = entries.files.pop("model.safetensors")
    (LAST / "manifest.json").write_text(manifest.encode(entries))
    with pytest.raises(OnwardError, match="not a file of its own folder"):
        onward.open_run("run").load(model=torch_kit.net())
