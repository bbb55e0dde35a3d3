"""`break`, `stop`, `save`, and several loops in one run."""

import contextlib
import itertools
import shutil
import sys
import time

import pytest
import tqdm

import onward
from onward import Loader, OnwardError, dist

import toys
from processes import launch


def two_phases(kit, **settings):
    """The first ends by `break`. Then a layer is unfrozen, one is reset, and the data changes."""
    with onward.start(**settings) as run:
        model = run.parallel(kit.net())
        kit.freeze(model[0].weight)
        optimizer = kit.optimizer("Adam", list(model.parameters())[1:], 0.01)
        run.track(model=model, optimizer=optimizer)

        def update(step):
            for x, y in step:
                step.backward(loss := kit.loss(model, x, y))
                run.log(loss=loss, epoch=step.epoch)
            kit.update(optimizer)

        for step in run.steps(onward.Loader(toys.Noisy(kit), 18), epochs=5):
            update(step)
            if step.index == 3:
                break
        with run.evaluate("between", onward.Loader(toys.arrays(), 9)) as evaluation:
            for x, y in evaluation:
                evaluation.log(loss=kit.loss(model, x, y))
        kit.freeze(model[0].weight, False)
        kit.fill(model[4].weight, 0.0)
        optimizer = kit.optimizer("Adam", model.parameters(), 0.001)
        run.track(optimizer=optimizer, more={})
        for step in run.steps(onward.Loader(toys.Noisy(kit, 18), 9), epochs=4):
            update(step)
    return kit.bits(model, optimizer), evaluation.results, onward.open_run(run.dir).metrics


def test_two_phases_and_a_break_resume_from_every_step(kit):
    unbroken = two_phases(kit, dir="unbroken")
    assert [row["epoch"] for row in unbroken[2] if "epoch" in row] == [0, 0, 0, 1, 2, 2, 3, 3]
    for step in range(9):
        with pytest.raises(SystemExit):
            two_phases(kit, dir="run", stop_at=step)
    assert two_phases(kit, dir="run") == two_phases(kit, dir="run") == unbroken


def test_two_phases_resume_on_three_ranks(framework):
    unbroken = launch(two_phases, 3, framework, dir="unbroken").results()
    for step in (4, 6):
        assert launch(two_phases, 3, framework, dir="run", stop_at=step).wait().statuses == [75] * 3
    assert launch(two_phases, 3, framework, dir="run").results() == unbroken


def test_a_loop_for_each_epoch_is_the_same_run_as_one_loop():
    def seen(totals, folder):
        loader = Loader(range(10), 4, collate_fn=list)
        with onward.start(dir=folder) as run:
            return [
                (s.index, s.epoch, s.ends_epoch, *s)
                for total in totals
                for s in run.steps(loader, **total)
            ]

    assert seen([{"epochs": 1}, {"steps": 4}, {"epochs": 3}], "a") == seen([{"epochs": 3}], "b")
    with pytest.raises(OnwardError, match="is a total.*write `steps=7`"):
        seen([{"steps": 5}, {"steps": 2}], "c")


@pytest.mark.parametrize(("where", "finished"), [("top", 2), ("bottom", 3)])
def test_break_saves_the_state_as_it_was_then_and_ends_the_loop_for_good(where, finished):
    def train():
        with onward.start(dir="run") as run:
            run.track(state=(state := {"count": 0}))
            for step in run.steps(steps=9):
                if where == "top" and step.index == 2:
                    break
                for _ in step:
                    state["count"] += 1
                if where == "bottom" and step.index == 2:
                    break
            count, state["count"] = state["count"], -1
        return count

    assert train() == train() == finished
    assert onward.open_run("run").checkpoints == [finished]


def by_break(steps):
    for step in steps:
        if step.index == 2:
            break


def by_return(steps):
    for _, step in enumerate(steps):
        with contextlib.nullcontext():
            if step.index == 2:
                return step
    return None


def through_wrappers(steps):
    def own(inner):
        yield from inner

    for step in own(tqdm.tqdm(steps)):
        if step.index == 2:
            break


def by_islice(steps):
    for step in itertools.islice(steps, 2):
        list(step)


def by_exception(steps):
    with contextlib.suppress(KeyError):
        for step in tqdm.tqdm(steps):
            {0: 0, 1: 1}[step.index]


def by_exit(steps):
    with contextlib.suppress(SystemExit):
        for step in steps:
            with contextlib.nullcontext():
                sys.exit(1) if step.index == 2 else None


@pytest.mark.parametrize(
    "leave", [by_break, by_return, through_wrappers, by_islice, by_exception, by_exit]
)
def test_only_leaving_on_purpose_ends_a_loop_and_that_is_saved_at_once(leave):
    on_purpose = leave not in (by_exception, by_exit)
    with onward.start(dir="run") as run:
        leave(held := run.steps(steps=9))
        assert onward.open_run("run").checkpoints == [2] * on_purpose
        with run.evaluate("finally", Loader([0], 1)):
            del held
        if not on_purpose:
            with pytest.raises(OnwardError, match="half done"):
                for _ in run.steps(steps=10):
                    pass
    stored = onward.open_run("run")
    assert (stored.checkpoints, stored.status) == (
        ([2], "finished") if on_purpose else ([], "paused")
    )


def test_returning_from_inside_a_micro_batch_is_an_error():
    def train(run):
        for step in run.steps(steps=9):
            for _ in step:
                return

    with pytest.raises(OnwardError, match="half done"), onward.start(dir="run") as run:
        train(run)
    assert onward.open_run("run").checkpoints == []


def logging_on_one_rank():
    with onward.start(dir="run") as run:
        for step in run.steps(steps=9):
            if step.index == 2:
                run.log(done=1) if dist.is_main() else None
                break
        return [step.index for step in run.steps(steps=4)]


def test_ranks_agree_on_whether_the_step_of_a_break_counts():
    assert launch(logging_on_one_rank, 2).results() == [[3], [3]]


def test_a_replay_matches_evaluations_by_name_and_tracking_again_changes_no_rate(torch_kit):
    def script(**settings):
        def score(name):
            with run.evaluate(name, Loader([0], 1)) as evaluation:
                evaluation.log(lr=group["lr"])
            return evaluation.results["lr"]

        with onward.start(**settings) as run:
            optimizer, scores = torch_kit.optimizer("SGD", torch_kit.net().parameters(), 1.0), []
            for total in (2, 5):
                run.track(optimizer=optimizer)
                group = optimizer.param_groups[0]
                score("baseline") if not run.resumed else None
                scores.append(score("before"))
                for _ in run.steps(steps=total):
                    optimizer.param_groups[0]["lr"] /= 2
        return scores, optimizer.param_groups[0]["lr"]

    with pytest.raises(SystemExit):
        script(dir="run", stop_at=3)
    assert script(dir="run") == script(dir="unbroken") == ([1, 0.25], 1 / 32)


def test_what_happens_between_loops_does_not_replace_the_best():
    with onward.start(dir="run", best="max score") as run:
        run.track(state=(state := {"weights": "trained"}))
        for _ in run.steps(steps=1):
            run.log(score=1)
        state["weights"] = "reset"
        run.save()
        for _ in run.steps(steps=2):
            pass
    assert (onward.open_run("run").load(state=state), state) == (1, {"weights": "trained"})


def test_a_finished_run_can_be_made_longer():
    def train(steps, **settings):
        with onward.start({"steps": steps}, dir="run", **settings) as run:
            return [(step.index, step.every(3)) for step in run.steps(steps=steps)]

    assert train(4) == [(0, False), (1, False), (2, True), (3, True)]
    assert train(5, resume=True) == [(4, True)]


def wishing(kit, callers):
    with onward.start(dir="run", log_every=1000, keep=9) as run:
        model = run.parallel(kit.net())
        run.track(model=model)
        loader, taken = onward.Loader(toys.arrays(), 8), 0
        for total in (500, 600):
            for step in run.steps(loader, steps=total):
                for x, y in step:
                    step.backward(kit.loss(model, x, y))
                taken += 1
                if dist.rank() in callers and step.index in (4, 9):
                    run.save() if step.index == 4 else run.stop("enough")
    return taken


@pytest.mark.parametrize(("callers", "late"), [([0, 1, 2], 0), ([2], 1)])
def test_save_and_stop_take_effect_on_all_ranks(framework, callers, late):
    assert launch(wishing, 3, framework, callers=callers).results() == [10 + late] * 3
    stored = onward.open_run("run")
    assert (stored.checkpoints, stored.status, stored.journal()["reason"]) == (
        [5 + late, 10 + late],
        "finished",
        "enough",
    )
    if not late:
        assert launch(wishing, 3, framework, callers=callers).results() == [0] * 3


def by_epoch(kit, how, **settings):
    """A loop for each epoch, and between them what such scripts do."""
    with onward.start(keep=1, **settings) as run:
        model, data = kit.net(norm=False), Loader(toys.arrays(), 20)
        optimizer = kit.optimizer("Adam", model[3].parameters(), 0.01)
        patience, copies = {"best": 0, "since": 0}, []
        run.track(model=model, optimizer=optimizer, patience=patience)
        for epoch in range(1, 5):
            for step in run.steps(data, epochs=epoch):
                for x, y in step:
                    step.backward(kit.loss(model, x, y))
                kit.update(optimizer)
            onward.save(run.dir / f"epoch-{epoch}", dict(model.state_dict()))
            copies.append(kit.bits(model))
            patience.update(since=(epoch <= patience["best"]) * (patience["since"] + 1), best=epoch)
            if patience["since"] and how == "break":
                break
            run.stop() if patience["since"] else None
            if epoch == 2:
                rate = abs(float(kit.weights(model)["3.bias"][0]))
                run.track(optimizer=(optimizer := kit.optimizer("Adam", model.parameters(), rate)))
    saved = (onward.load(path, framework="numpy") for path in sorted(run.dir.glob("epoch-*")))
    return copies, [state["3.bias"].tolist() for state in saved]


@pytest.mark.parametrize("how", ["stop", "break"])
def test_the_code_between_loops_sees_the_state_that_it_saw_the_first_time(kit, how):
    unbroken = by_epoch(kit, how, dir="unbroken")
    for step in (3, 4, 7):
        with pytest.raises(SystemExit):
            by_epoch(kit, how, dir="run", stop_at=step)
    assert by_epoch(kit, how, dir="run") == by_epoch(kit, how, dir="run") == unbroken
    assert (len({*unbroken[0]}), onward.open_run("run").checkpoints) == (4, [2, 4, 6, 8])


def test_without_the_checkpoint_of_a_loops_end_a_resume_must_be_asked_for(torch_kit):
    unbroken = two_phases(torch_kit, dir="unbroken")
    with pytest.raises(SystemExit):
        two_phases(torch_kit, dir="run", stop_at=6)
    shutil.rmtree("run/checkpoints/step-00000004")
    with pytest.raises(OnwardError, match="step-00000004.* is missing.*accept that with"):
        two_phases(torch_kit, dir="run")
    assert two_phases(torch_kit, dir="run", resume=True) == unbroken


def resizing():
    class Scaled:
        scale = 1.0

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return self.scale

    with onward.start(dir="run") as run:
        test = onward.Loader(data := Scaled(), 1, num_workers=1)
        for total, data.scale in ((1, 1.0), (2, 2.0)):
            for _ in run.steps(steps=total):
                with run.evaluate("test", test) as evaluation:
                    for x in evaluation:
                        evaluation.log(x=x)


def test_an_evaluations_workers_see_a_dataset_that_changed_between_loops():
    launch(resizing).succeed()
    assert [row["test/x"] for row in onward.open_run("run").metrics] == [1, 2]


def fine_tuning(kit, **settings):
    """Goes back to the best, wraps it, and skips a stage. It gives what it saw on the way."""
    with onward.start(best="max score", keep=1, **settings) as run:
        body, data, seen = kit.net(norm=False), Loader(toys.arrays(), 20), []
        run.track(body=body)

        def train(model, total, skip=False):
            run.track(optimizer=(optimizer := kit.optimizer("SGD", model.parameters(), 0.1)))
            seen.append(kit.bits(body))
            for step in run.steps(data, steps=total):
                if skip:
                    break
                for x, y in step:
                    step.backward(kit.loss(model, x, y))
                kit.update(optimizer)
                run.log(score=[1, 2, 0, 3, 4, 5][step.index])

        train(body, 3)
        seen[:] = [onward.open_run(run.dir).load(step="best", body=body)]
        run.track(whole=(whole := kit.nn.Sequential(body, kit.nn.Linear(3, 3))))
        train(whole, 5, skip=True)
        kit.fill(body[0].bias, 0.0)
        train(whole, 6)
    return seen, kit.bits(whole)


def test_between_loops_the_best_and_what_is_newly_tracked_are_as_they_were_then(kit):
    unbroken = fine_tuning(kit, dir="unbroken")
    for step in (3, 4, 5):
        with pytest.raises(SystemExit):
            fine_tuning(kit, dir="run", stop_at=step)
    assert (fine_tuning(kit, dir="run"), unbroken[0][0]) == (unbroken, 2)


def test_a_freeze_between_loops_that_the_script_now_has_holds(torch_kit):
    def script(frozen, **settings):
        with contextlib.suppress(SystemExit), onward.start(dir="run", **settings) as run:
            run.track(model=(model := torch_kit.net()))
            for _ in run.steps(steps=1):
                pass
            torch_kit.freeze(model[0].bias, frozen)
            for _ in run.steps(steps=3):
                pass
        return model[0].bias.requires_grad

    assert (script(False, stop_at=2), script(True)) == (True, False)


def distilling(kit, **settings):
    import copy

    with onward.start(**settings) as run:
        for total in (2, 6):
            model, nets = run.parallel(kit.net(norm=False)), {"teacher": kit.net(norm=False)}
            optimizer = kit.optimizer("SGD", model.parameters(), 0.1)
            run.track(model=model, optimizer=optimizer, nets=nets)
            for step in run.steps(onward.Loader(toys.arrays(), 20), steps=total):
                if step.index == 3:
                    nets["teacher"] = copy.deepcopy(model)
                    nets["teacher"].eval()
                for x, _ in step:
                    step.backward((model(x) - nets["teacher"](x).detach()).square().mean())
                kit.update(optimizer)
    return kit.bits(model)


def test_a_model_can_be_replaced_between_loops_and_a_teacher_within_one(framework):
    assert launch(distilling, 2, framework, dir="run", stop_at=4).wait().statuses == [75, 75]
    unbroken = launch(distilling, 2, framework, dir="unbroken").results()
    assert launch(distilling, 2, framework, dir="run").results() == unbroken


def test_the_score_of_a_model_that_no_checkpoint_has_marks_none_as_the_best(torch_kit):
    with onward.start(dir="run", best="max test/score") as run:
        run.track(model=torch_kit.net())
        for _ in run.steps(steps=1):
            pass
        run.track(head=torch_kit.net())
        with run.evaluate("test", Loader([0], 1)) as evaluation:
            evaluation.log(score=1)
    assert onward.open_run("run").journal()["best"] is None


def test_a_pause_names_the_step_whose_checkpoint_is_still_being_written(monkeypatch):
    from onward.checkpoints.writer import CheckpointWriter

    write = CheckpointWriter._write
    monkeypatch.setattr(CheckpointWriter, "_write", lambda *job: (time.sleep(0.2), write(*job)))
    with contextlib.suppress(SystemExit), onward.start(dir="run", checkpoint_every=2) as run:  # noqa: SIM117
        with contextlib.suppress(ZeroDivisionError):
            for step in run.steps(steps=9):
                run.log(share=1 / (4 - step.index))
    assert "Paused at step 4" in (run.dir / "log.txt").read_text()
