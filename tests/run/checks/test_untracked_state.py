"""State that nothing tracks is refused in the first steps, and a correct script never is."""

import builtins
import copy
import dataclasses
import itertools
import random
import time
import types
import weakref

import numpy as np
import pytest

import onward
from onward import Loader, OnwardError

import toys
from processes import command
from resuming import resumed


def steps(kit, run, *, track=True, count=6, kind="Adam"):
    """Trains a model, and yields it and its optimizer once before the loop."""
    model = run.parallel(kit.net())
    optimizer = kit.optimizer(kind, model.parameters(), 0.01)
    run.track(model=model, **({"optimizer": optimizer} if track else {}))
    return model, optimizer, run.steps(Loader(toys.arrays(), 8), steps=count)


def fit(kit, model, optimizer, step):
    for x, y in step:
        step.backward(kit.loss(model, x, y))
    kit.update(optimizer)


def framework_loader(kit, **options):
    return kit.data.DataLoader(toys.Noisy(kit, 200), batch_size=2, **options)


def step_scheduler(kit, optimizer):
    if kit.is_torch:
        return kit.lib.optim.lr_scheduler.StepLR(optimizer, 2)
    return kit.lib.optimizer.lr.StepDecay(0.1, 2)


def an_optimizer(kit, run):
    model, adam, loop = steps(kit, run, track=False)
    for step in loop:
        fit(kit, model, adam, step)


def a_scheduler(kit, run):
    model, optimizer, loop = steps(kit, run)
    decay = step_scheduler(kit, optimizer)
    for step in loop:
        fit(kit, model, optimizer, step)
        decay.step()


def a_scaler(kit, run):
    if not kit.is_torch:
        pytest.skip("Paddle's scaler is switched off on the CPU")
    model, optimizer, loop = steps(kit, run)
    scaler = kit.lib.amp.GradScaler("cpu")
    for step in loop:
        for x, y in step:
            step.backward(scaler.scale(kit.loss(model, x, y)))
        scaler.step(optimizer)
        scaler.update()


def a_copy_in_an_object(kit, run):
    model, optimizer, loop = steps(kit, run)
    helper = types.SimpleNamespace(average=kit.net())
    for step in loop:
        fit(kit, model, optimizer, step)
        kit.fill(helper.average[0].bias, step.index)


def a_dict_of_weights(kit, run):
    model, optimizer, loop = steps(kit, run)
    shadow = {name: p.detach() * 0 for name, p in model.named_parameters()}
    for step in loop:
        fit(kit, model, optimizer, step)
        for name, p in model.named_parameters():
            shadow[name] = (shadow[name] + p.detach()) / 2


def a_lone_parameter(kit, run):
    scale = kit.parameter([1.0])
    run.track(optimizer=(optimizer := kit.optimizer("SGD", [scale], 0.1)))
    for _ in run.steps(steps=6):
        scale.sum().backward()
        kit.update(optimizer)


def a_generator_in_a_closure(kit, run):
    def make(rng):
        return lambda: rng.random()

    draw = make(np.random.default_rng(0))
    for _ in run.steps(steps=6):
        draw()


def a_generator_in_a_layer(kit, run):
    class Net(kit.Module):
        def __init__(self):
            super().__init__()
            self.rng = random.Random(0)

    run.track(model=(model := Net()))
    for _ in run.steps(steps=6):
        model.rng.random()


def a_generator_of_torch(kit, run):
    if not kit.is_torch:
        pytest.skip("Paddle has no generator objects")
    noise = kit.lib.Generator()
    kit.lib.rand(1, generator=noise)  # The first draw changes all of its state, and later ones not.
    for _ in run.steps(steps=6):
        kit.lib.rand(2, generator=noise)


def a_generator_in_a_slot(kit, run):
    @dataclasses.dataclass(slots=True)
    class Trainer:
        rng: random.Random

    trainer = Trainer(random.Random(0))
    for _ in run.steps(steps=6):
        trainer.rng.random()


def a_generator_in_a_frozen_dict(kit, run):
    parts = getattr(builtins, "frozendict", dict)(rng=random.Random(0))
    for _ in run.steps(steps=6):
        parts["rng"].random()


def our_loader(kit, run):
    extra = Loader(toys.arrays(), 2)
    batches = onward.cycle(extra)
    for _ in run.steps(steps=6):
        next(batches)


def a_loader_without_a_name(kit, run):
    batches = onward.cycle(Loader(toys.arrays(), 8))
    for _ in run.steps(steps=6):
        next(batches)


def a_loader_of_the_scripts(kit, run):
    class TokenLoader:
        position = 0

    tokens = TokenLoader()
    for _ in run.steps(steps=6):
        tokens.position += 8


def an_inner_optimizer(kit, run):
    if not kit.is_torch:
        pytest.skip("Paddle's wrappers are refused at `track`")

    class Sharpness(kit.lib.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.base = kit.lib.optim.Adam(self.param_groups)
            self.step = self.base.step

    run.track(model=(model := kit.net()), optimizer=(optimizer := Sharpness(model.parameters())))
    for step in run.steps(Loader(toys.arrays(), 8), steps=6):
        fit(kit, model, optimizer, step)


def a_copy_after_track(kit, run):
    model, optimizer, loop = steps(kit, run)
    reference = copy.deepcopy(model)  # noqa: F841
    for step in loop:
        fit(kit, model, optimizer, step)


def a_copy_that_is_replaced(kit, run):
    best = kit.net().state_dict()
    model, optimizer, loop = steps(kit, run)
    for step in loop:
        fit(kit, model, optimizer, step)
        if step.index == 1:
            best = copy.deepcopy(model.state_dict())
    return best


def the_frameworks_loader(kit, run):
    def forever(loader):
        while True:
            yield from loader

    batches = forever(framework_loader(kit))
    for _ in run.steps(steps=6):
        next(batches)
        time.sleep(0.1)  # Paddle's position shows only once its thread has read ahead.


def a_zipped_loader(kit, run):
    other = framework_loader(kit)
    for _ in zip(run.steps(steps=6), other, strict=False):
        time.sleep(0.1)


def a_rebound_tensor(kit, run):
    centre = kit.tensor([0.0])
    run.track(centre=centre)
    for _ in run.steps(steps=6):
        centre = 0.9 * centre + 1


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (an_optimizer, r"`adam` is an optimizer.*run.track\(adam=adam\).*run.ignore\(adam\)"),
        (a_scheduler, "`decay` is a scheduler"),
        (a_scaler, "`scaler` is a loss scaler"),
        (a_copy_in_an_object, r"`helper.average` is a model.*track\(average=helper.average\)"),
        (a_dict_of_weights, "`shadow` is a copy of the weights"),
        (a_lone_parameter, "`scale` is a parameter"),
        (a_generator_in_a_closure, "`draw.rng` is a random generator"),
        (a_generator_in_a_layer, "`model.rng` is a random generator"),
        (a_generator_of_torch, "`noise` is a random generator"),
        (a_generator_in_a_slot, "`trainer.rng` is a random generator"),
        (a_generator_in_a_frozen_dict, r"`parts\['rng'\]` is a random generator"),
        (our_loader, "`extra` is a loader"),
        (a_loader_without_a_name, r"`batches` is a loader.*run.track\(batches=batches\)"),
        (a_loader_of_the_scripts, "`tokens` is a loader.*Give it `state_dict`"),
        (an_inner_optimizer, "`optimizer.base` is an optimizer"),
        (a_copy_after_track, "`reference` is a copy of the weights that is made after"),
        (a_copy_that_is_replaced, "`best` is a copy of the weights that the loop replaces"),
        (the_frameworks_loader, "`batches` is a loader.*onward.cycle"),
        (a_zipped_loader, "`other` is a loader"),
        (a_rebound_tensor, r"`centre` now holds another object.*`centre\[...\] = new`"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_it_is_refused_in_the_first_steps_by_name(kit, script, expected):
    with pytest.raises(OnwardError, match=expected), onward.start(dir="run") as run:
        script(kit, run)
    stored = onward.open_run("run")
    assert (stored.status, stored.checkpoints) == ("crashed", [])
    assert [each["step"] <= 3 for each in stored.journal()["findings"]] == [True]


def stateless_optimizer(kit, run):
    model, optimizer, loop = steps(kit, run, track=False, kind="SGD")
    for step in loop:
        onward.set_lr(optimizer, 0.1 / (1 + step.index))
        fit(kit, model, optimizer, step)
    return model


def rebuilt_for_each_use(kit, run):
    model, optimizer, loop = steps(kit, run)
    for step in loop:
        probe = kit.nn.Linear(6, 3)
        attack = kit.optimizer("Adam", probe.parameters(), 0.1)
        before = [p.detach().clone() for p in model.parameters()]
        kit.loss(probe, *map(kit.tensor, toys.arrays())).backward()
        kit.update(attack)
        fit(kit, model, optimizer, step)
        assert len(before) > 1
    return model


def a_teacher_and_aliases(kit, run):
    model, optimizer, loop = steps(kit, run)
    shared = getattr(kit.lib, "default_generator", None), np.random.mtrand._rand  # noqa: F841
    teacher, head, weights = kit.net(), model[-1], model.state_dict()  # noqa: F841
    for step in loop:
        teacher(kit.tensor(toys.arrays()[0]))  # In train mode, so its statistics change.
        fit(kit, model, optimizer, step)
    return model


def validation_meters_and_timers(kit, run):
    model, optimizer, loop = steps(kit, run)
    val_batches, held = onward.cycle(framework_loader(kit, shuffle=False)), Loader(toys.arrays(), 4)
    other, meter, losses, t0 = Loader(toys.arrays(), 4), onward.Meter(), [], time.time()
    for step in loop:
        fit(kit, model, optimizer, step)
        next(val_batches), next(iter(held))
        with kit.lib.no_grad():
            list(other)
        meter.update(time.time() - t0)
        losses.append(step.index)
        t0 = time.time()
    return model


def positions_from_the_step(kit, run):
    model, optimizer, loop = steps(kit, run)
    rng, extra = random.Random(), Loader(toys.arrays(), 20)
    for step in loop:
        rng.seed(step.index)
        extra.set_epoch(step.index)
        onward.set_lr(optimizer, rng.random() * abs(next(iter(extra))[0].mean().item()))
        fit(kit, model, optimizer, step)
    return model


def whole_passes(kit, run):
    model, optimizer, loop = steps(kit, run)
    unlabelled = Loader(toys.arrays(), 20)
    for step in loop:
        fit(kit, model, optimizer, step)
        with kit.lib.no_grad():
            for x, _ in unlabelled:
                model(x)  # Batch norm's statistics depend on the order.
    return model


def tracked_through_others(kit, run):
    class Average:
        def __init__(self, model):
            self.copy = copy.deepcopy(model)

        def state_dict(self):
            return self.copy.state_dict()

        def load_state_dict(self, state):
            for name, tensor in self.copy.state_dict().items():
                tensor.copy_(state[name]) if kit.is_torch else tensor.set_value(state[name])

    model, optimizer, loop = steps(kit, run)
    average, rngs, extra = Average(model), [np.random.default_rng(1)], Loader(toys.arrays(), 16)
    batches, alias = onward.cycle(extra), rngs[0]
    run.track(average=average, rngs=rngs, extra=extra)
    for step in loop:
        fit(kit, model, optimizer, step)
        noise = alias.random() + next(batches)[0].mean().item() + average.copy[0].bias[0].item()
        kit.fill(average.copy[0].bias, noise)
    return average.copy


def ignored(kit, run):
    model, optimizer, loop = steps(kit, run)
    shown = types.SimpleNamespace(rng=random.Random(), names=itertools.cycle("ab"))
    run.ignore(shown)
    for step in loop:
        fit(kit, model, optimizer, step)
        shown.rng.random(), next(shown.names)
    return model


@pytest.mark.parametrize(
    "script",
    [
        stateless_optimizer,
        rebuilt_for_each_use,
        a_teacher_and_aliases,
        validation_meters_and_timers,
        positions_from_the_step,
        whole_passes,
        tracked_through_others,
        ignored,
    ],
)
def test_a_correct_script_has_no_finding_and_resumes_exactly(kit, script, capsys):
    def train(**settings):
        with onward.start(checkpoint_every=1, **settings) as run:
            return kit.bits(script(kit, run))

    assert resumed(train, stop_at=4) == train(dir="unbroken")
    assert "findings" not in onward.open_run("run").journal()
    assert "not tracked" not in capsys.readouterr().err


def late(*, track=False, **settings):
    with onward.start(dir="run", framework="none", checkpoint_every=4, **settings) as run:
        rng = random.Random(0)
        run.track(state={}, **({"rng": rng} if track else {}))
        for step in run.steps(steps=20):
            if step.index >= 5:
                rng.random()


def test_a_late_finding_stops_no_save_and_refuses_the_resume_until_it_is_accepted(capsys):
    with pytest.raises(SystemExit):
        late(stop_at=10)
    assert "Step 8: `rng` is a random generator" in capsys.readouterr().err
    assert onward.open_run("run").checkpoints == [4, 8, 10]
    assert "Found at step 8 (stops a resume): `rng`" in command("show", "run").stdout
    with pytest.raises(OnwardError, match=r"Step 8: `rng`(.|\n)*to go on from the checkpoint"):
        late()
    with pytest.raises(SystemExit):
        late(resume=True, stop_at=14)
    late()
    assert "Found at step 8 (accepted)" in command("show", "run").stdout


def test_the_resume_may_track_what_was_found(capsys):
    with pytest.raises(SystemExit):
        late(stop_at=10)
    late(track=True, resume=True)
    assert "`rng` is not in the checkpoint, so it starts anew" in capsys.readouterr().err
    assert onward.open_run("run").load(rng=random.Random()) == 20


def test_a_save_that_is_due_comes_before_an_early_refusal(kit):
    with pytest.raises(OnwardError, match="`adam`"), onward.start(dir="run", stop_at=2) as run:
        an_optimizer(kit, run)
    assert onward.open_run("run").checkpoints == [2]


def test_a_resume_names_the_counters_that_have_fallen_back_and_goes_on(capsys):
    def train(**settings):
        with onward.start(framework="none", **settings) as run:
            global_step, best_acc, running_loss, start_time, width = 0, None, 0.0, 0.0, 3
            run.track(state={})
            for i, step in enumerate(run.steps(steps=6)):  # noqa: B007
                global_step, best_acc = global_step + 1, step.index / 8
                running_loss, start_time = running_loss + width, time.time()
            return global_step, best_acc, start_time

    assert resumed(train, stop_at=4)[0] == 2
    [warning] = [line for line in capsys.readouterr().err.splitlines() if "not tracked" in line]
    assert "values: `global_step` (it had 4), `best_acc` (it had 0.375). " in warning
    assert 'state = {"global_step": ..., "best_acc": ...}' in warning


def test_looking_keeps_nothing_alive_and_survives_odd_objects():
    class Odd:
        def __getattribute__(self, name):
            raise SystemError(name)

    with onward.start(dir="run", framework="none") as run:
        odd, large = Odd(), np.zeros(10)  # noqa: F841
        (nested := []).append(nested)
        reference = weakref.ref(large)
        for step in run.steps(steps=3):
            if step.index == 2:
                del large
                assert reference() is None
