"""Optimizers and heads that communicate by themselves."""

import numpy as np
import pytest

import onward
from onward import dist

import toys
from processes import launch
from resuming import moved


def exchanging(kit, **settings):
    """As in nanochat, each rank updates some weights and sends them. The head is split by class."""
    import torch

    rank, ranks = dist.rank(), dist.world_size()

    class Owned(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for number, weight in enumerate(self.param_groups[0]["params"]):
                torch.distributed.reduce(weight.grad, owner := number % ranks)
                if owner == rank:
                    velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                    weight -= 0.1 * velocity.mul_(0.9).add_(weight.grad / ranks)
                torch.distributed.broadcast(weight, owner)

    with onward.start(**{"dir": "run", **settings}) as run:
        run.mesh(dp=-1)
        body = run.parallel(torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh()), sync=False)
        classes, head = torch.randn(4, 8), torch.nn.Linear(8, 4 // ranks, bias=False)
        head.weight.data = classes.chunk(ranks)[rank].clone()
        run.parallel(head, sync=False)
        optimizers = [
            Owned(body.parameters(), {}),
            torch.optim.SGD(head.parameters(), 0.1 / ranks, 0.9),
        ]
        run.track(body=body, head=head, optimizers=optimizers)
        for step in run.steps(onward.Loader(toys.arrays(), 8), steps=5):
            for x, y in step:
                logits = run.gather(head(run.gather(body(x))).T).T
                step.backward(torch.nn.functional.cross_entropy(logits, run.gather(y)))
            for optimizer in optimizers:
                kit.update(optimizer)
        return kit.weights(body), kit.array(run.gather(head.weight.detach()))


def test_an_optimizer_that_exchanges_and_a_head_split_by_class_train_and_resume_exactly():
    alone, unbroken = (launch(exchanging, ranks, dir=f"on-{ranks}") for ranks in (1, 2))
    np.testing.assert_equal(moved(exchanging, [(2, 2), (2, None)]), result := unbroken.results()[0])
    np.testing.assert_allclose(result[1], alone.results()[0][1], atol=1e-6)
    np.testing.assert_allclose(result[0]["0.weight"], alone.results()[0][0]["0.weight"], atol=1e-6)


def with_zero(kit, zero=True, **settings):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    with onward.start(**{"dir": "run", **settings}) as run:
        model = run.parallel(kit.net(norm=False))
        groups, adam = onward.decay_groups(model, 0.1), kit.lib.optim.AdamW
        is_split = zero and dist.is_distributed()
        optimizer = (
            ZeroRedundancyOptimizer(groups, adam, lr=0.01) if is_split else adam(groups, 0.01)
        )
        scheduler = kit.lib.optim.lr_scheduler.StepLR(optimizer, 3)
        run.track(model=model, optimizer=optimizer, scheduler=scheduler)
        for step in run.steps(onward.Loader(toys.arrays(), 12, micro_batch_size=4), steps=8):
            for x, y in step:
                step.backward(kit.loss(model, x, y))
            kit.update(optimizer), scheduler.step()
    return kit.weights(model)


def test_the_state_of_zero_moves_to_other_numbers_of_ranks_and_to_the_plain_optimizer():
    alone = launch(with_zero, dir="alone")
    weights = moved(with_zero, [(2, 2), (3, 4), (1, 6), (2, None)])
    for key, value in alone.results()[0].items():
        assert weights[key] == pytest.approx(value, abs=1e-5)
