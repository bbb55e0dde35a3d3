"""State that turns unstorable after `track` does not prevent a save."""

import collections

import numpy as np
import pytest

import onward
from onward import OnwardError
from onward.checkpoints import tracked as tracked_module
from onward.checkpoints.tracked_state import TrackedState


class Broken:
    def state_dict(self):
        raise RuntimeError("not now")

    def load_state_dict(self, state):
        raise AssertionError("there is nothing to load")


def cycle():
    loop = []
    loop += [loop, loop]
    return loop


VALUES = {
    "function": (lambda: lambda: 1, None, "is a function"),
    "object": (object, None, "is a object"),
    "array": (lambda: np.array([None]), None, "an array of objects"),
    "cycle": (cycle, [None, None], "holds itself"),
    "factory": (lambda: collections.defaultdict(lambda: 1, a=2), {"a": 2}, "custom factory"),
}


@pytest.mark.parametrize("kind", VALUES)
def test_a_save_writes_everything_else(kind):
    make, stored, problem = VALUES[kind]
    with onward.start(dir="run", framework="none") as run:
        run.track(notes=(notes := {"count": 0}), weights=(weights := np.zeros(2)))
        for step in run.steps(steps=50):
            weights += 1
            notes["count"] += 1
            if step.index == 49:
                assert run._parts.tracked.unstorable() == {}
                notes["odd"] = make()
                [(name, message)] = run._parts.tracked.unstorable().items()
    assert (name, "`notes.odd" in message, problem in message) == ("notes", True, True)
    onward.open_run("run").load(notes=(notes := {}), weights=(weights := np.zeros(2)))
    assert (notes, weights.tolist()) == ({"count": 50, "odd": stored}, [50, 50])


@pytest.mark.parametrize("kind", VALUES)
def test_track_refuses_at_once(kind):
    with pytest.raises(OnwardError, match=VALUES[kind][2]):
        TrackedState({}, None, None, None).add("notes", {"odd": VALUES[kind][0]()})


def test_an_object_whose_state_dict_raises_is_left_as_it_is(caplog):
    with onward.start(dir="run", framework="none") as run:
        run.track(notes=(notes := {"count": 1}))
        for step in run.steps(steps=50):
            if step.index == 49:
                notes["broken"] = Broken()
    assert "raised RuntimeError('not now')" in run._parts.tracked.unstorable()["notes"]
    onward.open_run("run").load(notes=(loaded := {"broken": (broken := Broken())}))
    assert loaded == {"count": 1, "broken": broken}
    assert "no state for `notes.broken`" in caplog.text


def test_too_many_plain_values_cost_only_their_own_object(monkeypatch):
    monkeypatch.setattr(tracked_module, "LONGEST_TREE", 100)
    with onward.start(dir="run", framework="none") as run:
        run.track(history=(history := []), weights=np.ones(1))
        for step in run.steps(steps=50):
            history += [0] * 100 * (step.index == 49)
    assert "too much for a safetensors header" in run._parts.tracked.unstorable()["history"]
    onward.open_run("run").load(history=(history := [7]), weights=(weights := np.zeros(1)))
    assert (history, weights.tolist()) == ([7], [1])
