"""A run continues on several ranks, and on another number of ranks."""

import numpy as np
import pytest

import onward
from onward import dist

import toys
from processes import launch
from resuming import STAGES, moved
from toys import toy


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
