"""Which run a launch is, and what its folder records."""

import argparse
import json
import subprocess
import time
from pathlib import Path

import pytest

import onward
from onward import OnwardError

from processes import Job, launch


def go(config=None, **settings):
    """The folder, and the steps that were taken."""
    taken = []
    try:
        with onward.start(config, **settings) as run:
            taken.extend(step.index for step in run.steps(steps=4))
    except SystemExit:
        pass
    return run.dir, taken


def test_the_same_identity_finds_the_same_folder_and_another_gets_its_own():
    config = {"lr": 0.1, "data": {"root": "/a", "num_workers": 1}}
    first, _ = go(config, name="net", ignore=["data.root"])
    assert (first.parent.name, first.name[:4]) == ("runs", "net-")
    same = {"data": {"root": "/b", "num_workers": 8}, "lr": 0.1, "onward": {"keep": 9}}
    assert go(same, name="net", ignore=["data.root"]) == (first, [])
    others = [({**config, "lr": 0.2}, {}), (config, {"seed": 1}), ({**config, "lr": "0.1"}, {})]
    folders = {go(other, name="net", ignore="data.root", **more)[0] for other, more in others}
    assert len(folders - {first}) == 3


def test_a_new_run_names_its_unfinished_sibling(capsys):
    folder, _ = go({"lr": 0.1}, stop_at=1)
    go({"lr": 0.2})
    assert f"{folder.name} is unfinished, and differs in lr: 0.1 -> 0.2" in capsys.readouterr().err


def test_any_kind_of_config_is_stored_and_loads_back():
    config = argparse.Namespace(
        root=Path("a"), betas=(0.9, 1e-8), kind=dict, text="${not} ???", seed=3
    )
    folder, _ = go(config)
    expected = {
        "root": "a",
        "betas": [0.9, 1e-8],
        "kind": "builtins.dict",
        "text": "${not} ???",
        "seed": 3,
    }
    assert onward.load_config(folder / "config.yaml") == expected
    with pytest.raises(OnwardError, match="`a` in the config is a object"):
        go({"a": object()})


def test_another_config_in_a_named_folder_is_refused_until_the_user_decides():
    go({"lr": 0.1, "gone": 1}, dir="run", stop_at=2)
    before = Path("run/run.json").read_text()
    with pytest.raises(OnwardError, match=r"lr: 0.1 -> 0.2\n  gone: 1 -> \(not set\)"):
        go({"lr": 0.2}, dir="run")
    assert Path("run/run.json").read_text() == before
    assert go({"lr": 0.2}, dir="run", resume=True)[1] == [2, 3]
    stored = onward.open_run("run")
    assert (stored.config, stored.journal()["attempts"][1]["changes"][0]) == (
        {"lr": 0.2},
        "lr: 0.1 -> 0.2",
    )


def test_resume_takes_the_stored_config_and_seed_and_records_overrides(write):
    write("net.yaml", "lr: 0.1\nwidth: 1")
    folder, _ = go(onward.parse_args("net.yaml", ["width=2", "--seed=7", "--stop-at", "1"]))
    write("net.yaml", "lr: 0.5\nwidth: 1")
    config = onward.parse_args("net.yaml", ["--resume", str(folder), "lr=0.3", "--stop-at=2"])
    assert (config, go(config)) == ({"lr": 0.3, "width": 2}, (folder, [1]))
    assert go(onward.parse_args("net.yaml", ["lr=0.3", "width=2", "--seed=7"]))[1] == [0, 1, 2, 3]
    assert go(onward.parse_args("net.yaml", ["--resume", str(folder)])) == (folder, [2, 3])
    assert onward.open_run(folder).journal()["identity"]["seed"] == 7


def test_an_override_on_a_resume_reaches_what_was_derived_from_it(write, monkeypatch):
    monkeypatch.setenv("PLACE", "first")
    write("a.yaml", "root: /a\nall: [{train: '${root}/t'}]\nown: ${root}\nplace: ${oc.env:PLACE}")
    go(onward.merge(onward.parse_args("a.yaml", []), {"own": "mine"}), dir="run")
    monkeypatch.setenv("PLACE", "second")
    expected = {"root": "/b", "all": [{"train": "/b/t"}], "own": "/b", "place": "first"}
    assert onward.parse_args("a.yaml", ["--resume", "run", "root=/b"]) == expected


@pytest.mark.parametrize(
    "settings", [{"resume": "rum"}, {"resume": True}, {"dir": "rum", "eval_only": True}]
)
def test_nothing_to_resume_is_an_error_and_makes_no_folder(settings):
    go(dir="run")
    with pytest.raises(OnwardError, match="There is no run to"):
        go(**settings)
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_fresh_moves_the_old_run_aside_but_not_again_on_a_restart(monkeypatch):
    go(dir="run")
    Path("run/notes.txt").write_text("mine")
    monkeypatch.setenv("SLURM_JOB_ID", "5")
    assert go(dir="run", fresh=True, stop_at=2)[1] == [0, 1]
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert go(dir="run", fresh=True)[1] == [2, 3]
    assert sorted(path.name for path in Path().iterdir()) == ["run", "run.old-1"]
    assert (Path("run.old-1/notes.txt").read_text(), onward.open_run("run.old-1").status) == (
        "mine",
        "finished",
    )


def test_a_folder_of_the_users_is_never_overwritten(write):
    write("config.yaml", "# mine")
    with pytest.raises(OnwardError, match="would overwrite its `config.yaml`"):
        go(dir=".", fresh=True)
    assert Path("config.yaml").read_text() == "# mine"
    go()
    with pytest.raises(OnwardError, match="holds other runs"):
        go(dir="runs", fresh=True)


SCRIPT = """
import onward
with onward.start(onward.parse_args()) as run:
    size = onward.build({"type": "net.size"})
    for step in run.steps(steps=4):
        run.log(size=size)
"""


@pytest.mark.parametrize("edited", ["train.py", "net.py"])
def test_edited_code_is_never_passed_off_as_the_old_run(write, edited):
    def train(*argv, **variables):
        return Job(
            ["train.py", *argv], framework="none", PYTHONDONTWRITEBYTECODE=1, **variables
        ).wait()

    write("train.py", SCRIPT), write("net.py", "size = lambda: 1")
    train("--stop-at=1", SLURM_JOB_ID=5)
    for number, (argv, variables) in enumerate(
        [([], {"SLURM_JOB_ID": 5, "SLURM_RESTART_COUNT": 1}), (["--resume"], {})]
    ):
        write(edited, Path(edited).read_text() + "\n# edited")
        refused = train()
        assert (refused.statuses, f"`{edited}`.\nAdd --resume" in refused.output) == ([1], True)
        assert train(*argv, f"--stop-at={number + 2}", **variables).statuses == [75]
    assert "Finished" in train().succeed().output
    [folder] = Path("runs").iterdir()
    changes = [attempt["changes"] for attempt in onward.open_run(folder).journal()["attempts"]]
    assert changes == [[], [f"{edited} was edited"], [f"{edited} was edited"], []]


def test_a_bug_before_the_first_checkpoint_can_just_be_fixed(write):
    write("train.py", SCRIPT), write("net.py", "size = lambda: 1 / 0")
    assert Job(["train.py"], framework="none", PYTHONDONTWRITEBYTECODE=1).wait().statuses == [1]
    write("net.py", "size = lambda: 1")
    Job(["train.py"], framework="none").succeed()


def test_the_folder_records_where_the_run_came_from(write):
    def git(*words):
        identity = ["-c", "user.name=a", "-c", "user.email=a@a"]
        return subprocess.run(
            ["git", *identity, *words], check=True, capture_output=True, text=True
        ).stdout

    write("train.py", SCRIPT), write("net.py", "size = lambda: 1\n")
    git("init"), git("add", "."), git("commit", "-m", "a")
    write("net.py", "size = lambda: 2\n")
    Job(["train.py", "--dir", "run", "+lr=1"], 2).succeed()
    [attempt] = json.loads(Path("run/run.json").read_text())["attempts"]
    assert attempt["command"] == ["onward", "run", "-n", "2", "train.py", "--dir", "run", "+lr=1"]
    assert (attempt["git_commit"], attempt["ranks"]) == (git("rev-parse", "HEAD").strip(), 2)
    assert attempt["environment"].keys() >= {"python", "torch", "onward", "device"}
    assert Path("run/code/train.py").read_text() == SCRIPT
    git("apply", "--reverse", "run/code/attempt-1.diff")
    assert git("diff") == ""
    assert sorted(path.name for path in Path("run").glob("[!.]*")) == [
        *(
            "checkpoints",
            "code",
            "config.yaml",
            "digests",
            "log.txt",
            "logs",
            "media",
            "metrics.jsonl",
            "run.json",
            "timing",
        )
    ]


def starting_late():
    time.sleep(2 * (1 - onward.dist.rank()))
    with onward.start({"a": 1}) as run:
        return run.dir


def test_ranks_that_start_two_seconds_apart_get_one_folder():
    assert (
        launch(starting_late, 2).results()
        == [path.absolute() for path in Path("runs").iterdir()] * 2
    )


def without_with(fail):
    run = onward.start(dir="run")
    for step in run.steps(steps=9):
        if step.index == 3:
            if fail:
                raise KeyError
            break


@pytest.mark.parametrize(
    ("fail", "expected"), [(False, ("finished", [3])), (True, ("crashed", []))]
)
def test_a_run_that_is_never_closed_ends_with_the_program(fail, expected):
    launch(without_with, 1, "none", fail=fail).wait()
    assert (onward.open_run("run").status, onward.open_run("run").checkpoints) == expected


def test_a_notebook_can_start_again_without_closing():
    first = onward.start(dir="run", checkpoint_every=2)
    steps = first.steps(steps=4)
    assert [next(steps).index for _ in range(4)] == [0, 1, 2, 3]
    assert go(dir="run")[1] == [2, 3]
    with pytest.raises(OnwardError, match="closed"):
        first.track(a={})


def test_a_resume_that_is_refused_leaves_the_run_as_it_was():
    def train(size, **settings):
        with onward.start({"size": size}, dir="run", **settings) as run:
            for _ in run.steps(onward.Loader(range(12 - size), 2), steps=2):
                pass

    train(2)
    with pytest.raises(OnwardError, match="length was 10"):
        train(3, resume=True)
    assert (onward.open_run("run").config, onward.open_run("run").status) == (
        {"size": 2},
        "finished",
    )
    train(2)
