"""Any number of ranks, the same run."""

import ast
import contextlib
import os
import random

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import onward
from onward import OnwardError, dist
from onward.data.split import shard_range
from onward.dist.exact import Subtrees

import toys
from processes import launch
from toys import toy


def moved(function, stages, framework="torch", **options):
    """Each stage is a number of ranks, and the step to stop at."""
    for ranks, stop_at in stages[:-1]:
        job = launch(function, ranks, framework, stop_at=stop_at, **options).wait()
        assert job.statuses == [75] * ranks, job.output
    return launch(function, stages[-1][0], framework, **options).results()[0]


STAGES = [(4, 2), (2, 5), (3, None)]


def test_exact_gives_the_bits_of_one_rank_over_four_two_and_three(framework):
    options = {"micro_batch_size": 2, "exact": True}
    [(unbroken, _)] = launch(toy, 1, framework, dir="unbroken", **options).results()
    assert moved(toy, STAGES, framework, **options)[0] == unbroken


def test_by_default_the_parameters_agree_to_rounding(framework):
    [(unbroken, expected)] = launch(
        toy, 1, framework, dir="one", norm=False, micro_batch_size=3
    ).results()
    outcome, weights = moved(
        toy, STAGES, framework, norm=False
    )  # Four ranks cut the batch of 12 so.
    for name, value in expected.items():
        np.testing.assert_allclose(weights[name], value, atol=1e-5)
    assert [row.get("draw") for row in outcome["rows"]] == [
        row.get("draw") for row in unbroken["rows"]
    ]


def listing(stop_at=None):
    with onward.start(dir="run", stop_at=stop_at) as run:
        for step in run.steps(onward.Loader(range(20), 6, collate_fn=list), steps=5):
            run.log(samples=str([n for own in dist.gather([*step]) for part in own for n in part]))


def test_more_ranks_than_micro_batches_keep_each_steps_samples():
    moved(listing, [(1, 2), (3, None)])
    expected = [str(onward.Loader(range(20), 6).indices(step).tolist()) for step in range(5)]
    assert [row["samples"] for row in onward.open_run("run").metrics] == expected


@given(st.integers(1, 70), st.integers(1, 9))
def test_the_tree_is_the_same_however_it_is_dealt_and_a_rank_holds_little(leaves, ranks):
    def tree(first, width):
        if width == 1:
            return first
        left = tree(first, half := width // 2)
        return (left, tree(first + half, half)) if first + half < leaves else left

    whole = Subtrees(leaves, lambda *pair: pair)
    for rank in range(ranks):
        own, numbers = Subtrees(leaves, lambda *pair: pair), shard_range(leaves, rank, ranks)
        for leaf in numbers:
            own.push((leaf, 1), leaf)
            assert len(own.held) <= 2 * len(numbers).bit_length()
        for held in own.held:
            whole.push(*held)
    assert [value for _, value in whole.held] == [tree(0, 128)]


def test_exact_says_what_it_needs(torch_kit):
    with pytest.raises(OnwardError, match="Give the Loader a `micro_batch_size`"):
        toys.train(torch_kit, exact=True)
    job = launch(toy, 3, dir="few", exact=True, micro_batch_size=6).wait()
    assert "2 micro-batches for 3 ranks" in job.output


def gan(kit, **settings):
    """Two passes to a step, two optimizers, an EMA copy, clipping, and a frozen layer."""
    import copy

    with onward.start(**{"dir": "run", **settings}) as run:
        generator = run.parallel(
            kit.nn.Sequential(kit.nn.Linear(2, 8), kit.nn.Tanh(), kit.nn.Linear(8, 6))
        )
        critic, ema = run.parallel(kit.net()), copy.deepcopy(generator)
        kit.freeze(generator[0].bias)
        optimizers = [
            kit.optimizer("Adam", model.parameters(), 0.01) for model in (critic, generator)
        ]
        run.track(generator=generator, critic=critic, ema=ema, optimizers=optimizers)
        for step in run.steps(onward.Loader(toys.arrays(), 12, micro_batch_size=2), steps=6):
            for x, _ in step:
                fake = generator(kit.lib.randn([len(x), 2]))
                step.backward(critic(fake.detach()).exp().mean())
                step.backward(-critic(x).tanh().mean())
            assert all(gradient is None for gradient in kit.gradients(generator).values())
            kit.nn.utils.clip_grad_norm_(critic.parameters(), 0.1)
            kit.update(optimizers[0])
            for x, _ in step:
                step.backward(loss := -critic(generator(kit.lib.randn([len(x), 2]))).tanh().mean())
                run.log(loss=loss)
            kit.update(optimizers[1])
            optimizers[0].zero_grad() if kit.is_torch else optimizers[0].clear_grad(False)
            with kit.lib.no_grad():
                for mean, latest in zip(ema.parameters(), generator.parameters(), strict=True):
                    mean.add_((latest - mean) * 0.1)
    bits = kit.bits(generator, critic, ema, *optimizers)
    assert len(set(dist.gather(bits))) == 1
    return bits, onward.open_run(run.dir).metrics


def test_a_gan_resumes_exactly_and_with_exact_on_any_ranks(framework):
    assert moved(gan, [(3, 3), (3, None)], framework) == moved(gan, [(3, None)], framework, dir="a")
    options = {"framework": framework, "exact": True}
    assert moved(gan, [(2, 3), (3, None)], dir="b", **options) == moved(
        gan, [(1, None)], dir="c", **options
    )


def sending():
    import torch

    with onward.start(dir="run") as run:
        models = [run.parallel(torch.nn.Linear(6, 1)) for _ in range(2)]
        run.track(models=models)
        for step in run.steps(onward.Loader(toys.arrays(), 2), steps=1):
            for x, _ in step:
                for n, model in enumerate(models):
                    model.bias.grad = torch.tensor([float(dist.rank() * n)])
                step.backward(models[0](x).sum() + models[1](x).detach().sum())
    return [model.bias.grad.item() for model in models], hasattr(models[1].weight.grad, "shape")


def test_a_model_that_no_loss_reached_is_left_alone():
    assert launch(sending, 2).results() == [([1, 0], False), ([1, 1], False)]


def modern(kit, wrap, **settings):
    torch = kit.lib
    with onward.start(**{"dir": "run", **settings}) as run:
        model = torch.nn.Sequential(
            torch.nn.Unflatten(1, (2, 3, 1)),
            torch.nn.Conv2d(2, 4, (2, 1)),
            torch.nn.BatchNorm2d(4),
            torch.nn.Flatten(),
            torch.nn.Dropout(),
            torch.nn.Linear(8, 3),
        )
        model.to(memory_format=torch.channels_last)
        model = (
            torch.nn.parallel.DistributedDataParallel(model)
            if wrap == "ddp"
            else run.parallel(model)
        )
        model = torch.compile(model, backend="aot_eager") if wrap == "compile" else model
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        run.track(model=model, optimizer=optimizer, scaler=scaler)
        for step in run.steps(onward.Loader(toys.Noisy(kit), 12, micro_batch_size=3), steps=6):
            for x, y in step:
                with torch.autocast("cpu", torch.bfloat16):
                    loss = kit.loss(model, x, y)
                step.backward(scaler.scale(loss))
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    bits = kit.bits(model, optimizer)
    assert len(set(dist.gather(bits))) == 1
    return bits, scaler.get_scale()


@pytest.mark.parametrize("wrap", ["compile", "ddp"])
def test_autocast_a_scaler_compile_and_the_users_ddp_resume_exactly(wrap):
    assert moved(modern, [(3, 3), (3, None)], wrap=wrap) == moved(
        modern, [(3, None)], wrap=wrap, dir="a"
    )


def sharded(kit, shard=True, every=1, **settings):
    from torch.distributed.fsdp import fully_shard

    def whole(tensor):
        return kit.array(tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor)

    with onward.start(**{"dir": "run", **settings}) as run:
        model = kit.nn.Sequential(*kit.net(norm=False), kit.nn.Linear(3, 1), kit.nn.Linear(1, 3))
        if shard and dist.is_distributed():
            fully_shard(model[0]), fully_shard(model)
        optimizer = kit.optimizer("AdamW", onward.decay_groups(run.parallel(model), 0.1), 0.01)
        run.track(model=model, optimizer=optimizer)
        restored = {name: whole(value) for name, value in model.state_dict().items()}
        restored["moment"] = (
            whole(optimizer.state[model[0].weight]["exp_avg"]) if run.resumed else None
        )
        for step in run.steps(onward.Loader(toys.Noisy(kit), 12, micro_batch_size=3), steps=6):
            for x, y in step:
                step.backward(loss := kit.loss(model, x, y))
                run.log(loss=loss)
            run.log(norm=kit.nn.utils.clip_grad_norm_(model.parameters(), 0.5))
            if step.every(every):
                kit.update(optimizer)
            with run.evaluate(
                "test", onward.Loader((*toys.arrays(7), np.arange(7)), 6)
            ) as evaluation:
                for x, y, numbers in evaluation:
                    evaluation.log(loss=kit.loss(model, x, y))
                    evaluation.collect(numbers=numbers)
            assert evaluation.results["numbers"].tolist() == list(range(7))
        weights = {name: whole(value) for name, value in model.state_dict().items()}
    return weights, onward.open_run(run.dir).metrics, restored


def test_fsdp_resumes_bit_for_bit_on_three_ranks(torch_kit):
    unbroken = moved(sharded, [(3, None)], dir="unbroken")
    np.testing.assert_equal(
        moved(sharded, [(3, 2), (3, None)], checkpoint_every=1)[:2], unbroken[:2]
    )
    pieces = [
        onward.open_run("run").dir / "checkpoints/step-00000006" / f"model{r}.safetensors"
        for r in ("", ".rank-1", ".rank-2")
    ]
    assert [safetensors.numpy.load_file(path)["0.weight"].shape[0] for path in pieces] == [6, 6, 4]
    finished = [
        moved(sharded, [(ranks, None)], shard=shard)[2]
        for ranks, shard in ((3, True), (2, True), (1, False))
    ]
    np.testing.assert_equal(finished[1:], finished[:2])
    nn = torch_kit.nn
    onward.open_run("run").load(
        model=(plain := nn.Sequential(*torch_kit.net(norm=False), nn.Linear(3, 1), nn.Linear(1, 3)))
    )
    np.testing.assert_equal(torch_kit.weights(plain), unbroken[0])


def test_fsdp_reshards_from_two_to_one_to_three_and_trains_as_a_plain_model_does():
    weights, rows, _ = moved(sharded, [(2, 2), (1, 4), (3, None)])
    expected, expected_rows, _ = moved(sharded, [(1, None)], dir="plain")
    for name, value in expected.items():
        np.testing.assert_allclose(weights[name], value, atol=1e-5)
    assert rows == [pytest.approx(row, rel=1e-4) for row in expected_rows]


@pytest.mark.parametrize("shard", [True, False])
def test_gradients_that_add_up_over_steps_move_between_ranks(shard):
    weights, _, _ = moved(sharded, [(2, 4), (1, 5), (3, None)], shard=shard, every=3)
    for name, value in moved(sharded, [(1, None)], dir="plain", every=3)[0].items():
        np.testing.assert_allclose(weights[name], value, atol=1e-5)


def sharded_on_an_old_torch(kit):
    from torch.distributed.fsdp import fully_shard

    kit.lib.__version__ = type(kit.lib.__version__)("2.8.0")
    with onward.start(dir="run") as run:
        run.parallel(fully_shard(kit.net()))


def test_fsdp_on_the_cpu_is_refused_where_torch_gets_its_gradients_wrong():
    assert "FSDP needs torch 2.13" in launch(sharded_on_an_old_torch, 2).wait().output


def streaming(kit, stateful, workers=0, sharded=False, declared=None, **settings):
    class Shuffled:
        def __iter__(self):
            for n in random.sample(range(17), 17):
                yield (n + 100 * dist.rank() * sharded, round(random.random(), 3))

    class Stateful:
        at = 0

        def __iter__(self):
            while self.at < 17:
                self.at += 1
                with open("read", "a") as file:
                    file.write(".")
                yield (self.at - 1 + 100 * dist.rank() * sharded, round(random.random(), 3))
            self.at = 0

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    options = {"num_workers": workers, "sharded": sharded if declared is None else declared}
    with onward.start(**{"dir": "run", **settings}) as run:
        loader = onward.Loader(
            Stateful() if stateful else Shuffled(),
            6,
            micro_batch_size=2,
            collate_fn=list,
            **options,
        )
        for step in run.steps(loader, steps=8):
            run.log(samples=str([n for own in dist.gather([*step]) for part in own for n in part]))
    return [row["samples"] for row in onward.open_run(run.dir).metrics]


@pytest.mark.parametrize("stateful", [True, False])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_resumes_from_every_step(kit, stateful, workers):
    unbroken = streaming(kit, stateful, dir="unbroken")
    for step in range(1, 8):
        with pytest.raises(SystemExit):
            streaming(kit, stateful, workers, stop_at=step)
    assert streaming(kit, stateful, workers) == unbroken
    assert sorted(n for row in unbroken for n, _ in ast.literal_eval(row))[:2] == [0, 0]
    assert not stateful or workers or os.path.getsize("read") == 2 * 48


def test_a_stream_changes_ranks_unless_it_shards_itself():
    for stateful in (True, False):
        options = {"stateful": stateful, "fresh": True}
        unbroken = moved(streaming, [(1, None)], dir="unbroken", **options)
        assert (
            moved(streaming, [(2, 4), (3, None)], dir=f"run{stateful}", stateful=stateful)
            == unbroken
        )
    options = {"stateful": True, "sharded": True}
    assert moved(streaming, [(2, 4), (2, None)], **options) == moved(
        streaming, [(2, None)], dir="own", **options
    )
    assert (
        "which the stream shards by was 2 and is now 3"
        in launch(streaming, 3, **options).wait().output
    )
    assert (
        "pass `sharded=True`"
        in launch(streaming, 2, dir="a", declared=False, **options).wait().output
    )
    assert (
        "all ranks read the same"
        in launch(streaming, 2, dir="b", declared=True, stateful=True).wait().output
    )


def evaluating_a_stream():
    class Numbers:
        def __iter__(self):
            return iter(range(11))

    with (
        onward.start(dir="run") as run,
        run.evaluate("test", onward.Loader(Numbers(), 4)) as evaluation,
    ):
        for numbers in evaluation:
            evaluation.collect(numbers=numbers)
    return evaluation.results["numbers"].tolist(), [
        batch.tolist() for batch in onward.Loader(Numbers(), 4)
    ]


def test_a_stream_is_evaluated_once_and_shared_in_plain_iteration():
    everything = list(range(11))
    assert launch(evaluating_a_stream, 2).results() == [
        (everything, [[0, 1], [4, 5]]),
        (everything, [[2, 3], [6, 7]]),
    ]


class ShuffledInPlace:
    def __init__(self):
        self.numbers = list(range(10))

    def __iter__(self):
        random.shuffle(self.numbers)
        yield from self.numbers


def with_a_shuffle_buffer():
    table = pytest.importorskip("datasets").Dataset.from_dict({"x": list(range(30))})
    return table.to_iterable_dataset(num_shards=3).shuffle(seed=0, buffer_size=10)


@pytest.mark.parametrize("make", [ShuffledInPlace, with_a_shuffle_buffer])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_with_state_that_it_does_not_tell_resumes_by_replay(torch_kit, make, workers):
    workers_at_any_time = workers

    def script(workers, **settings):
        with contextlib.suppress(SystemExit), onward.start(**settings) as run:
            loader = onward.Loader(make(), 4, num_workers=workers, collate_fn=str)
            for total in (4, 10):
                for step in run.steps(loader, steps=total):
                    run.log(samples="".join(step))
                if hasattr(loader.dataset, "numbers") and not workers_at_any_time:
                    loader.dataset.numbers = loader.dataset.numbers[:7]
            with pytest.raises(OnwardError, match="second dataset object"):
                run.evaluate("train", loader)
            with pytest.raises(OnwardError, match="through another Loader"):
                list(run.steps(onward.Loader(loader.dataset, 8), steps=11))
        return onward.open_run(run.dir).metrics

    for step in (3, 4, 6, None):
        rows = script(workers, dir="run", stop_at=step)
    assert (rows, len(rows)) == (script(0, dir="unbroken"), 10)
