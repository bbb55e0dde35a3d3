"""The gradient is that of the whole global batch, however it is split over the ranks."""

import numpy as np
import pytest

import onward
from onward import dist

import toys
from processes import launch


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        if gradient is None:
            assert found[name] is None, name
        else:
            np.testing.assert_allclose(found[name], gradient, rtol=1e-4, atol=1e-6, err_msg=name)


def against_the_whole_batch(kit, micro_batch_size, exact=False):
    class Branches(kit.Module):
        """One branch is used by one sample only, and one by none."""

        def __init__(self):
            super().__init__()
            self.body = kit.net(norm=False, dropout=0.0)
            self.rare, self.never = kit.nn.Linear(6, 3), kit.nn.Linear(6, 3)

        def logits(self, x, numbers):
            if not bool((numbers == 0).any()):
                return self.body(x)
            return self.body(x) + self.rare(x) * kit.tensor(
                kit.array(numbers)[:, None] == 0, "float32"
            )

    x, y = toys.arrays(11)
    loss_of = kit.nn.functional.cross_entropy
    with onward.start(dir="run", exact=exact) as run:
        model, plain = run.parallel(Branches()), Branches()
        (plain.load_state_dict if kit.is_torch else plain.set_state_dict)(model.state_dict())
        run.track(model=model)
        loader = onward.Loader(
            (x, y, np.arange(11)), 11, micro_batch_size=micro_batch_size, shuffle=False
        )
        for step in run.steps(loader, steps=1):
            for xs, ys, numbers in step:
                loss = loss_of(model.logits(xs, numbers), ys)
                step.backward(loss)
                run.log(loss=loss)
    whole = loss_of(plain.logits(kit.tensor(x), kit.tensor(np.arange(11))), kit.tensor(y))
    whole.backward()
    return kit.gradients(model), kit.gradients(plain), float(whole)


@pytest.mark.parametrize(
    ("ranks", "micro_batch_size", "exact"),
    [(1, 4, False), (3, None, False), (3, 3, False), (3, 8, False), (1, 2, True), (3, 2, True)],
)
def test_uneven_micro_batches_give_the_whole_batchs_gradient(
    framework, ranks, micro_batch_size, exact
):
    job = launch(
        against_the_whole_batch, ranks, framework, micro_batch_size=micro_batch_size, exact=exact
    )
    for found, expected, loss in job.results():
        assert expected["never.weight"] is None
        assert_close(found, expected)
        assert onward.open_run("run").metrics[0]["loss"] == pytest.approx(loss, rel=1e-5)


def summed_loss(kit, lengths):
    tokens = np.random.default_rng(0).normal(size=(len(lengths), 9, 6)).astype(np.float32)
    mask = (np.arange(9) < np.array(lengths)[:, None]).astype(np.float32)
    with onward.start(dir="run") as run:
        model = run.parallel(kit.nn.Linear(6, 1))
        run.track(model=model)
        loader = onward.Loader({"x": tokens, "mask": mask}, len(lengths), micro_batch_size=1)
        for step in run.steps(loader, steps=1):
            for batch in step:
                count = step.sum(lambda batch: batch["mask"].sum())
                loss = (model(batch["x"])[..., 0] ** 2 * batch["mask"]).sum()
                step.backward(loss, over=count)
                run.log(loss=loss / batch["mask"].sum(), weight=batch["mask"].sum())
    weights = kit.weights(model)
    w, real = weights["weight"].reshape(-1), tokens[mask > 0]
    errors = real @ w + weights["bias"]
    expected = 2 * errors @ real / max(1, len(real))
    return (
        count,
        kit.gradients(model)["weight"].reshape(-1),
        expected,
        (errors**2).sum() / max(1, len(real)),
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_micro_batches_of_one_nine_and_no_tokens_give_the_gradient_of_ten(framework, ranks):
    for count, found, expected, loss in launch(
        summed_loss, ranks, framework, lengths=[1, 9, 0]
    ).results():
        assert count == 10
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)
        assert onward.open_run("run").metrics == [
            {"step": 1, "loss": pytest.approx(loss, rel=1e-4)}
        ]


def test_a_step_with_no_tokens_has_a_gradient_of_zero(kit):
    count, found, _, _ = summed_loss(kit, [0, 0])
    assert (count, found.tolist()) == (0, [0] * 6)
    assert onward.open_run("run").metrics == []


def skipping(kit):
    x, y = toys.arrays(8)
    with onward.start(dir="run") as run:
        model = run.parallel(kit.net(norm=False, dropout=0.0))
        run.track(model=model)
        for step in run.steps(onward.Loader((x, y), 8, micro_batch_size=2, shuffle=False), steps=1):
            for number, (xs, ys) in enumerate(step):
                if dist.rank() == 1 and number == 1:
                    continue
                step.backward(kit.loss(model, xs, ys) / 2)
                step.backward(kit.loss(model, xs, ys) / 2) if number == 0 else None
    found = kit.gradients(model)
    kit.update(kit.optimizer("SGD", model.parameters(), 0.0))
    for first, share in ((0, 1 / 4), (2, 1 / 8), (4, 1 / 4)):
        rows = slice(first, first + 2)
        (kit.loss(model, kit.tensor(x[rows]), kit.tensor(y[rows])) * share).backward()
    return found, kit.gradients(model)


def test_a_rank_that_skips_its_last_micro_batch_still_syncs(framework):
    for found, expected in launch(skipping, 2, framework).results():
        assert_close(found, expected)


def overlapping():
    import torch

    events = []
    with onward.start(dir="run") as run:
        model = run.parallel(torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(4))))
        run.track(model=model)
        model[0].weight.register_hook(lambda _: events.append("first layer's gradient"))
        for step in run.steps(onward.Loader(torch.ones(2, 2048), 2), steps=1):
            for x in step:
                [replica] = run._parts.context.replicas._replicas

                def hook(_, bucket):
                    events.append("bucket")
                    work = torch.distributed.all_reduce(bucket.buffer(), async_op=True)
                    return work.get_future().then(lambda done: done.value()[0])

                replica.reducer._ddp.register_comm_hook(None, hook)
                del replica
                step.backward(model(x).mean())
    return events


def test_gradients_are_sent_while_backward_still_runs():
    events = launch(overlapping, 2).results()[0]
    assert events.index("bucket") < events.index("first layer's gradient")


def counting_collectives():
    import torch

    calls = []
    for name in ("all_gather", "all_reduce", "broadcast", "barrier", "_broadcast_coalesced"):
        real = getattr(torch.distributed, name)
        setattr(
            torch.distributed, name, lambda *a, _real=real, **k: calls.append(1) or _real(*a, **k)
        )
    with onward.start(dir="run", log_every=10) as run:
        model = run.parallel(torch.nn.Linear(6, 3))
        run.track(model=model)
        counts = []
        for step in run.steps(onward.Loader(toys.arrays(), 4), steps=41):
            counts.append(len(calls))
            for x, _ in step:
                step.backward(loss := model(x).mean())
                run.log(loss=loss, other=1)
    return np.diff(counts).tolist()[10:]


def test_besides_the_gradients_there_is_one_collective_for_each_flush():
    assert launch(counting_collectives, 2).results()[0] == ([0] * 9 + [1]) * 3


def test_the_model_is_left_as_it_was(kit):
    model = kit.net()
    keys, kind = list(model.state_dict()), type(model)
    with onward.start(dir="run") as run:
        assert run.parallel(model) is model
    assert (list(model.state_dict()), type(model)) == (keys, kind)
