"""`onward fork`, `onward sweep --from` and `onward rewind`."""

import contextlib
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import onward
from onward.cli.branch import rewind

import corpus
from processes import Job, command, launch

# It imports no framework, so that it starts quickly.
COOLING = """
import numpy as np
import onward

config = onward.parse_args({"lr": 0.1, "steps": 20, "cool_from": 99, "size": 4})
with onward.start(config, checkpoint_every=5, keep=9) as run:
    state = {"w": np.zeros(3)}
    run.track(state=state)
    rows = np.random.default_rng(0).normal(size=(30, 3))
    for step in run.steps(onward.Loader(rows, config.size), steps=config.steps):
        left = (config.steps - step.index) / max(1, config.steps - config.cool_from)
        for x in step:
            error = x.mean(0) - state["w"] + 0.1 * np.random.rand()
            state["w"] += config.lr * (left if step.index >= config.cool_from else 1) * error
            run.log(loss=float(error @ error))
        with open("steps.txt", "a") as file:
            file.write(".")
"""


def train(*words, status=0):
    job = Job(["train.py", *words], framework="none").wait()
    assert job.statuses == [status], job.output


def run(*words, status=0, **variables):
    done = command(*words, **variables)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def result(folder):
    stored = onward.open_run(folder)
    stored.load(state=(state := {}))
    return state["w"].tobytes(), stored.metrics


def content_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def parent(write):
    write("train.py", COOLING)
    train("--dir=runs/parent")
    Path("steps.txt").unlink()
    return "runs/parent"


@pytest.mark.parametrize(("step", "taken"), [(15, 5), (13, 10), (3, 20), (0, 20)])
def test_a_fork_with_a_cool_down_ends_as_a_run_that_planned_it(parent, step, taken):
    before = content_of(parent)
    output = run("fork", parent, "--step", step, "--dir", "fork", f"cool_from={step}")
    assert ("repeated the run bit for bit" in output) == bool(step % 5)
    assert (len(Path("steps.txt").read_text()), content_of(parent)) == (taken, before)
    shutil.rmtree(parent)
    train("--dir=planned", f"cool_from={step}")
    assert result("fork") == result("planned")


def test_a_fork_continues_by_the_same_command_or_without_its_parent_and_is_shown(parent):
    words = "fork", parent, "--step", 7, "--name", "cool", "cool_from=7", "size=3"
    run(*words, status=75, ONWARD_STOP_AT=9)
    assert "at step 9" in run(*words, status=75, ONWARD_STOP_AT=12)
    [fork] = Path("runs").glob("cool-*")
    assert "parent at 7" in run("ls", COLUMNS=200)
    assert "forked from parent at step 7" in run("plot", fork)
    run("report", "-o", "report.html")
    assert '[["fork", 7]]' in Path("report.html").read_text()
    shutil.rmtree(parent)
    assert "forked from parent at step 7" in run("show", fork)
    train("--resume", fork)
    assert len(Path("steps.txt").read_text()) == 2 + 13
    # Its own fork repeats the parent's steps with the parent's config, and then its own.
    run("fork", fork, "--step", 9, "--dir", "again")
    assert result("again") == result(fork)


def test_a_sweep_of_cool_downs_takes_the_parents_steps_once(parent):
    run("sweep", "--from", parent, "--step", 17, "cool_from=17,18", "steps=19,20")
    assert len(Path("steps.txt").read_text()) == 2 + 2 * 2 + 2 * 3
    train("--dir=planned", "cool_from=18")
    assert [result(each) for each in Path("runs").glob("parent-*")].count(result("planned")) == 1


def test_a_mistake_is_refused_and_makes_no_run(parent, write):
    assert "only to step 20" in run("fork", parent, "--step", 21, status=1)
    assert "holds another run" in run("fork", parent, "--step", 5, "--dir", parent, status=1)
    write("train.py", COOLING.replace("default_rng(0)", "default_rng(1)"))
    before = content_of("runs")
    for name in ("fork", "rewind"):
        assert "Step 1 did not repeat" in run(name, parent, "--step", 3, status=1)
    assert {
        path: content for path, content in content_of("runs").items() if path.name[0] != "."
    } == {path: content for path, content in before.items() if path.name[0] != "."}


def test_the_command_that_a_paused_fork_prints_names_the_fork(parent):
    output = run("fork", parent, "--step", 5, "--dir", "fork", "--", "--stop-at=6", status=75)
    assert f"To continue: ONWARD_RESUME={Path('fork').absolute()} python train.py" in output


def test_a_run_at_a_url_can_be_forked(write, bucket):
    write("train.py", COOLING)
    train("--dir=parent", f"--mirror={bucket.url}")
    expected = result("parent")
    shutil.rmtree("parent")
    run("fork", f"{bucket.url}/parent", "--step", 12)
    assert [result(each) for each in Path("runs").iterdir()] == [expected]


OWN_ARGUMENTS = """
import argparse, torch, onward

parser = argparse.ArgumentParser()
parser.add_argument("--late", type=float, default=1.0)
parser.add_argument("--output-dir", default="parent")
args = parser.parse_args()
with onward.start(args, dir=args.output_dir) as run:
    model = run.parallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    run.track(model=model, optimizer=optimizer)
    loader = torch.utils.data.DataLoader(torch.randn(16, 2), 4, shuffle=True)
    for epoch in run.epochs(3):
        for i, x in run.batches(loader):
            loss = model(x).square().mean() * (args.late if 4 * epoch + i >= 6 else 1)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(loss=loss)
        with open(f"{args.output_dir}/epoch.txt", "w") as file:
            file.write(f"{epoch} {args.late}")
"""


def test_a_scripts_own_flags_can_be_changed_in_the_middle_of_an_epoch(write):
    write("train.py", OWN_ARGUMENTS)
    Job(["train.py"]).succeed()
    Job(["train.py", "--late=0.5", "--output-dir=planned"]).succeed()
    before = content_of("parent")
    assert "Write `-- --late 0.5`" in run("fork", "parent", "--step", 6, "late=0.5", status=1)
    assert "bit for bit" in run("fork", "parent", "--step", 6, "--dir", "fork", "--", "--late", 0.5)
    assert onward.open_run("fork").metrics == onward.open_run("planned").metrics
    assert (content_of("parent"), Path("fork/epoch.txt").read_text()) == (before, "2 0.5")


def test_a_rewind_deletes_nothing_and_the_mirror_and_other_machines_follow(write):
    write("train.py", COOLING)
    train("--mirror=mirror")
    [folder] = Path("runs").iterdir()
    unbroken, before = result(folder), len(Path("steps.txt").read_text())
    shutil.copytree(folder, "stale")
    run("rewind", folder, "--step", 12)
    stored = onward.open_run(folder)
    assert (stored.status, stored.checkpoints, stored.metrics) == (
        "paused",
        [5, 10, 12],
        unbroken[1][:12],
    )
    assert result(f"{folder}.old-1") == unbroken
    curves = json.loads(run("plot", folder, "--json"))["loss"]
    assert curves[f"{folder.name} before rewind 1 to step 12"][0] == list(range(13, 21))
    train("--mirror=mirror", "--stop-at=14", status=75)
    shutil.rmtree(folder)
    shutil.copytree("stale", folder)
    train("--mirror=mirror")
    assert result(folder) == result(f"mirror/{folder.name}.old-1") == unbroken
    assert len(Path("steps.txt").read_text()) == before + 2 + 8


def faulty_branch(name, number):
    """Is killed at its `number`th change to a file or a folder."""
    import itertools

    from onward.cli import branch

    counter, events = itertools.count(1), ("os.mkdir", "os.rename", "os.link", "os.rmdir")

    def hook(event, _):
        if event in events and next(counter) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    if name == "fork":
        branch.make_forks("runs/parent", 10, [[]], None, Path("runs/fork"))
    else:
        branch.rewind(Path("runs/parent"), 10, 0)


@pytest.mark.parametrize("name", ["fork", "rewind"])
def test_a_kill_at_each_file_operation_leaves_the_old_run_and_no_half_of_the_new(parent, name):
    expected = result(parent)
    shutil.copytree("runs", "before")
    for number in range(1, 200):
        job = launch(faulty_branch, 1, "none", name=name, number=number).wait()
        found = [path for path in Path("runs").glob("[!.]*") if (path / "run.json").exists()]
        results = sorted(map(result, found), key=lambda each: -len(each[1]))
        assert results[0] == expected
        assert [rows for _, rows in results[1:]] in ([], [expected[1][:10]])
        if job.statuses == [0]:
            break
        shutil.rmtree("runs")
        shutil.copytree("before", "runs")
    assert (10 < number < 199, len(results)) == (True, 2)


class Counting:
    def __iter__(self):
        return iter(range(1000))


class Stateful:
    next = 0

    def __iter__(self):
        while True:
            self.next += 1
            yield self.next

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def shards():
    return onward.Shards("data/*", transform=corpus.numbers)


LOADERS = {
    "indices": lambda **options: onward.Loader(range(15), **options),
    "weights": lambda **options: onward.Loader(range(15), weights=np.ones(15), **options),
    "order": lambda **options: onward.Loader(range(99), order=lambda step: [step], **options),
    "mix": lambda **options: onward.Loader(onward.Mix([range(9), range(9, 20)], [1, 2]), **options),
    "stream": lambda **options: onward.Loader(Counting(), **options),
    "stateful": lambda **options: onward.Loader(Stateful(), **options),
    "shards": lambda **options: onward.Loader(shards(), **options),
    "mixed shards": lambda **options: onward.Loader(
        onward.Mix([shards(), range(9)], [2, 1]), **options
    ),
}


def batches_seen(loop, **settings):
    settings = {"dir": "run", "checkpoint_every": 1, "keep": 99, **settings}
    with contextlib.suppress(SystemExit), onward.start(**settings) as run:
        loop(run)
    return [row["batch"] for row in onward.open_run("run").metrics]


@pytest.mark.parametrize("kind", LOADERS)
def test_skipped_data_is_passed_over_and_the_run_still_resumes(kind):
    def loop(run):
        for step in run.steps(LOADERS[kind](batch_size=4, collate_fn=str), steps=14):
            run.log(batch="".join(step))

    corpus.write([20, 9])
    old = batches_seen(loop, framework="none")
    rewind(Path("run"), 3, 5)
    for stop_at in (4, 5, None):
        new = batches_seen(loop, framework="none", stop_at=stop_at)
    assert (new[:9], len(new)) == (old[:3] + old[8:], 14)


@pytest.mark.parametrize("kind", ["Loader", "DataLoader", "iterable"])
@pytest.mark.parametrize(("step", "skip", "gone"), [(2, 2, 2), (6, 1, 1), (8, 9, 3)])
def test_within_epochs_a_skip_leaves_the_last_batch_of_its_pass(torch_kit, kind, step, skip, gone):
    class Samples(torch_kit.data.IterableDataset):
        def __iter__(self):
            return iter(range(12))

    def loop(run):
        if kind == "Loader":
            loader = onward.Loader(range(12), 2, collate_fn=str)
        else:
            dataset = Samples() if kind == "iterable" else range(12)
            loader = torch_kit.data.DataLoader(
                dataset, 2, shuffle=kind == "DataLoader", collate_fn=str
            )
        for _ in run.epochs(3):
            for _, batch in run.batches(loader):
                run.log(batch=batch)

    old = batches_seen(loop)
    rewind(Path("run"), step, skip)
    batches_seen(loop, stop_at=step + 1)
    new = batches_seen(loop)
    gone += kind == "iterable" and skip > gone  # The length of that pass is not known.
    assert new == old[:step] + old[step + gone :]
