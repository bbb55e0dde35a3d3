"""However a loop or a program is left, a run is finished only if it has done its work."""

import contextlib
import os
import random
from pathlib import Path

import numpy as np
import pytest

import onward
from onward import Loader, OnwardError

from processes import Job


def failing():
    yield from range(4)
    raise OSError("a read failed")


def wrapped(steps):
    for step, _ in zip(steps, failing(), strict=False):
        yield step


@pytest.mark.parametrize("wrap", [lambda steps: zip(steps, failing(), strict=False), wrapped])
@pytest.mark.parametrize("is_caught", [False, True])
def test_an_error_in_something_zipped_is_no_break(wrap, is_caught):
    def train():
        with onward.start(dir="run") as run:
            try:
                for _ in wrap(run.steps(steps=20)):
                    run.log(a=1)
            except OSError:
                if not is_caught:
                    raise
                return

    with contextlib.nullcontext() if is_caught else pytest.raises(OSError, match="a read"):
        train()
    stored = onward.open_run("run")
    assert (stored.status, stored.checkpoints) == ("paused" if is_caught else "crashed", [])


def test_the_end_of_something_zipped_is_a_break():
    with onward.start(dir="run") as run:
        for _ in zip(run.steps(steps=20), range(4), strict=False):
            run.log(a=1)
    assert (onward.open_run("run").status, onward.open_run("run").checkpoints) == ("finished", [4])


def breaking(run):
    numbered = enumerate(run.steps(steps=100))
    for index, _ in numbered:
        if index == 9:
            break
    return numbered


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_break_while_a_variable_holds_the_iterator_is_an_error(is_kept):
    kept = []
    with (
        pytest.raises(OnwardError, match="step 9 while a variable"),
        onward.start(dir="run") as run,
    ):
        kept.append(breaking(run) if is_kept else bool(breaking(run)))
    assert onward.open_run("run").status == "crashed"


@pytest.mark.parametrize("collect", [list, lambda steps: list(enumerate(steps))])
def test_collecting_the_steps_is_an_error(collect):
    with pytest.raises(OnwardError, match="being collected"), onward.start(dir="run") as run:
        collect(run.steps(steps=9))
    assert (onward.open_run("run").status, onward.open_run("run").checkpoints) == ("crashed", [])


LOOP = "[step.index for step in run.steps(steps=2)]\n"


@pytest.mark.parametrize(
    ("code", "status", "expected"),
    [
        ("sys.exit('no data')", 1, "crashed"),
        ("raise SystemExit('no data')", 1, "crashed"),
        (LOOP + "sys.exit(3)", 3, "crashed"),
        (LOOP + "sys.exit()", 0, "finished"),
        (LOOP + "try:\n    sys.exit(3)\nexcept SystemExit:\n    pass", 0, "finished"),
    ],
)
def test_an_exit_without_with_finishes_the_run_only_if_it_succeeds(write, code, status, expected):
    script = write("train.py", f"import sys, onward\nrun = onward.start(dir='run')\n{code}\n")
    job = Job([script], framework="none").wait()
    assert (job.statuses, onward.open_run("run").status) == ([status], expected), job.output


def test_a_closed_run_puts_the_generators_back(kit):
    def draws():
        return random.random(), np.random.rand(), kit.draw()

    def seed():
        random.seed(1), np.random.seed(1), kit.seed(1)

    seed()
    expected, found = [draws(), draws()], []
    seed()
    for trial in range(2):
        with onward.start({"trial": trial}):
            draws()
        found.append(draws())
    assert found == expected


def test_the_script_may_change_the_working_folder(kit):
    home = Path.cwd()
    with onward.start(mirror="copies", checkpoint_every=1) as run:
        run.track(state={})
        os.chdir(Path("elsewhere").mkdir() or "elsewhere")
        for _ in run.steps(steps=2):
            run.log(loss=1)
    for folder in (run.dir, (home / "copies" / run.dir.name).as_uri()):
        assert (onward.open_run(folder).status, onward.open_run(folder).checkpoints) == (
            "finished",
            [1, 2],
        )
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("config", "advice"),
    [("onward.parse_args({})", "Add --resume to"), ("{}", "Add ONWARD_RESUME=1 to")],
)
def test_an_error_advises_what_the_script_can_take(write, config, advice):
    code = f"import onward\nwith onward.start({config}) as run:\n    {LOOP}"
    Job([script := write("train.py", code)], framework="none").succeed()
    write("train.py", code + "# edited")
    assert advice in Job([script], framework="none").wait().output
    flags, variables = (["--resume"], {}) if "--" in advice else ([], {"ONWARD_RESUME": 1})
    Job([script, *flags], framework="none", **variables).succeed()


def test_a_second_dataset_of_equal_length_gets_a_whole_epoch_and_the_same_data_goes_on():
    def samples(first, second):
        with onward.start(dir="run", fresh=True) as run:
            for step in run.steps(Loader(first, 4), steps=7):
                list(step)
            return [int(x) for s in run.steps(Loader(second, 4), epochs=2) for b in s for x in b]

    assert sorted(samples(np.arange(40), np.arange(100, 140))) == list(range(100, 140))
    assert sorted(samples(range(40), range(100, 140))) == list(range(100, 140))
    assert len(samples(np.arange(40), np.arange(40))) == 52
