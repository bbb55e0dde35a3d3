"""Tracking objects that have no `state_dict`, and storing work that follows the last step."""

import collections
import dataclasses
import enum
import random
import sqlite3
import string
import types

import numpy as np
import pytest
import safetensors.numpy

import onward
from onward import CheckpointError

import toys
from processes import command
from resuming import resumed

Transition = collections.namedtuple("Transition", "state reward")


class Phase(enum.Enum):
    WARM, HOT = 0, 1


@dataclasses.dataclass(frozen=True, slots=True)
class Episode:
    length: int


class Memory:
    def __init__(self):
        self.transitions, self.episodes = collections.deque(maxlen=3), []
        self.phase, self.activation, self.itself = Phase.WARM, np.tanh, self
        self.rng, self.until_first = None, True

    def add(self):
        self.rng = self.rng or np.random.default_rng(1)
        self.transitions.append(Transition(self.rng.random(2), random.random()))
        self.episodes.append(Episode(len(self.transitions)))
        self.phase, self.last = Phase.HOT, types.SimpleNamespace(reward=self.rng.random())
        vars(self).pop("until_first", None)


def test_attributes_are_restored_in_place_and_inner_objects_are_made_again():
    def script(**settings):
        with onward.start(**settings) as run:
            memory = Memory()
            transitions = memory.transitions
            run.track(memory=memory)
            for _ in run.steps(steps=5):
                memory.add()
        assert (memory.transitions is transitions, memory.itself is memory) == (True, True)
        shown = {name: repr(x) for name, x in vars(memory).items() if name not in ("itself", "rng")}
        return shown, memory.rng.random()

    assert resumed(script, 4) == script(dir="unbroken") == script(dir="run")


def test_objects_that_refer_to_each_other_are_saved_once_and_stay_shared():
    def script(**settings):
        with onward.start(**settings) as run:
            run.track(nodes=(nodes := []))
            for step in run.steps(steps=30):
                nodes.append(types.SimpleNamespace(earlier=nodes[:], visits=0, number=step.index))
                for node in nodes[-1].earlier:
                    node.visits += 1
        return [node.visits for node in nodes[-1].earlier], nodes[-1].earlier[0] is nodes[0]

    assert resumed(script, 20) == (list(range(29, 0, -1)), True)


def test_an_agent_that_holds_its_model_and_optimizer_resumes_exactly(kit):
    def script(**settings):
        with onward.start(**settings) as run:
            model = run.parallel(kit.net())
            optimizer = kit.optimizer("Adam", model.parameters(), 0.1)
            agent = types.SimpleNamespace(
                model=model, optimizer=optimizer, run=run, config=run.config
            )
            run.track(agent=agent)
            assert (agent.run, agent.config is run.config) == (run, True)
            for _ in run.epochs(4):
                kit.loss(model, *map(kit.tensor, toys.arrays())).backward()
                kit.update(optimizer)
        return kit.bits(model, optimizer)

    assert resumed(script, 2) == script(dir="unbroken")


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: types.SimpleNamespace(simulator=x)])
def test_native_state_is_refused_with_the_two_methods_to_write(wrap):
    expected = r"(?s)Connection.*def state_dict\(self\).*def load_state_dict\(self, state\)"
    with onward.start(dir="run") as run, pytest.raises(CheckpointError, match=expected):
        run.track(env=wrap(sqlite3.connect(":memory:")))


def test_a_checkpoint_makes_no_object_of_a_library():
    def script():
        with onward.start(dir="run") as run:
            run.track(state=(state := {}))
            for _ in run.steps(steps=1):
                state["formatter"] = string.Template("a")

    script()
    with pytest.raises(CheckpointError, match=r"`state.formatter` was a Template.*before `track`"):
        script()


def test_dqn_on_cartpole_resumes_exactly_with_its_replay_buffer(torch_kit):
    gymnasium, torch = pytest.importorskip("gymnasium"), torch_kit.lib

    def script(**settings):
        with onward.start(**settings) as run:
            env, q = gymnasium.make("CartPole-v1"), run.parallel(torch.nn.Linear(4, 2))
            optimizer, buffer = torch.optim.Adam(q.parameters()), collections.deque(maxlen=50)
            env.action_space.seed(0)
            now = types.SimpleNamespace(state=env.reset(seed=0)[0])
            run.track(q=q, optimizer=optimizer, env=env, buffer=buffer, now=now)
            for _ in run.epochs(90):
                greedy = int(q(torch.tensor(now.state)).argmax())
                action = int(env.action_space.sample()) if random.random() < 0.5 else greedy
                after, reward, ended, *_ = env.step(action)
                buffer.append((now.state, action, reward, after, ended))
                now.state = env.reset()[0] if ended else after
                state, action, reward, after, ended = random.choice(buffer)
                target = reward + 0.9 * (not ended) * q(torch.tensor(after)).max().detach()
                (q(torch.tensor(state))[action] - target).square().backward()
                torch_kit.update(optimizer)
        return torch_kit.bits(q, optimizer), now.state.tolist()

    assert resumed(script, 61) == script(dir="unbroken")


def test_what_is_saved_after_the_last_step_is_the_runs_result(kit):
    def script():
        with onward.start(dir="run", best="max score", mirror="mirror") as run:
            kit.fill((model := kit.nn.Linear(1, 1)).bias, 0)
            run.track(model=model)
            for step in run.steps(steps=2):
                kit.fill(model.bias, step.index + 1)
                run.log(score=-step.index)
            kit.fill(model.bias, model.bias.item() * 10)
            run.save()
            kit.fill(model.bias, -1)

    def bias(source="run", **which):
        onward.open_run(source).load(model=(model := kit.nn.Linear(1, 1)), **which)
        return model.bias.item()

    script(), script()  # The second does the work again, on the state of the last step.
    assert [bias(), bias("mirror/run"), bias(step="last"), bias(step="best")] == [20, 20, 2, 1]
    assert command("export", "run", "-o", "out.safetensors").returncode == 0
    assert safetensors.numpy.load_file("out.safetensors")["bias"] == 20
    with onward.start(weights="run") as run:
        run.track(model=(model := kit.nn.Linear(1, 1)))
    assert model.bias.item() == 20
