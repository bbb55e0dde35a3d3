"""What `track` restores, which checkpoints are kept, and weights from elsewhere."""

import collections
import contextlib
import copy
import math
import pickle
import random
from pathlib import Path

import numpy as np
import pytest

import onward
from onward import OnwardError

import toys


def resumed(script, stop_at):
    with pytest.raises(SystemExit):
        script(dir="run", stop_at=stop_at)
    return script(dir="run")


def test_every_kind_of_object_comes_back_in_place(kit):
    def script(**settings):
        with onward.start(**settings) as run:
            count, array, meter = kit.tensor([0.0]), np.zeros(2), onward.Meter()
            generators = [np.random.default_rng(1), random.Random(1), np.random.RandomState(1)]
            nested = {
                "count": count,
                "meters": (meter,),
                "recent": collections.deque(maxlen=2),
                "gone": 1,
            }
            history, batches = [], onward.cycle(onward.Loader(range(5), 2, collate_fn=list))
            run.track(
                array=array, generators=generators, nested=nested, history=history, batches=batches
            )
            for step in run.steps(steps=5):
                count.add_(kit.tensor([1.0]))
                array += sum(generator.random() for generator in generators)
                (
                    meter.update(step.index),
                    nested["recent"].append(step.index),
                    nested.pop("gone", None),
                )
                history.append({step.index: next(batches)})
        return count.tolist(), array.tolist(), meter.mean, history, nested["recent"], list(nested)

    assert resumed(script, 4) == script(dir="unbroken")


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
            list(run.steps(steps=total))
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


@pytest.mark.parametrize("scheduler", [None, "MultiStepLR", "LambdaLR"])
def test_new_hyperparameters_hold_and_unchanged_ones_undo_nothing(torch_kit, scheduler):
    torch, seen = torch_kit.lib, []

    def script(lr, decay, **settings):
        with (
            contextlib.suppress(SystemExit),
            onward.start({"lr": lr, "decay": decay}, dir="run", **settings) as run,
        ):
            model = torch.nn.Linear(1, 1)
            optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=decay)
            rule = [1] if scheduler == "MultiStepLR" else lambda step: 0.1 if step else 1
            schedulers = (
                [getattr(torch.optim.lr_scheduler, scheduler)(optimizer, rule)] if scheduler else []
            )
            run.track(model=model, optimizer=optimizer, schedulers=schedulers)
            for _ in run.steps(steps=6):
                model.weight.sum().backward()
                torch_kit.update(optimizer)
                [group] = optimizer.param_groups
                seen.append(
                    (group["lr"], group["weight_decay"], int(optimizer.state[model.weight]["step"]))
                )
                [each.step() for each in schedulers]

    script(0.1, 0.5, stop_at=2), script(0.1, 0.5, stop_at=3)
    script(0.4, 0.0, stop_at=5, resume=True), script(0.4, 0.0)
    factor = 0.1 if scheduler else 1
    later = [(0.1 * factor, 0.5)] * 2 + [(0.4 * factor, 0.0)] * 3
    np.testing.assert_allclose(seen, [(*pair, n) for n, pair in enumerate([(0.1, 0.5), *later], 1)])


@pytest.mark.parametrize("kit", ["paddle"], indirect=True)
@pytest.mark.parametrize("scheduled", [False, True])
def test_a_new_rate_holds_on_paddle(kit, scheduled):
    seen = []

    def script(lr, **settings):
        with (
            contextlib.suppress(SystemExit),
            onward.start({"lr": lr}, dir="run", **settings) as run,
        ):
            rate = kit.lib.optimizer.lr.MultiStepDecay(lr, [1]) if scheduled else lr
            optimizer = kit.optimizer("Momentum", kit.net().parameters(), rate)
            run.track(optimizer=optimizer)
            for _ in run.steps(steps=5):
                seen.append(optimizer.get_lr())
                rate.step() if scheduled else optimizer.set_lr(lr / 10)

    script(1.0, stop_at=2), script(1.0, stop_at=3), script(4.0, resume=True)
    assert seen == pytest.approx([1, 0.1, 0.1, 0.4, 0.4])


def test_a_zeroed_gradient_is_not_forgotten(kit):
    def script(**settings):
        with onward.start(**settings) as run:
            model = kit.nn.Linear(1, 1)
            optimizer = kit.optimizer("Adam", model.parameters(), 0.1)
            run.track(model=model, optimizer=optimizer)
            for step in run.steps(steps=4):
                (model.bias if step.index else model.weight).sum().backward()
                optimizer.step()
                optimizer.zero_grad(set_to_none=False) if kit.is_torch else optimizer.clear_grad()
        return kit.bits(model)

    assert resumed(script, 2) == script(dir="unbroken")


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("stop_at", [2, 3, 4])
def test_gradients_that_add_up_over_steps_are_saved(kit, sparse, stop_at):
    def script(**settings):
        with onward.start(**settings) as run:
            model = kit.nn.Sequential(kit.nn.Embedding(9, 3, sparse=sparse), kit.nn.Linear(3, 1))
            optimizer = kit.optimizer("SGD", model.parameters(), 0.1)
            run.track(model=model, optimizer=optimizer)
            optimizer.zero_grad() if kit.is_torch else optimizer.clear_grad()  # A common habit.
            for step in run.steps(onward.Loader(np.arange(20) % 9, 5), steps=6):
                for x in step:
                    step.backward(model(x).square().mean())
                if step.every(3):
                    kit.update(optimizer)
        return kit.bits(model)

    assert resumed(script, stop_at) == script(dir="unbroken")
    stored = onward.load(f"run/checkpoints/step-{stop_at:08}/optimizer.safetensors")
    assert ("onward.gradients" in stored) == (stop_at != 3)


@pytest.mark.parametrize("stop_at", [1, 3, 5])
def test_modes_that_the_loop_switched_at_one_step_stay_switched(kit, stop_at):
    def script(**settings):
        with onward.start(**settings) as run:
            model = kit.net()
            optimizer = kit.optimizer("Adam", model.parameters(), 0.1)
            run.track(models=[kit.net(), model], optimizer=optimizer)
            model.eval(), kit.freeze(model[0].weight)
            for total in (4, 6):
                for step in run.steps(onward.Loader(toys.arrays(), 4), steps=total):
                    if step.index == 0:
                        model.train()
                    if step.index == 2:
                        model[1].eval(), kit.freeze(model[0].weight, False)
                        kit.freeze(model[4].bias)
                    for x, y in step:
                        step.backward(kit.loss(model, x, y))
                    kit.update(optimizer)
        return kit.bits(model)

    assert resumed(script, stop_at) == script(dir="unbroken")


def test_modes_that_the_script_now_sets_up_differently_are_the_scripts(torch_kit):
    def script(frozen, **settings):
        with contextlib.suppress(SystemExit), onward.start(dir="run", **settings) as run:
            run.track(model=(model := torch_kit.net()))
            torch_kit.freeze(model[frozen].bias)
            for step in run.steps(steps=2):
                if step.index == 0:
                    model[3].eval()
        return [model[n].bias.requires_grad for n in (0, 4)], model[3].training

    script(0, stop_at=1)
    assert script(4) == ([True, False], False)


def test_gradients_left_over_are_no_bare_backward_and_do_not_hide_the_best(torch_kit):
    def script(**settings):
        with onward.start(best="max test/score", **settings) as run:
            model = run.parallel(torch_kit.net())
            optimizer = torch_kit.optimizer("SGD", model.parameters(), 0.1)
            run.track(model=model, optimizers=[optimizer])
            for step in run.steps(onward.Loader(toys.arrays(), 4, micro_batch_size=2), steps=3):
                list(step)  # A first pass with no gradients, as GradCache makes.
                optimizer.zero_grad()
                for x, y in step:
                    step.backward(torch_kit.loss(model, x, y))
                optimizer.step()
            optimizer.zero_grad()
            with run.evaluate("test", onward.Loader([0], 1)) as evaluation:
                evaluation.log(score=1)
        return torch_kit.bits(model), onward.open_run(run.dir).load(step="best")

    assert resumed(script, 2) == script(dir="unbroken")


def held_group(torch, model, optimizer):
    group = optimizer.param_groups[0]
    return lambda step: group.update(lr=group["lr"] / 2)


def held_rate(torch, model, optimizer):
    optimizer.param_groups[0]["lr"] = rate = torch.tensor(0.1)
    return lambda step: rate.mul_(0.5)


def added_group(torch, model, optimizer):
    model[0].requires_grad_(False)
    group = {"params": list(model[0].parameters()), "lr": 0.5}
    return lambda step: step or (model[0].requires_grad_(), optimizer.add_param_group(group))


def flat_gradients(torch, model, optimizer):
    flat = torch.zeros(51)
    model[3].weight.grad, model[3].bias.grad = flat[:48].view(3, 16), flat[48:]
    optimizer.zero_grad = lambda: None
    return lambda step: flat.mul_(0.5)


def wide_gradients(torch, model, optimizer):
    if not hasattr(model[3].bias, "grad_dtype"):
        pytest.skip("in this torch, a gradient has its parameter's type")
    model.unused = torch.nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    model.unused.grad_dtype, model.unused.grad = torch.float32, torch.full([1], 1.001)
    optimizer.add_param_group({"params": [model.unused]})
    optimizer.step = optimizer.zero_grad = lambda: None
    return lambda step: model[3].bias.data.add_(model.unused.grad.mul_(1.001))


def quantized(torch, model, optimizer):
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    torch.ao.quantization.prepare_qat(model, inplace=True)
    return lambda step: None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "habit", [held_group, held_rate, added_group, flat_gradients, wide_gradients, quantized]
)
def test_habits_of_torch_scripts_resume_to_the_same_bits(torch_kit, habit):
    def script(**settings):
        with onward.start(**settings) as run:
            model = torch_kit.net(norm=False)
            optimizer = torch_kit.optimizer("Adam", model[3].parameters(), 0.1)
            after_step = habit(torch_kit.lib, model, optimizer)
            run.track(optimizer=optimizer, model=model)
            for step in run.steps(onward.Loader(toys.arrays(), 4), steps=4):
                for x, y in step:
                    step.backward(torch_kit.loss(model, x, y))
                torch_kit.update(optimizer), after_step(step.index)
        return torch_kit.bits(model, optimizer)

    assert resumed(script, 2) == script(dir="unbroken")


@pytest.mark.parametrize("kind", ["LBFGS", "restarts"])
def test_state_that_paddles_own_state_dicts_leave_out_is_saved(monkeypatch, kind):
    monkeypatch.setenv("ONWARD_FRAMEWORK", "paddle")
    kit = toys.Kit(pytest.importorskip("paddle").__name__)

    def script(**settings):
        with onward.start(**settings) as run:
            model, data = kit.net(norm=False), list(map(kit.tensor, toys.arrays()))
            rate = kit.lib.optimizer.lr.CosineAnnealingWarmRestarts(0.1, 2, 2)
            arguments = ("SGD", model.parameters(), rate)
            optimizer = kit.optimizer(*arguments) if kind == "restarts" else None
            optimizer = optimizer or kit.optimizer(kind, model.parameters(), 0.1, max_iter=2)
            run.track(model=model, optimizer=optimizer)

            def closure():
                optimizer.clear_grad()
                (loss := kit.loss(model, *data)).backward()
                return loss

            for _ in run.steps(steps=6):
                closure()
                optimizer.step(*[closure] * (kind == "LBFGS")), rate.step()
        return kit.bits(model)

    assert resumed(script, 3) == script(dir="unbroken")


def test_a_buffer_of_another_shape_is_refused_unless_its_layer_takes_it(kit):
    def script(size, **settings):
        with onward.start(dir="run", **settings) as run:
            (model := kit.nn.Linear(1, 1)).register_buffer("table", kit.tensor([1.0] * size))
            run.track(model=model)
            list(run.steps(steps=2))

    script(1)
    with pytest.raises(OnwardError, match="(?s)`model` does not fit the checkpoint.*table"):
        script(3)


def test_compiled_wrapped_and_bare_models_load_each_others_checkpoints(torch_kit):
    torch = torch_kit.lib

    def part_compiled(model):
        model[0] = torch.compile(model[0], backend="eager")
        return model

    forms = [
        lambda model: model,
        lambda model: torch.compile(model, backend="eager"),
        torch.nn.DataParallel,
        part_compiled,
    ]
    for number, saved_as in enumerate(forms):
        with onward.start(dir=f"run{number}", seed=number) as run:
            run.track(model=saved_as(model := torch_kit.net()))
            list(run.steps(steps=1))
        for loaded_as in forms:
            onward.open_run(run.dir).load(model=loaded_as(other := torch_kit.net()))
            assert torch_kit.bits(other) == torch_kit.bits(model)


def starting_from(kit, weights, **settings):
    with onward.start(weights=weights, **settings) as run:
        model, copy = kit.net(), kit.net()
        run.track(net=model, ema=copy)
        taken = len(list(run.steps(steps=1)))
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


@pytest.mark.parametrize("stop_at", [2, 3])
def test_a_copy_that_began_as_the_models_own_memory_comes_back_apart(torch_kit, stop_at):
    def script(**settings):
        with onward.start(**settings) as run:
            model = torch_kit.nn.Linear(1, 1, bias=False)
            torch_kit.fill(model.weight, 0)
            kept = {"best": model.state_dict(), "pair": [np.zeros(1)] * 2}
            run.track(kept=kept), run.track(model=model)
            for step in run.steps(steps=5):
                torch_kit.fill(model.weight, step.index)
                if step.index == 1:
                    kept.update(
                        best=copy.deepcopy(model.state_dict()), pair=[np.ones(1), np.zeros(1)]
                    )
        return kept["best"]["weight"].item(), model.weight.item(), np.ravel(kept["pair"]).tolist()

    assert resumed(script, stop_at) == (1, 4, [1, 0])
