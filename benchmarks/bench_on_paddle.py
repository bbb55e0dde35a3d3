"""The same library on Paddle, beside Paddle's own tools."""

import functools
import math

import numpy as np
import paddle
from paddle.io import DataLoader, TensorDataset
from paddle.nn.functional import cross_entropy

import onward

from timing import compare

X = paddle.randn([25_600, 784])
Y = X[:, :10].argmax(1)
DATASET = TensorDataset([X, Y])


def make():
    paddle.seed(0)
    model = paddle.nn.Sequential(
        paddle.nn.Linear(784, 64), paddle.nn.ReLU(), paddle.nn.Linear(64, 10)
    )
    return model, paddle.optimizer.SGD(0.1, model.parameters())


def time_a_logged_step():
    def ours():
        with onward.start(dir="run", fresh=True) as run:
            model, optimizer = make()
            run.track(model=run.parallel(model), optimizer=optimizer)
            for step in run.steps(onward.Loader(DATASET, 128), epochs=3):
                for x, y in step:
                    step.backward(loss := cross_entropy(model(x), y))
                    run.log(loss=loss)
                optimizer.step(), optimizer.clear_grad()
        return model

    def bare(batches):
        model, optimizer = make()
        for _ in range(3):
            for x, y in batches:
                cross_entropy(model(x), y).backward()
                optimizer.step(), optimizer.clear_grad()
        return model

    compare(
        "Paddle: a logged step in a whole run, MLP 784-64-10, batch 128",
        ours,
        {
            "a bare loop on its DataLoader": functools.partial(
                bare, DataLoader(DATASET, batch_size=128, shuffle=True)
            )
        },
        functools.partial(bare, list(zip(X.split(200), Y.split(200), strict=True))),
        same=lambda *models: math.isclose(
            *(onward.accuracy(m(X), Y).item() for m in models), abs_tol=0.03
        ),
        per=600,
        turns=3,
    )


def time_an_epoch():
    def count(loader):
        return sum(len(y) for _, y in loader)

    theirs = {
        "DataLoader": functools.partial(count, DataLoader(DATASET, batch_size=128, shuffle=True))
    }
    compare(
        "Paddle: an epoch of 25,600 in-memory samples",
        functools.partial(count, onward.Loader(DATASET, 128)),
        theirs,
        turns=3,
    )


def time_loading():
    state = {f"w{n}": paddle.randn([1 << 20]) for n in range(64)}
    onward.save("ours", state), paddle.save(state, "theirs")
    compare(
        "Paddle: loading 256 MiB, verified",
        lambda: onward.load("ours")["w9"],
        {"paddle.load": lambda: paddle.load("theirs")["w9"]},
        same=np.array_equal,
        turns=5,
    )
