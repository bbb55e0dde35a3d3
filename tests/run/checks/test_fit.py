"""A checkpoint that would be incomplete, or would not load, shows when the cause appears."""

import pytest

import onward
from onward import OnwardError

from resuming import resumed


def grow(kit, at, **settings):
    with onward.start(dir="run", **settings) as run:
        run.track(model=(model := kit.net()))
        for step in run.steps(steps=8):
            if step.index == at:
                model.extra = kit.nn.Linear(2, 2)


def test_a_model_that_gains_parameters_is_refused_at_the_change(kit):
    with pytest.raises(
        OnwardError, match=r"`model.extra.bias of shape \(2,\)`.*second `run.steps`"
    ):
        grow(kit, at=1)


def test_a_later_change_is_logged_and_saved(kit, capsys):
    with pytest.raises(SystemExit):
        grow(kit, at=4, stop_at=6)
    assert "`model` has changed its structure" in capsys.readouterr().err
    with pytest.raises(OnwardError, match="does not fit the checkpoint.*`extra.weight`"):
        grow(kit, at=4)


def test_pruning_between_two_loops_resumes_exactly(torch_kit):
    from torch.nn.utils import prune

    torch = torch_kit.lib

    def train(**settings):
        with onward.start(**settings) as run:
            model = torch.nn.Linear(4, 2)
            run.track(model=model, optimizer=(optimizer := torch.optim.Adam(model.parameters())))
            for total in (2, 6):
                for _ in run.steps(steps=total):
                    model(torch.randn(4)).sum().backward()
                    torch_kit.update(optimizer)
                prune.l1_unstructured(model, "weight", 2)
            return torch_kit.bits(model)

    assert resumed(train, stop_at=4) == train(dir="unbroken")


def test_state_that_turns_unstorable_shows_after_that_step():
    def train(run):
        run.track(state=(state := {}))
        for _ in run.steps(steps=100):
            state["activation"] = lambda x: x

    with (
        pytest.raises(OnwardError, match="`state.activation` is a function"),
        onward.start(dir="run") as run,
    ):
        train(run)
    assert onward.open_run("run").journal()["findings"][0]["step"] == 1
