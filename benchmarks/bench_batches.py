"""A script's own `DataLoader` and loop, on `run.batches`."""

import contextlib
import functools
import itertools
import statistics
import time

import accelerate
import torch
from lightning_fabric import Fabric
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import onward

from timing import Timed, compare, quiet

EPOCHS = 3


class Augmented:
    def __init__(self, x, y):
        self.x, self.y = x, y.tolist()

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * torch.randn(784), self.y[index]


def make(dataset):
    model = torch.nn.Sequential(
        torch.nn.Linear(784, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
    )
    return model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(dataset, 128, shuffle=True)


def train(model, optimizer, epochs, batches, backward=torch.Tensor.backward):
    ends = []
    for _ in epochs:
        for _, (x, y) in batches():
            backward(cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
            ends.append(time.perf_counter())
    return ends


def whole_run(function, dataset):
    return len(function(dataset))


def median_step(function, dataset):
    ends = function(dataset)
    return Timed(statistics.median(b - a for a, b in itertools.pairwise(ends)), len(ends))


def bare(dataset):
    model, optimizer, loader = make(dataset)
    return train(model, optimizer, range(EPOCHS), lambda: enumerate(loader))


def with_onward(dataset):
    with onward.start(dir="run", fresh=True) as run:
        model, optimizer, loader = make(dataset)
        run.track(model=run.parallel(model), optimizer=optimizer)
        return train(model, optimizer, run.epochs(EPOCHS), lambda: run.batches(loader))


def with_accelerate(dataset):
    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(*make(dataset))
    return train(model, optimizer, range(EPOCHS), lambda: enumerate(loader), accelerator.backward)


def with_fabric(dataset):
    fabric, (model, optimizer, loader) = Fabric(accelerator="cpu"), make(dataset)
    (model, optimizer), loader = fabric.setup(model, optimizer), fabric.setup_dataloaders(loader)
    return train(model, optimizer, range(EPOCHS), lambda: enumerate(loader), fabric.backward)


PEERS = {"the bare loop": bare, "Accelerate": with_accelerate, "Fabric": with_fabric}


def time_a_loop():
    x, y = torch.randn(51_200, 784), torch.randint(10, (51_200,))
    for name, dataset in (
        ("a `TensorDataset`", TensorDataset(x, y)),
        ("augmented samples", Augmented(x, y)),
    ):
        compare(
            f"A step on `run.batches` in a whole run: MLP 784-256-10, 128 of {name}",
            functools.partial(whole_run, with_onward, dataset),
            {peer: functools.partial(whole_run, each, dataset) for peer, each in PEERS.items()},
            per=EPOCHS * 400,
            turns=5,
        )


def time_a_step():
    """A machine's speed drifts by more than the contenders differ, so the turns are short."""
    dataset = Augmented(torch.randn(2560, 784), torch.randint(10, (2560,)))
    compare(
        "The median step on `run.batches`, with 128 augmented samples",
        functools.partial(median_step, with_onward, dataset),
        {peer: functools.partial(median_step, each, dataset) for peer, each in PEERS.items()},
        turns=41,
    )


def time_a_resume():
    samples, size, step = 1_280_000, 256, 4500

    def ours(stop_at=None):
        with onward.start(dir="resumed", stop_at=stop_at) as run:
            loader = DataLoader(range(samples), size, True)
            for _ in run.epochs(1):
                began = time.perf_counter()
                for i, batch in run.batches(loader):
                    if i >= step:  # An exception leaves the checkpoint where it is.
                        raise StopIteration(Timed(time.perf_counter() - began, len(batch)))

    def resumed():
        try:
            ours()
        except StopIteration as stop:
            return stop.value

    def with_torchdata(state):
        loader = StatefulDataLoader(range(samples), size, True)
        loader.load_state_dict(state)
        return len(next(iter(loader)))

    with quiet(), contextlib.suppress(SystemExit):
        ours(stop_at=step)
    saved = StatefulDataLoader(range(samples), size, True, collate_fn=len)
    list(itertools.islice(saved, step))
    compare(
        f"The first batch of `run.batches` at step {step:,} of {samples:,} samples",
        resumed,
        {"torchdata": functools.partial(with_torchdata, saved.state_dict())},
        lambda: len(list(DataLoader(range(samples), size, True).batch_sampler)[step]),
    )
