"""`run.epochs` and `run.batches` around a loop that the script already has."""

import contextlib
import copy
import itertools
import os
import random
import signal
import time
import types
from pathlib import Path

import numpy as np
import pytest

import onward
from onward import OnwardError
from onward.run import epoch_starts
from onward.rundir.reader import RunReader

import toys
from processes import launch


def paused_at_every_step(script, steps):
    """Each attempt takes one step more."""
    for step in range(1, steps):
        with pytest.raises(SystemExit):
            script(dir="run", stop_at=step)
        assert onward.open_run("run").checkpoints[-1] == step
    return script(dir="run")


def dataset(kit, count=20):
    class Noisy(toys.Noisy, kit.data.Dataset):
        pass

    return Noisy(kit, count)


def classic(kit, workers=0, scheduler_first=False, **settings):
    """Three epochs of three batches, with all that such a script has around them."""
    with onward.start(**settings) as run:
        model, state = run.parallel(kit.net()), types.SimpleNamespace(best=9.0, lr=0.1)
        optimizer = kit.optimizer("Adam", model.parameters(), 0.1)
        options = {"batch_size": 8, "shuffle": True, "num_workers": workers}
        train = kit.data.DataLoader(dataset(kit), **options)
        validation = kit.data.DataLoader(dataset(kit, 9), batch_size=4)
        run.track(model=model, optimizer=optimizer, state=state)
        for epoch in run.epochs(3):
            model.train()
            state.lr *= 0.5 if scheduler_first else 1
            scale = model[0].bias.sum().item() + random.random()  # From the epoch's first state.
            onward.set_lr(optimizer, state.lr)
            run.log(head=scale)
            for i, (x, y) in run.batches(train):
                (loss := kit.loss(model, x, y) * scale).backward()
                if i % 2:
                    kit.update(optimizer)
                run.log(loss=loss, i=i, epoch=epoch, draw=kit.draw())
            model.eval()
            score = sum(
                kit.loss(model, x, y).item() for x, y in onward.Loader(validation.dataset, 4)
            )
            state.best = min(state.best, score)
            state.lr *= 1 if scheduler_first else 0.5
            run.log(score=score, last_loss=loss)
    return kit.bits(model, optimizer), vars(state), onward.open_run(run.dir).metrics


@pytest.mark.parametrize("scheduler_first", [False, True])
def test_a_classic_loop_that_is_paused_at_every_step_ends_with_the_unbroken_bits(
    kit, scheduler_first
):
    def script(**settings):
        return classic(kit, scheduler_first=scheduler_first, **settings)

    unbroken = script(dir="unbroken")
    assert [(row["epoch"], row["i"]) for row in unbroken[2]] == [divmod(n, 3) for n in range(9)]
    assert paused_at_every_step(script, 9) == unbroken
    assert script(dir="run") == unbroken


def test_the_workers_make_no_difference(kit):
    with pytest.raises(SystemExit):
        classic(kit, workers=2, dir="run", stop_at=4)
    assert classic(kit, workers=1, dir="run") == classic(kit, dir="unbroken")


class Shuffling:
    """A batch sampler that remembers its last order, and makes batches of varying size."""

    def __init__(self):
        self.indices, self.passes, self.rng = list(range(12)), 0, random.Random(0)

    def __iter__(self):
        self.passes += 1
        self.rng.shuffle(self.indices)
        cuts = [0, self.passes, 6, 12]
        return (self.indices[first:end] for first, end in itertools.pairwise(cuts))

    def __len__(self):
        return 3


def torch_loaders():
    import torch
    from torch.utils import data

    def generator():
        return torch.Generator().manual_seed(1)

    rows = [(n, str(n)) for n in range(12)]
    weighted = data.WeightedRandomSampler(range(12), 12, generator=generator())
    return {
        "generator": lambda: data.DataLoader(rows, 5, True, generator=generator()),
        "weighted": lambda: data.DataLoader(rows, 4, sampler=copy.deepcopy(weighted)),
        "batch sampler": lambda: data.DataLoader(rows, batch_sampler=Shuffling()),
        "unbatched": lambda: data.DataLoader(rows[:3], None, collate_fn=list),
        "arrays": lambda: data.DataLoader(
            data.Subset(data.TensorDataset(torch.arange(20.0)), range(3, 15)),
            4,
            True,
            generator=generator(),
        ),
    }


@pytest.mark.parametrize("name", ["generator", "weighted", "batch sampler", "unbatched", "arrays"])
def test_the_batches_are_those_of_the_loader_itself_however_often_it_is_paused(torch_kit, name):
    def script(**settings):
        with onward.start(**settings) as run:
            loader = torch_loaders()[name]()
            run.track(seen=(seen := []))
            for _ in run.epochs(3):
                batches = run.batches(loader)
                assert len(batches) == 3
                seen += (repr(pair) for pair in batches)
        return seen

    loader = torch_loaders()[name]()
    expected = [repr(pair) for _ in range(3) for pair in enumerate(loader)]
    assert paused_at_every_step(script, 9) == expected


def test_a_resume_reads_no_earlier_sample_and_a_sampler_may_have_no_end(torch_kit, monkeypatch):
    monkeypatch.setattr("onward.data.own_loader._MOST_INDICES", 6)
    read = []

    class Recorded:
        def __getitem__(self, index):
            read.append(index)
            return index

    class Endless:
        def __iter__(self):
            return ([n, random.randrange(1000, 2000)] for n in itertools.count())

    def script(**settings):
        with onward.start(**settings) as run:
            run.track(seen=(seen := []))
            loader = torch_kit.data.DataLoader(Recorded(), batch_sampler=Endless())
            for i, batch in run.batches(loader):
                seen.append(batch.tolist())
                if i == 14:
                    break
        return seen

    with pytest.raises(SystemExit):
        script(dir="run", stop_at=11)
    read.clear()
    resumed = script(dir="run")
    assert read[::2] == [11, 12, 13, 14]
    assert resumed == script(dir="unbroken")


@pytest.mark.parametrize(("workers", "has_state"), [(0, False), (0, True), (2, False)])
def test_an_iterable_dataset_resumes_as_a_stream(kit, workers, has_state):
    read = []

    class Numbers(kit.data.IterableDataset):
        position = 0

        def __iter__(self):
            worker = kit.data.get_worker_info()
            while self.position < 6:
                self.position += 1
                read.append(self.position)
                if worker is None or self.position % 2 == worker.id:
                    yield np.float32([self.position + random.random()])
            self.position = 0

    if has_state:
        Numbers.state_dict = lambda self: {"position": self.position}
        Numbers.load_state_dict = lambda self, state: vars(self).update(state)

    def script(**settings):
        with onward.start(**settings) as run:
            loader = kit.data.DataLoader(Numbers(), batch_size=2, num_workers=workers)
            run.track(seen=(seen := []))
            for _ in run.epochs(2):
                for _, x in run.batches(loader):
                    seen.extend(kit.array(x).ravel().tolist())
        return seen

    unbroken = script(dir="unbroken")
    assert sorted(map(int, unbroken)) == sorted([*range(1, 7)] * 2)
    with pytest.raises(SystemExit):
        script(dir="run", stop_at=5)
    read.clear()
    assert script(dir="run") == unbroken
    assert read == ([] if workers else [5, 6] if has_state else [1, 2, 3, 4, 5, 6])


def several_passes(kit, **settings):
    with onward.start(**settings) as run:
        model = run.parallel(kit.net())
        optimizer = kit.optimizer("SGD", model.parameters(), 0.1)
        ours = onward.Loader(toys.arrays(16), 8, micro_batch_size=4)
        plain = onward.Loader(toys.arrays(16), 8, seed=1)
        run.track(model=model, optimizer=optimizer, seen=(seen := []))
        for epoch in run.epochs(9):
            for step in run.steps(ours) if epoch != 1 else ():
                for x, y in step:
                    step.backward(kit.loss(model, x, y))
                kit.update(optimizer)
                seen.append((step.epoch, step.ends_epoch))
            for _ in range(2 * (epoch != 1)):
                for i, (x, y) in run.batches(plain):
                    kit.loss(model, x, y).backward()
                    kit.update(optimizer)
                    seen.append(kit.array(x).sum().item())
                    if i == 0 and epoch == 2:
                        break
            run.log(draw=kit.draw())
            if epoch == 2:
                break
    return kit.bits(model), seen, onward.open_run(run.dir).metrics


def test_an_epoch_may_hold_several_passes_or_none_and_break_ends_what_it_stands_in(kit):
    unbroken = several_passes(kit, dir="unbroken")
    assert [row["step"] for row in unbroken[2]] == [6, 7, 11]
    assert unbroken[1][:2] == [(0, False), (0, True)]
    assert unbroken[1][2:4] != unbroken[1][4:6]  # The second pass has another order.
    assert paused_at_every_step(lambda **x: several_passes(kit, **x), 11) == unbroken
    assert several_passes(kit, dir="run") == unbroken


def test_a_scheduler_by_plateau_and_a_stop_within_an_epoch_resume_exactly(torch_kit):
    def script(**settings):
        with onward.start(**settings) as run:
            optimizer = torch_kit.optimizer("SGD", [torch_kit.parameter([1.0])], 1.0)
            scheduler = torch_kit.lib.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            run.track(optimizer=optimizer, scheduler=scheduler)
            for epoch in run.epochs(9):
                for i, _ in run.batches(torch_kit.data.DataLoader(range(3))):
                    if (epoch, i) == (2, 1):
                        run.stop("enough")
                scheduler.step(1.0)
        return optimizer.param_groups[0]["lr"], onward.open_run(run.dir).journal()["step"]

    expected = pytest.approx(0.01), 8
    assert (
        script(dir="unbroken") == paused_at_every_step(script, 8) == script(dir="run") == expected
    )


def test_only_long_epochs_cost_a_write_each_and_keep_applies(torch_kit, monkeypatch):
    def script(**settings):
        with onward.start(**settings) as run:
            for _ in run.epochs(12):
                for _ in run.batches(torch_kit.data.DataLoader(range(3))):
                    pass
        return onward.open_run(run.dir).checkpoints

    assert script(dir="short", keep=99) == [36]
    assert script(dir="by steps", keep=99, checkpoint_every=20) == [18, 20, 36]
    monkeypatch.setattr(epoch_starts, "LONG_SECONDS", 1e-9)
    assert script(dir="long", keep=2) == [33, 36]


def test_a_signal_in_a_short_epoch_waits_for_its_end(torch_kit):
    with pytest.raises(SystemExit), onward.start(dir="run") as run:  # noqa: PT012
        for epoch in run.epochs(3):
            for i, _ in run.batches(torch_kit.data.DataLoader(range(3))):
                if (epoch, i) == (1, 0):
                    os.kill(os.getpid(), signal.SIGTERM)
    assert onward.open_run("run").checkpoints == [6]


def test_the_first_epoch_begins_again_on_the_weights_that_the_run_was_given(kit):
    classic(kit, dir="source")
    weights = {"weights": "source"}
    with pytest.raises(SystemExit):
        classic(kit, dir="run", stop_at=1, **weights)
    assert classic(kit, dir="run", **weights) == classic(kit, dir="unbroken", **weights)


def test_loops_count_their_epochs_on_and_a_finished_run_can_be_given_more(torch_kit):
    def script(last=4, **settings):
        with onward.start(**settings) as run:
            run.track(seen=(seen := []))
            for total in (2, last):
                for epoch in run.epochs(total):
                    loader = torch_kit.data.DataLoader(range(2))
                    seen.extend(f"{epoch}.{i}" for i, _ in run.batches(loader))
        return " ".join(seen)

    assert paused_at_every_step(script, 8) == "0.0 0.1 1.0 1.1 2.0 2.1 3.0 3.1"
    assert script(5, dir="run").endswith("3.1 4.0 4.1")


def test_a_script_with_a_loop_for_each_epoch_is_told_and_still_resumes(torch_kit):
    def script(**settings):
        with onward.start(**settings) as run:
            loader = torch_loaders()["batch sampler"]()
            run.track(seen=(seen := []))
            for _ in range(3):
                seen.extend(repr(pair) for pair in run.batches(loader))
        return seen

    assert script(dir="unbroken") == paused_at_every_step(script, 9)
    assert Path("unbroken/log.txt").read_text().count("one loop for each epoch") == 1


def test_an_exception_in_an_epoch_saves_nothing_and_is_no_end(torch_kit):
    with contextlib.suppress(KeyError), onward.start(dir="run") as run:
        for _ in run.epochs(2):
            for _ in run.batches(torch_kit.data.DataLoader(range(3))):
                raise KeyError
    assert (onward.open_run("run").status, onward.open_run("run").checkpoints) == ("crashed", [])


def under_no_grad(kit, run, loader):
    with kit.lib.no_grad():
        run.batches(loader)


def nested(kit, run, loader):
    for _ in run.batches(loader):
        for _ in run.batches(loader):
            pass


def untracked(kit, run, loader):
    rng = np.random.default_rng(0)
    for _ in run.batches(loader):
        rng.random()


@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        (under_no_grad, "use `run.evaluate"),
        (
            lambda kit, run, loader: [*itertools.islice(run.batches(loader), 4)],
            "wrapped in `islice`",
        ),
        (lambda kit, run, loader: [*enumerate(x for x in run.batches(loader))], "in `enumerate`"),
        (lambda kit, run, loader: [*zip(range(4), run.batches(loader), strict=False)], "in `zip`"),
        (nested, "inside another pass"),
        (untracked, "`rng` is a random generator"),
        (lambda kit, run, loader: run.batches([1, 2]), "or a range, and this is a list"),
        (lambda kit, run, loader: run.steps(loader), "use `run.batches`"),
        (lambda kit, run, loader: run.track(more={}), "inside the loop"),
    ],
)
def test_a_mistake_is_refused(kit, mistake, expected):
    with pytest.raises(OnwardError, match=expected), onward.start(dir="run") as run:  # noqa: PT012
        for _ in run.epochs(1):
            mistake(kit, run, kit.data.DataLoader(dataset(kit), batch_size=4))


@pytest.mark.parametrize("stop_at", [3, 4])
@pytest.mark.parametrize(
    ("change", "expected"),
    [({"size": 3}, "batch size of `loader` was 4"), ({"shift": 1}, "data of")],
)
def test_a_resume_on_other_data_is_refused(torch_kit, stop_at, change, expected):
    def script(size=4, shift=0, **settings):
        loader = torch_kit.data.DataLoader([n + shift for n in range(12)], size)
        with onward.start(dir="run", **settings) as run:
            for _ in run.epochs(2):
                for _ in run.batches(loader):
                    pass

    with pytest.raises(SystemExit):
        script(stop_at=stop_at)
    with pytest.raises(OnwardError, match=expected):
        script(**change)


def killed(kit, kill_at=None):
    with onward.start(dir="run", checkpoint_every=4, log_every=1) as run:
        run.track(total=(total := np.zeros(1)))
        loader = onward.Loader(np.arange(6.0), 2)
        for _ in run.epochs(4):
            for _, x in run.batches(loader):
                total += x.sum().item() * random.random()
                if run.log.step == kill_at:
                    toys.wait_for_writer()
                    os.kill(os.getpid(), signal.SIGKILL)
    return total[0]


def test_after_a_kill_the_steps_that_are_taken_again_are_compared():
    launch(killed, kill_at=6).wait()
    job = launch(killed)
    Path("other").mkdir()
    assert job.results() == launch(killed, cwd=Path("other").absolute()).results()
    assert "Step 5 repeated the last attempt bit for bit" in job.output


def test_a_resume_within_an_epoch_names_the_sums_that_cover_only_the_rest_of_it(torch_kit):
    def train_one_epoch(run):
        running_loss, t0 = 0.0, time.time()
        for _ in run.batches(torch_kit.data.DataLoader(range(3))):
            running_loss, t0 = running_loss + 1, time.time()
        return running_loss, t0

    for stop_at in (5, None):
        with contextlib.suppress(SystemExit), onward.start(dir="run", stop_at=stop_at) as run:
            for _ in run.epochs(2):
                train_one_epoch(run)
    [line] = [x for x in Path("run/log.txt").read_text().splitlines() if "fallen back" in x]
    assert ("`running_loss`" in line, "`t0`" in line) == (True, False)
    assert "`running_loss`" in RunReader("run").metadata.findings[0].message


def over_range(kit, **settings):
    with onward.start(**settings) as run:
        data, seen = onward.cycle(onward.Loader(np.arange(10), 4)), []
        run.track(data=data, seen=seen)
        for _ in run.epochs(2):
            for i, offset in run.batches(range(10, 40, 10)):
                seen.append((i, offset, next(data).tolist(), random.random()))
    return seen


def test_a_range_is_a_pass_whose_numbers_all_ranks_get(kit):
    seen = paused_at_every_step(lambda **settings: over_range(kit, **settings), 6)
    assert seen == over_range(kit, dir="unbroken")
    assert [each[:2] for each in seen] == [(0, 10), (1, 20), (2, 30)] * 2
    assert "epoch 0, step 1/6" in Path("run/log.txt").read_text()
    for of_rank in launch(over_range, 2, kit.name, dir="ranks").results():
        assert [each[:2] for each in of_rank] == [each[:2] for each in seen]


def test_numbers_that_were_copied_from_the_config_follow_a_change():
    def script(config, **settings):
        with onward.start(config, dir="run", framework="none", **settings) as run:
            state = {**config, "count": 0}
            run.track(state=state, args=(args := types.SimpleNamespace(**config)))
            for _ in run.epochs(2):
                for _ in run.batches(range(2)):
                    state["count"] += 1
                state["lr"], state["patience"] = state["lr"] / 4, state["patience"] - 1
        return state, vars(args)

    before, after = (
        {"lr": 16, "patience": 5, "noise": 0.5},
        {"lr": 32, "patience": 9, "noise": 0.25},
    )
    with pytest.raises(SystemExit):
        script(before, stop_at=2)
    with pytest.raises(SystemExit):
        script(after, stop_at=3, resume=True)
    assert Path("run/log.txt").read_text().count("`state`: lr is now 8.0, and was 4.0.") == 1
    assert script(after) == ({"lr": 2, "patience": 3, "noise": 0.25, "count": 4}, after)


@pytest.mark.parametrize("made", ["teacher", "loader", "mean"])
def test_a_pause_waits_for_the_epochs_end_if_a_pass_depends_on_the_one_before(torch_kit, made):
    def script(**settings):
        with onward.start(**settings) as run:
            model, loader = torch_kit.nn.Linear(1, 1), torch_kit.data.DataLoader(range(3))
            run.track(model=model, seen=(seen := []))
            for _ in run.epochs(2):
                total = 0.0
                for _ in run.batches(loader):
                    total += model.bias.data.add_(1).item()
                teacher = copy.deepcopy(model) if made == "teacher" else None
                mean = total / 3 if made == "mean" else None
                rows = [model.bias.item()] * 3
                second = torch_kit.data.DataLoader(rows) if made == "loader" else loader
                del rows
                for _, x in run.batches(second):
                    seen.append((x.item(), mean, teacher and teacher.bias.item()))
        return seen

    with pytest.raises(SystemExit):
        script(dir="run", stop_at=4)
    assert onward.open_run("run").checkpoints == [6]
    assert "wait for the end of the epoch" in Path("run/log.txt").read_text()
    assert script(dir="run") == script(dir="unbroken")


def test_a_switch_of_the_dataset_that_an_earlier_epoch_set_stays_set(kit):
    def script(**settings):
        with onward.start(**settings) as run:
            loader = kit.data.DataLoader(dataset(kit, 8), batch_size=4)
            run.track(seen=(seen := []))
            for epoch in run.epochs(3):
                if epoch == 1:
                    loader.dataset.has_mosaic = False
                seen.extend(vars(loader.dataset).get("has_mosaic") for _ in run.batches(loader))
        return seen

    assert paused_at_every_step(script, 6) == [None, None, False, False, False, False]
