"""Axes, smoothing and seeds in `plot`; weights in `diff`; mixed scripts; listing a sweep."""

import json
import shutil

import numpy as np
import pytest

import onward
from onward.cli.views.output import print_table

from processes import Job, command


@pytest.fixture
def grid():
    for lr in (0.1, 0.2):
        for seed in (0, 2):
            with onward.start(
                {"lr": lr, "width": 8}, seed=seed, dir=f"runs/{lr}-{seed}", framework="none"
            ) as run:
                for step in run.steps(onward.Loader(np.arange(50), 5), steps=4 + seed):
                    list(step)
                    run.log(loss=lr * step.index + seed, clock=step.index**2), run.log.sum(tokens=7)


def points(*words):
    done = command("plot", "--json", "-m", "loss", *words)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["loss"]


def test_runs_are_labelled_by_the_keys_that_differ(grid):
    text = command("plot", "-m", "loss", "-m", "speed/tokens*").stdout
    assert "speed/tokens_per_second" in text
    assert [line[2:] for line in text.splitlines()[-4:]] == [
        f"lr={x} seed={n}" for x in (0.1, 0.2) for n in (0, 2)
    ]


@pytest.mark.parametrize(
    ("axis", "expected"),
    [("samples", [5, 10, 15, 20]), ("clock", [0, 1, 4, 9]), ("tokens", [7, 14, 21, 28])],
)
def test_the_x_axis_may_be_the_samples_a_metric_or_the_total_of_a_count(grid, axis, expected):
    assert points("runs/0.1-0", "--x", axis)["0.1-0"][0] == pytest.approx(expected)


def test_time_rises_and_an_unknown_axis_is_refused(grid):
    assert (np.diff([0, *points("runs/0.1-0", "--x", "time")["0.1-0"][0]]) > 0).all()
    assert "`tokens`" in command("plot", "--x", "tokns").stderr


def test_seeds_give_a_mean_and_a_spread_over_the_steps_that_all_have(grid):
    steps, mean, spread = points("--seeds")["lr=0.2 (2 seeds)"]
    assert (steps, mean) == ([1, 2, 3, 4], pytest.approx([1, 1.2, 1.4, 1.6]))
    assert spread == pytest.approx([np.std([0, 2], ddof=1)] * 4)
    assert (
        "lr=0.1 (2 seeds)"
        in command("plot", "--seeds", "--smooth", 0.5, "--log", "--x", "time").stdout
    )


def test_smoothing_is_a_moving_average_that_is_not_pulled_to_0(grid):
    values = [2 + 0.1 * index for index in range(6)]
    expected = [np.average(values[: n + 1], weights=0.5 ** np.arange(n, -1, -1)) for n in range(6)]
    assert points("runs/0.1-2", "--smooth", 0.5)["0.1-2"][1] == pytest.approx(expected)


def test_diff_says_whether_and_how_far_the_weights_differ(torch_kit):
    for name, bias in (("a", 4), ("b", 4), ("c", 4.5)):
        with onward.start(dir=name) as run:
            model = torch_kit.nn.Linear(1, 1).bfloat16()
            torch_kit.fill(model.weight, 3), torch_kit.fill(model.bias, bias)
            run.track(model=model)
            for _ in run.steps(steps=2):
                pass
    assert (
        "At step 2, the weights of `model` have the same bits." in command("diff", "a", "b").stdout
    )
    expected = (
        "1 of the 2 tensors of `model` differ: by 0.1 of their norm, and most in `bias`, by 0.5."
    )
    assert expected in command("diff", "a", "c").stdout
    assert "weights" not in json.loads(command("diff", "a", "c", "--json", "--no-weights").stdout)


SCRIPT = """
import onward
with onward.start(onward.parse_args({config}), framework="none") as run:
    for step in run.steps(steps=1):
        run.log({metric}=1)
"""


def test_ls_gives_each_script_a_table_of_its_own(write):
    Job(
        [write("gan.py", SCRIPT.format(config={"noise": 1}, metric="distance"))], framework="none"
    ).succeed()
    Job(
        [write("lm.py", SCRIPT.format(config={"depth": 1}, metric="loss"))], framework="none"
    ).succeed()
    tables = [
        table.splitlines() for table in command("ls", "--sort", "script").stdout.split("\n\n")
    ]
    assert [(x[0], x[1].split()[4:]) for x in tables] == [
        ("gan.py", ["distance"]),
        ("lm.py", ["loss"]),
    ]


def test_on_a_narrow_terminal_config_keys_give_way_to_metrics(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1"), monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "24"), monkeypatch.setenv("TERM", "xterm")
    print_table(
        ["run", "optimizer", "scheduler", "loss"], [[1, 2, 3, 4]], ["optimizer", "scheduler"]
    )
    header, _, note = capsys.readouterr().out.splitlines()
    assert header.split() == ["run", "optimizer", "loss"]
    assert note.startswith("No room for scheduler.")


def test_a_sweep_lists_its_runs_and_starts_none(write, tmp_path):
    write("train.py", "open('started', 'w')")
    listed = command(
        "sweep", "--list", "-n", 2, "train.py", "lr=1,2", "name=a b"
    ).stdout.splitlines()
    assert listed == [f"onward run -n 2 train.py lr={lr} 'name=a b'" for lr in (1, 2)]
    assert not (tmp_path / "started").exists()


def test_a_seed_counts_once_and_a_run_without_the_axis_is_left_out(grid):
    shutil.copytree("runs/0.1-0", "runs/copy")
    with onward.start(dir="runs/other", framework="none") as run:
        for _ in run.steps(steps=2):
            run.log(loss=1)
    lines = points("--seeds", "--x", "tokens")
    assert [label.split()[-2:] for label in lines] == [["(2", "seeds)"]] * 2
    assert "20 samples, 28 tokens" in command("show", "runs/copy").stdout
