"""Starting from, or only evaluating, the weights of a run, a checkpoint or a file."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import onward
from onward import OnwardError

import toys


def starting_from(kit, weights, **settings):
    with onward.start(weights=weights, **settings) as run:
        model, copy = kit.net(), kit.net()
        run.track(net=model, ema=copy)
        taken = len([step.index for step in run.steps(steps=1)])
    assert kit.bits(model) == kit.bits(copy)
    return run.dir, kit.weights(model), taken


def test_weights_come_from_a_run_a_checkpoint_or_a_file(kit):
    _, weights = toys.train(kit, dir="source")
    state = {name: kit.tensor(value) for name, value in weights.items()}
    own = "a.pt" if kit.is_torch else "a.pdparams"
    kit.lib.save(
        {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state.items()}}
        if kit.is_torch
        else state,
        own,
    )
    onward.save("a.safetensors", state)
    for source in ("source", "source/checkpoints/step-00000008", own, "a.safetensors"):
        np.testing.assert_equal(starting_from(kit, source)[1], weights)
    folder = starting_from(kit, "a.safetensors")[0]
    assert starting_from(kit, Path("a.safetensors").rename("b.safetensors"))[0] == folder
    onward.save("b.safetensors", {**state, "0.bias": state["0.bias"] + 1})
    assert starting_from(kit, "b.safetensors")[0] != folder


def test_keys_that_do_not_match_are_listed(kit, capsys):
    state = {
        "0.bias": kit.tensor(np.ones(16)),
        "4.bias": kit.tensor(np.ones(7)),
        "other": kit.tensor(1.0),
    }
    onward.save("a.safetensors", state)
    with onward.start(weights="a.safetensors") as run:
        run.track(model=(model := kit.net()))
    assert kit.weights(model)["0.bias"].sum() == 16
    text = capsys.readouterr().err
    assert all(
        part in text
        for part in ("`0.weight`", "not in the model: `other`", "4.bias: (7,) saved, (3,) here")
    )
    with (
        pytest.raises(OnwardError, match="Nothing in .* fits"),
        onward.start(weights="a.safetensors") as run,
    ):
        run.track(model=kit.nn.Linear(1, 1))


@pytest.mark.parametrize("name", ["a.pt", "a.pdparams"])
def test_a_weights_file_cannot_run_code(torch_kit, name):
    class Trap:
        def __reduce__(self):
            return open, ("made", "w")

    Path(name).write_bytes(pickle.dumps({"weight": Trap()}, 2))
    with pytest.raises(OnwardError, match="could run code"):
        onward.start(weights=name)
    assert not Path("made").exists()


def test_eval_only_restores_takes_no_step_and_changes_nothing(kit):
    def stored():
        return {
            p: p.read_bytes()
            for p in Path("run").rglob("*")
            if p.is_file() and "eval-only" not in p.parts
        }

    with pytest.raises(SystemExit):
        toys.train(kit, stop_at=3)
    before, saved = stored(), kit.net()
    onward.open_run("run").load(model=saved)
    _, weights = toys.train(kit, eval_only=True, at_step=lambda *_: pytest.fail("a step was taken"))
    np.testing.assert_equal(weights, kit.weights(saved))
    assert stored() == before
    folder, evaluated, taken = starting_from(kit, "run", eval_only=True)
    np.testing.assert_equal(
        (evaluated, taken, onward.open_run(folder).checkpoints), (weights, 0, [])
    )
    with pytest.raises(OnwardError, match="no checkpoint to evaluate"):
        onward.start(resume=folder, eval_only=True)
