"""A resume compares what it does again with the last attempt, and only what is promised."""

import itertools
import os
import time
from pathlib import Path

import numpy as np
import pytest

import onward
from onward import Loader, OnwardError

import toys
from processes import command, launch


class Crash(Exception):
    pass


def train(kit, *, hidden=False, plain=False, crash_at=None, data=None, loader=(), **settings):
    with onward.start(dir="run", checkpoint_every=5, log_every=2, **settings) as run:
        model = run.parallel(kit.net(dropout=0.0))
        optimizer = kit.optimizer("Adam", model.parameters(), 0.01)
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(Loader(data or toys.Noisy(kit), 8, **dict(loader)), steps=14):
            for x, y in step:
                loss = kit.loss(model, x, y)
                loss.backward() if plain else step.backward(loss)
                run.log(loss=loss, clock=time.time())
            kit.update(optimizer)
            if hidden and step.index == 1:
                model[3].p = 0.5
            if step.index == crash_at:
                raise Crash


def crashed(kit, **options):
    """The run has a checkpoint of step 5, and digests up to step 8."""
    with pytest.raises(Crash):
        train(kit, crash_at=8, **options)


def paused(kit, **options):
    with pytest.raises(SystemExit):
        train(kit, stop_at=7, **options)


def verdicts():
    return [each.get("verdict") for each in onward.open_run("run").journal()["attempts"]]


def test_repeated_steps_are_proved_and_show_gives_the_verdict(kit, capsys):
    crashed(kit)
    train(kit)
    assert "Steps 6 to 8 repeated the last attempt bit for bit." in capsys.readouterr().err
    train(kit)
    shown = command("show", "run").stdout
    assert "Attempt 2: steps 6 to 8 repeated the last attempt bit for bit." in shown
    assert "Attempt 3: the batch of step 14 was loaded again, and is the same." in shown


@pytest.mark.parametrize("plain", [False, True])
def test_lost_state_is_refused_with_its_step_and_nothing_is_lost(kit, plain):
    crashed(kit, hidden=True, plain=plain)
    before = {path: path.read_bytes() for path in Path("run").glob("[dm]*/*")} | {
        Path("run/metrics.jsonl"): Path("run/metrics.jsonl").read_bytes()
    }
    for _ in range(2):
        with pytest.raises(OnwardError, match=r"Step 6 has the same batch.*computation"):
            train(kit, hidden=True, plain=plain)
        assert {path: path.read_bytes() for path in before} == before
        assert onward.open_run("run").checkpoints == [5]
    assert verdicts()[-1].startswith("step 6 has the same batch")


def test_after_a_plain_backward_the_weights_are_compared_at_every_flush(kit, monkeypatch):
    monkeypatch.setattr("onward.run.checks.checker._SHARE_OF_TIME", 1e-12)
    with pytest.raises(Crash):
        train(kit, plain=True, crash_at=9)
    rows = np.fromfile("run/digests/attempt-1.bin", "<u4").reshape(-1, 6)
    assert rows[rows[:, 5] > 0, 0].tolist() == [2, 4, 5, 6, 8]


def test_a_difference_that_was_accepted_once_refuses_no_more(kit):
    crashed(kit, hidden=True)
    with pytest.raises(OnwardError, match="computation"):
        train(kit, hidden=True)
    with pytest.raises(Crash):
        train(kit, resume=True, crash_at=6)
    train(kit)  # Its steps 7 and 8 differ from those of the first attempt.
    assert verdicts()[-2:] == ["step 6 repeated the last attempt's samples", verdicts()[-1]]
    assert "computation" in verdicts()[-1]


def test_an_automatic_restart_goes_on_and_records_it(kit, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    crashed(kit, hidden=True)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    train(kit, hidden=True)
    stored = onward.open_run("run")
    assert (stored.status, stored.journal()["findings"][0]["subject"]) == (
        "finished",
        "computation",
    )


class Files:
    """Its data is out of sight, as it is in files."""

    def __init__(self, shift=0, only=None):
        x, y = toys.arrays()
        x[slice(None) if only is None else only] += shift
        self._read = lambda index: (x[index], y[index])

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self._read(index)


def test_data_that_changed_in_a_repeated_step_is_blamed(kit):
    crashed(kit, data=Files(), loader={"shuffle": False})
    with pytest.raises(OnwardError, match="Step 7 has the same samples.*content differs"):
        train(kit, data=Files(1, only=10), loader={"shuffle": False})


def relabelled(form, edited):
    x, y = np.zeros((3000, 6), np.float32), np.zeros(3000, int)
    y[1501] = edited
    if form == "hugging face":
        datasets = pytest.importorskip("datasets")
        table = datasets.Dataset.from_dict({"x": x, "y": y})
        return table.with_transform(lambda rows: rows)

    class Folder:
        targets = None

        def __len__(self):
            return 3000

    folder = Folder()
    Folder.__getitem__, folder.targets = lambda _, index: (x[index], y[index]), y.tolist()
    return {"arrays": (x, y), "list": list(zip(x, y, strict=True)), "class": folder}[form]


@pytest.mark.parametrize("form", ["arrays", "list", "class", "hugging face"])
def test_one_edited_label_is_refused_until_it_is_accepted(form):
    def go(edited, **settings):
        with onward.start(dir="run", framework="none", **settings) as run:
            for step in run.steps(Loader(relabelled(form, edited), 2, collate_fn=list), steps=4):
                list(step)

    with pytest.raises(SystemExit):
        go(0, stop_at=2)
    with pytest.raises(OnwardError, match="labels or arrays are not those"):
        go(1)
    go(1, resume=True)
    assert onward.open_run("run").status == "finished"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"data": Files(1)}, "Step 7 has the same samples.*content differs"),
        ({"loader": {"seed": 5}}, "Step 7 holds other samples"),
        ({"loader": {"shuffle": False}}, "Step 7 holds other samples"),
    ],
)
def test_after_a_pause_the_last_batch_is_loaded_again(kit, change, expected):
    paused(kit, data=Files())
    with pytest.raises(OnwardError, match=expected):
        train(kit, **{"data": Files(), **change})
    train(kit, data=Files())


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_has_changed_is_refused(torch_kit, stateful, workers):
    class Numbers:
        def __init__(self, first):
            self.first, self.taken = first, 0

        def __iter__(self):
            for self.taken in itertools.count(self.taken + 1):  # noqa: B020
                yield self.first + self.taken

    if stateful:
        Numbers.state_dict = lambda self: {"taken": self.taken}
        Numbers.load_state_dict = lambda self, state: vars(self).update(state)

    def go(first, **settings):
        with onward.start(dir="run", **settings) as run:
            loader = Loader(Numbers(first), 2, num_workers=workers)
            return [x.tolist() for step in run.steps(loader, steps=4) for x in step]

    with pytest.raises(SystemExit):
        go(0, stop_at=2)
    with pytest.raises(OnwardError, match="Step 2 .* content differs"):
        go(100)
    assert go(0) == [[5, 6], [7, 8]]


def test_a_finished_run_is_checked_if_its_data_is_there_and_an_evaluation_never(kit):
    class Gone(Files):
        def __getitem__(self, index):
            raise FileNotFoundError

    train(kit, data=Files())
    with pytest.raises(OnwardError, match="content differs"):
        train(kit, data=Files(1))
    train(kit, data=Gone())
    train(kit, data=Files(1), eval_only=True)
    assert onward.open_run("run").status == "finished"


def test_only_samples_are_compared_after_a_recorded_change(kit):
    crashed(kit, hidden=True)
    train(kit, hidden=True, loader={"micro_batch_size": 4})
    assert verdicts() == [None, "steps 6 to 8 repeated the last attempt's samples"]


def test_only_samples_are_compared_if_the_dataset_does_not_repeat_itself(kit):
    class Restless(Files):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + np.float32(int.from_bytes(os.urandom(3)) / 2**24), y

    crashed(kit, data=Restless())
    train(kit, data=Restless())
    assert verdicts() == [None, "steps 6 to 8 repeated the last attempt's samples"]


def test_loading_the_last_batch_again_leaves_tracked_state_alone():
    class Counting:
        def __init__(self, seen):
            self.seen = seen

        def __len__(self):
            return 10

        def __getitem__(self, index):
            self.seen["count"] += 1
            return self.seen["count"]

    def go(**settings):
        with onward.start(dir="run", framework="none", **settings) as run:
            run.track(seen=(seen := {"count": 0}))
            return [
                x.tolist() for step in run.steps(Loader(Counting(seen), 2), steps=4) for x in step
            ]

    with pytest.raises(SystemExit):
        go(stop_at=2)
    assert go() == [[5, 6], [7, 8]]


def test_ranks_prove_their_resume_after_a_kill(framework):
    options = {"checkpoint_every": 3, "log_every": 1, "epochs": 2}
    launch(toys.toy, 2, framework, kill_at=5, kill_rank=1, **options).wait()
    output = launch(toys.toy, 2, framework, **options).succeed().output
    assert "Steps 4 to 5 repeated the last attempt bit for bit." in output
