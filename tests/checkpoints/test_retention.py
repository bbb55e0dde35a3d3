"""Which checkpoints are kept: the last few, and the best."""

import math

import pytest

import onward
from onward import OnwardError

from resuming import resumed


@pytest.mark.parametrize(
    ("mode", "scores", "best"),
    [
        ("max", [0.1, 0.9, 0.5, 0.9], 2),
        ("max", [math.nan, -2, -1, math.nan], 3),
        ("min", [1, 0, 0.5, math.nan], 2),
        ("max", [-1, 0, -3, -2], 2),
    ],
)
@pytest.mark.parametrize("evaluated", [False, True])
def test_the_true_best_is_kept_through_a_restart(mode, scores, best, evaluated):
    def script(**settings):
        with onward.start(best=f"{mode} test/score", keep=1, **settings) as run:
            run.track(state=(state := {}))
            for step in run.steps(steps=6):
                state["step"], score = (
                    step.index + 1,
                    scores[step.index % 4] if step.index < 4 else None,
                )
                if not evaluated:
                    run.log({"test/score": score})
                    continue
                with run.evaluate("test", onward.Loader([0], 1)) as evaluation:
                    evaluation.log(score=score)

    resumed(script, 2)
    stored, state = onward.open_run("run"), {}
    assert (stored.checkpoints, stored.load(state=state, step="best"), state) == (
        [best, 6],
        best,
        {"step": best},
    )


def test_a_score_between_loops_makes_that_step_the_best():
    with onward.start(dir="run", best="max test/score", keep=1) as run:
        for total, score in enumerate([1, 3, 2], 1):
            for _ in run.steps(steps=total):
                pass
            with run.evaluate("test", onward.Loader([0], 1)) as evaluation:
                evaluation.log(score=score)
    assert (onward.open_run("run").checkpoints, onward.open_run("run").load(step="best")) == (
        [1, 2, 3],
        2,
    )


def test_rotation_keeps_the_last_few_and_a_misspelt_rule_is_reported(capsys):
    with onward.start(dir="run", checkpoint_every=2, best="min los") as run:
        for _ in run.steps(steps=11):
            run.log(loss=1)
    assert onward.open_run("run").checkpoints == [8, 10, 11]
    assert "Did you mean `loss`" in capsys.readouterr().err
    with pytest.raises(OnwardError, match="no best checkpoint"):
        onward.open_run("run").load(step="best")


def test_a_resume_remembers_keep_unless_it_is_given_again():
    def train(steps, **settings):
        with onward.start({"steps": steps}, dir="run", checkpoint_every=2, **settings) as run:
            for _ in run.steps(steps=steps):
                pass
        return len(onward.open_run("run").checkpoints)

    assert [train(12, keep=100), train(14, resume=True), train(16, resume=True, keep=2)] == [
        6,
        7,
        2,
    ]


def test_the_best_is_found_among_many_evaluations_in_one_step():
    with onward.start(dir="run", best="max set0/score", framework="none") as run:
        for step in run.steps(steps=2):
            for number in range(75):
                with run.evaluate(f"set{number}", onward.Loader([0], 1)) as evaluation:
                    evaluation.log(score=-step.index)
    assert onward.open_run("run").load(step="best") == 1
