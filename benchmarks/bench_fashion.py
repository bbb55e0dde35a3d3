"""The Fashion-MNIST example's model and data, for a fifth of an epoch, in each library."""

import functools
import math
import runpy
from pathlib import Path

import accelerate
import mmengine.model
import mmengine.runner
import torch
from lightning_fabric import Fabric
from lightning_fabric.loggers import CSVLogger
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset, default_collate

import onward

from timing import compare

EXAMPLE = Path(__file__).absolute().parents[1] / "examples" / "fashion_mnist"
CONFIG, SCRIPT = (
    onward.load_config(EXAMPLE / "config.yaml"),
    runpy.run_path(str(EXAMPLE / "train.py")),
)
SIZE, STEPS = CONFIG.batch_size, 94


def make():
    model = SCRIPT["cnn"](**CONFIG.model)
    return model, torch.optim.AdamW(model.parameters(), 2e-3)


def train(model, optimizer, batches, backward=torch.Tensor.backward, log=lambda *_: None):
    for step, (x, y) in enumerate(batches):
        backward(loss := cross_entropy(model(x), y))
        log(loss, step)
        optimizer.step(), optimizer.zero_grad()
    return model


def with_onward(dataset):
    with onward.start(dir="run", fresh=True) as run:
        model, optimizer = make()
        run.track(model=run.parallel(model), optimizer=optimizer)
        for step in run.steps(onward.Loader(dataset, SIZE), epochs=1):
            train(model, optimizer, step, step.backward, lambda loss, _: run.log(loss=loss))
    return model


def with_fabric(dataset):
    fabric = Fabric(accelerator="cpu", loggers=CSVLogger("fabric"))
    loader = fabric.setup_dataloaders(DataLoader(dataset, SIZE, True))
    return train(
        *fabric.setup(*make()), loader, fabric.backward, functools.partial(fabric.log, "loss")
    )


def with_accelerate(dataset):
    accelerator = accelerate.Accelerator(cpu=True)
    return train(
        *accelerator.prepare(*make(), DataLoader(dataset, SIZE, True)), accelerator.backward
    )


def with_mmengine(dataset):
    model, optimizer = make()

    class Wrapped(mmengine.model.BaseModel):
        def __init__(self):
            super().__init__()
            self.net = model

        def forward(self, x, y, mode):
            return {"loss": cross_entropy(self.net(x), y)}

    mmengine.runner.Runner(
        Wrapped(),
        "mmengine",
        DataLoader(dataset, SIZE, True, collate_fn=default_collate),
        train_cfg={"by_epoch": True, "max_epochs": 1},
        optim_wrapper=mmengine.optim.OptimWrapper(optimizer),
    ).train()
    return model


def time_the_example():
    if not Path(CONFIG.data).is_dir():
        print("| Fashion-MNIST is not installed | | | | | |")
        return
    x, y = (part[: SIZE * STEPS] for part in SCRIPT["read"](CONFIG.data, "train"))
    dataset = TensorDataset(x, y)
    peers = {"Fabric": with_fabric, "Accelerate": with_accelerate, "MMEngine": with_mmengine}
    peers["a bare loop"] = lambda dataset: train(*make(), DataLoader(dataset, SIZE, True))
    compare(
        "A step of the Fashion-MNIST example, in a whole short run",
        functools.partial(with_onward, dataset),
        {name: functools.partial(peer, dataset) for name, peer in peers.items()},
        lambda: train(*make(), zip(x.split(SIZE), y.split(SIZE), strict=True)),
        same=lambda *models: math.isclose(
            *(onward.accuracy(m(x[:2000]), y[:2000]).item() for m in models), abs_tol=0.03
        ),
        per=STEPS,
        turns=3,
    )
