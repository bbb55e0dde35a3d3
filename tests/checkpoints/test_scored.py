"""The best checkpoint holds the weights that were scored, even if they changed afterwards."""

from pathlib import Path

import numpy as np
import pytest

import onward
from onward.checkpoints.snapshot import Snapshots

from processes import command, launch


def scoring(kit, known=True, update_first=False, scorer=None, sharded=False, **settings):
    """The weights count the updates. Gives their value at the end."""
    scores = [1.0, 3.0, 5.0, 2.0, 4.0]  # The third step is the best.
    with onward.start(**{"dir": "run", "best": "max test/score", **settings}) as run:
        kit.fill((model := kit.nn.Linear(2, 2)).weight, 0)
        if sharded:
            from torch.distributed.fsdp import fully_shard

            fully_shard(model)
        run.track(model=model)

        def update():
            with kit.lib.no_grad():
                model.weight.add_(kit.lib.ones_like(model.weight))

        for step in run.steps(steps=5):
            if update_first:
                update()
            if known:
                with run.evaluate("test", onward.Loader([0, 1], 2)) as evaluation:
                    evaluation.log(score=scores[step.index])
            elif scorer in (None, onward.dist.rank()):
                run.log({"test/score": scores[step.index]})
            if not update_first:
                update()
    return None if sharded else model.weight[0, 0].item()


def loaded(kit, **which):
    step = onward.open_run("run").load(model=(model := kit.nn.Linear(2, 2)), **which)
    return step, np.unique(kit.weights(model)["weight"]).tolist()


def scored_files():
    return sorted(path.name for path in Path("run").glob("checkpoints/*/*.scored.*"))


@pytest.mark.parametrize("known", [True, False])
def test_best_gives_the_scored_weights_and_a_resume_the_updated_ones(kit, known):
    with pytest.raises(SystemExit):
        scoring(kit, known, stop_at=3)
    assert scoring(kit, known) == 5
    assert loaded(kit) == loaded(kit, step="best") == (3, [2])
    assert (loaded(kit, step=3), loaded(kit, step="last")) == ((3, [3]), (5, [5]))


def test_export_and_the_weights_setting_take_the_scored_weights(torch_kit):
    scoring(torch_kit)
    assert command("export", "run").returncode == command("verify", "run").returncode == 0
    assert onward.load("run-model.safetensors")["weight"].unique().tolist() == [2]
    with onward.start(dir="next", weights="run") as run:
        run.track(model=(model := torch_kit.nn.Linear(2, 2)))
        assert model.weight.unique().tolist() == [2]


def test_weights_that_stay_as_they_were_scored_are_saved_once(kit):
    scoring(kit, update_first=True)
    assert (scored_files(), loaded(kit)) == ([], (3, [3]))


def test_a_score_that_cannot_be_the_best_costs_no_copy(torch_kit, monkeypatch):
    with onward.start(dir="run", best="max test/score") as run:
        run.track(model=torch_kit.nn.Linear(2, 2))
        for step in run.steps(steps=3):
            with monkeypatch.context() as patch:
                if step.index:
                    patch.setattr(Snapshots, "take", lambda *_: pytest.fail("it took a copy"))
                with run.evaluate("test", onward.Loader([0], 1)) as evaluation:
                    evaluation.log(score=[1.0, 0.5, float("nan")][step.index])
    assert loaded(torch_kit)[0] == 1


@pytest.mark.parametrize("scorer", [None, 0, 1])
def test_any_rank_may_be_the_one_that_logs_the_score(torch_kit, scorer):
    assert launch(scoring, 2, scorer=scorer, known=scorer is None, log_every=1).results() == [5, 5]
    assert loaded(torch_kit) == (3, [2])
    assert set(scored_files()) == {"model.scored.safetensors"}


def test_each_rank_saves_its_scored_shards(torch_kit):
    launch(scoring, 2, sharded=True).succeed()
    assert (loaded(torch_kit), loaded(torch_kit, step=3)) == ((3, [2]), (3, [3]))


def test_a_better_score_after_the_loop_belongs_to_the_last_weights():
    with onward.start(dir="run", best="max score", framework="none") as run:
        run.track(weights=(weights := np.zeros(1)))
        for _ in run.steps(steps=1):
            run.log(score=1.0)
            weights += 1
        assert scored_files() == ["weights.scored.safetensors"]
        run.log(score=2.0)
    onward.open_run("run").load(step="best", weights=(best := np.zeros(1)))
    assert (best.tolist(), scored_files()) == ([1], [])


def test_saving_the_best_step_again_keeps_its_scored_weights():
    def script(steps, **settings):
        with onward.start(dir="run", best="max score", framework="none", **settings) as run:
            run.track(weights=(weights := np.zeros(1)))
            for step in run.steps(steps=steps):
                run.log(score=step.index)
                weights += 1

    with pytest.raises(SystemExit):
        script(5, stop_at=3)
    script(3, resume=True)
    assert onward.open_run("run").load(step="best", weights=(best := np.zeros(1))) == 3
    assert best.tolist() == [2]
