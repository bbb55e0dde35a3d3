"""A folder that cannot be written gives an error that says what to do."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from processes import clean_environment, isolation

SCRIPT = """
import numpy as np, onward
with onward.start(onward.parse_args()) as run:
    run.track(total=np.zeros(1))
    for _ in run.steps(steps=2):
        pass
"""


def in_own_mounts(commands):
    """Root ignores permissions, so these tests mount real disks, where nobody else sees them."""
    prefix = ["unshare", "-m"] if os.geteuid() == 0 else ["unshare", "-rm"]
    Path("disk").mkdir(), Path("train.py").write_text(SCRIPT)
    mount = "mount -t tmpfs -o size=256k none disk"
    if isolation() is None or subprocess.run([*prefix, "sh", "-c", mount]).returncode:
        pytest.skip("this machine allows no mounts")
    script = f'{mount} && train="{sys.executable} train.py --dir disk/run" && {commands}'
    words = [*prefix, "sh", "-c", script]
    return subprocess.run(words, env=clean_environment(), capture_output=True, text=True).stderr


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        ("$train; mount -o remount,ro disk; $train --eval-only", "--weights"),
        ("$train; mount -o remount,ro disk; $train", "Read-only file system. Make room"),
        ("cat /dev/zero > disk/large; $train", "No space left on device. Make room"),
        ("head -c 248k /dev/zero > disk/large; $train", "No space left on device. Make room"),
    ],
)
def test_a_read_only_or_full_disk_is_named_with_a_way_out(commands, expected):
    output = in_own_mounts(commands)
    assert "Traceback" not in output
    assert "error: Cannot write to " in output.splitlines()[-1]
    assert expected in output.splitlines()[-1]
