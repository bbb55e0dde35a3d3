"""Times onward beside its peers and the floor: `make bench`, or `make bench ONLY="steps data"`."""

import importlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from timing import HEADER

GROUPS = [
    "steps",
    "batches",
    "restarts",
    "data",
    "shards",
    "checkpoints",
    "metrics",
    "ranks",
    "meshes",
    "configs",
    "commands",
    "fashion",
    "gpu",
]


def run_here(group, only):
    warnings.simplefilter("ignore")
    multiprocessing.set_start_method("fork")  # The peers' workers are slower with the default.
    for name, function in list(vars(importlib.import_module(f"bench_{group}")).items()):
        if name.startswith("time_") and only in name:
            function()


def main(wanted):
    """Each group has a process of its own, with one thread. `data:epoch` picks from a group."""
    print(HEADER, flush=True)
    for each in wanted or GROUPS:
        ranks = {"ranks": "2", "meshes": "4"}.get(each.partition(":")[0])
        launcher = ["-m", "onward", "run", "-n", ranks] if ranks else []
        words = [sys.executable, *launcher, Path(__file__).absolute(), "--here", each]
        hidden = {} if each.startswith("gpu") else {"CUDA_VISIBLE_DEVICES": ""}
        environment = {**os.environ, **hidden, "OMP_NUM_THREADS": "1"}
        with tempfile.TemporaryDirectory() as scratch:  # All ranks share it.
            subprocess.run(words, env=environment, cwd=scratch, check=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        run_here(*sys.argv[2].partition(":")[::2])
    else:
        main(sys.argv[1:])
