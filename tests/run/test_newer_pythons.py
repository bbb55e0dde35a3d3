"""Scripts that use what Python 3.14 and 3.15 have brought."""

import sys

import pytest

from processes import Job, command

needs_3_15 = pytest.mark.skipif(sys.version_info < (3, 15), reason="this needs Python 3.15")

LAZY = """
lazy import torch
lazy from torch.nn import Linear
import onward

with onward.start() as run:
    model = onward.build(dict(type="Linear"), 2, 2, within=globals())
    print("weights", run.parallel(model).weight.tolist())
"""

FROZEN = """
import numpy as np, onward

with onward.start(dir="run") as run:
    total = np.zeros(1)
    run.track(state=(state := {"sums": frozendict(steps=0, total=total)}))
    for _ in run.steps(steps=4):
        total += 2
        state["sums"] |= {"steps": state["sums"]["steps"] + 1}
print("ends with", type(state["sums"]).__name__, state["sums"]["steps"], total)
"""

UNGUARDED = """
import multiprocessing, onward

run = onward.start(dir="run")
worker = multiprocessing.get_context("forkserver").Process(target=print)
worker.start()
worker.join()
"""


@needs_3_15
def test_a_framework_that_is_imported_lazily_is_the_runs_and_is_seeded(write):
    script = write("train.py", LAZY)
    first, second = (command("run", script, ONWARD_DIR=name) for name in "ab")
    assert "weights" in first.stdout, first.stderr
    assert first.stdout == second.stdout


@needs_3_15
def test_a_frozendict_comes_back_as_one_and_its_arrays_are_restored_in_place(write):
    script = write("train.py", FROZEN)
    assert Job([script], framework="none", ONWARD_STOP_AT=2).wait().statuses == [75]
    assert "ends with frozendict 4 [8.]" in Job([script], framework="none").succeed().output


def test_a_worker_that_imports_an_unguarded_script_names_the_guard(write):
    output = Job([write("train.py", UNGUARDED)], framework="none").wait().output
    assert 'under `if __name__ == "__main__":`' in output
