"""Whole runs of a small model, where the library's own time shows most."""

import functools
import math

import torch
from lightning_fabric import Fabric
from lightning_fabric.loggers import CSVLogger
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import onward

from timing import compare, quiet_run


def make(sizes):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(*sizes[:2]), torch.nn.ReLU(), torch.nn.Linear(*sizes[1:])
    )
    return model, torch.optim.SGD(model.parameters(), 0.1)


def with_onward(dataset, sizes, batch_size, epochs):
    with onward.start(dir="run", fresh=True) as run:
        model, optimizer = make(sizes)
        run.track(model=run.parallel(model), optimizer=optimizer)
        for step in run.steps(onward.Loader(dataset, batch_size), epochs=epochs):
            for x, y in step:
                loss = cross_entropy(model(x), y)
                step.backward(loss)
                run.log(loss=loss)
            optimizer.step()
            optimizer.zero_grad()
    return model


def with_fabric(dataset, sizes, batch_size, epochs):
    fabric = Fabric(accelerator="cpu", loggers=CSVLogger("fabric"))
    model, optimizer = fabric.setup(*make(sizes))
    loader, step = fabric.setup_dataloaders(DataLoader(dataset, batch_size, shuffle=True)), 0
    for _ in range(epochs):
        for x, y in loader:
            loss = cross_entropy(model(x), y)
            fabric.backward(loss)
            fabric.log("loss", loss, step := step + 1)
            optimizer.step()
            optimizer.zero_grad()
    fabric.logger.finalize("success")
    fabric.save("fabric/last.pt", {"model": model, "optimizer": optimizer})
    return model


def compute_alone(batches, sizes, epochs):
    model, optimizer = make(sizes)
    for _ in range(epochs):
        for x, y in batches:
            cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model


def time_a_logged_step():
    for sizes, batch_size, epochs in (
        ((784, 64, 10), 128, 5),
        ((100, 32, 4), 250, 10),
        ((100, 32, 4), 50, 2),
    ):
        x = torch.randn(60_000 // batch_size * batch_size, sizes[0])
        y = x[:, : sizes[2]].argmax(1)
        arguments = TensorDataset(x, y), sizes, batch_size, epochs
        batches = list(zip(x.split(batch_size), y.split(batch_size), strict=True))

        def learned_alike(*models, x=x, y=y):
            return math.isclose(
                *(onward.accuracy(model(x), y).item() for model in models), abs_tol=0.02
            )

        compare(
            f"A logged step in a whole run: MLP {'-'.join(map(str, sizes))}, batch {batch_size}",
            functools.partial(with_onward, *arguments),
            {"Fabric": functools.partial(with_fabric, *arguments)},
            functools.partial(compute_alone, batches, sizes, epochs),
            same=learned_alike,
            per=epochs * len(batches),
            above=True,
            turns=5,
        )


def time_evaluation():
    model, _ = make((784, 64, 10))

    def evaluate(run, dataset):
        with run.evaluate("test", onward.Loader(dataset, 256)) as evaluation:
            for x, y in evaluation:
                evaluation.log(loss=cross_entropy(logits := model(x), y))
                evaluation.collect(logits=logits)
        return evaluation.results["logits"]

    @torch.no_grad()
    def by_hand(batches):
        outputs = [(logits := model(x), cross_entropy(logits, y).item()) for x, y in batches]
        return torch.cat([logits for logits, _ in outputs])

    for count in (10_000, 100_000):
        x, y = torch.randn(count, 784), torch.randint(10, (count,))
        with quiet_run() as run:
            compare(
                f"Evaluating and collecting {count:,} samples",
                functools.partial(evaluate, run, TensorDataset(x, y)),
                {"DataLoader": functools.partial(by_hand, DataLoader(TensorDataset(x, y), 256))},
                functools.partial(by_hand, list(zip(x.split(256), y.split(256), strict=True))),
                same=torch.equal,
            )
