"""Small models, data and a training script, written once for both frameworks."""

import hashlib
import importlib
import os
import random
import signal
import threading
import time

import numpy as np

import onward


class Kit:
    """The few calls whose names differ between torch and Paddle."""

    def __init__(self, name):
        self.name, self.is_torch = name, name == "torch"

    @property
    def lib(self):
        return importlib.import_module(self.name)

    @property
    def nn(self):
        return self.lib.nn

    @property
    def data(self):
        return self.lib.utils.data if self.is_torch else self.lib.io

    @property
    def Module(self):
        return self.nn.Module if self.is_torch else self.nn.Layer

    def tensor(self, values, dtype=None, grad=False):
        array = np.asarray(values)
        dtype = dtype or ("float32" if array.dtype.kind == "f" else array.dtype.name)
        if self.is_torch:
            return self.lib.tensor(array).to(getattr(self.lib, dtype)).requires_grad_(grad)
        tensor = self.lib.to_tensor(array).astype(dtype)
        tensor.stop_gradient = not grad
        return tensor

    def array(self, tensor):
        tensor = tensor.detach()
        if "bfloat16" in str(tensor.dtype):
            tensor = tensor.float() if self.is_torch else tensor.astype("float32")
        return tensor.cpu().numpy().copy()

    def parameter(self, values):
        if self.is_torch:
            return self.nn.Parameter(self.tensor(values))
        given = self.nn.initializer.Assign(np.asarray(values, np.float32))
        return self.lib.create_parameter(np.shape(values), "float32", default_initializer=given)

    def fill(self, parameter, value):
        if self.is_torch:
            parameter.data.fill_(value)
        else:
            parameter.set_value(np.full(parameter.shape, value, np.float32))

    def freeze(self, parameter, frozen=True):
        if self.is_torch:
            parameter.requires_grad_(not frozen)
        else:
            parameter.trainable = not frozen

    def seed(self, seed):
        (self.lib.manual_seed if self.is_torch else self.lib.seed)(seed)

    def draw(self):
        return self.lib.rand([1]).item()

    def net(self, norm=True, dropout=0.3):
        nn = self.nn
        batch_norm = nn.BatchNorm1d if self.is_torch else nn.BatchNorm1D
        middle = [batch_norm(16)] if norm else []
        return nn.Sequential(
            nn.Linear(6, 16), *middle, nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 3)
        )

    def optimizer(self, kind, parameters, lr, **options):
        if self.is_torch:
            return getattr(self.lib.optim, kind)(parameters, lr=lr, **options)
        return getattr(self.lib.optimizer, kind)(lr, parameters=list(parameters), **options)

    def update(self, optimizer):
        optimizer.step()
        optimizer.zero_grad() if self.is_torch else optimizer.clear_grad(False)

    def loss(self, model, x, y):
        return self.nn.functional.cross_entropy(model(x), y)

    def weights(self, model):
        return {name: self.array(value) for name, value in model.state_dict().items()}

    def gradients(self, model):
        named = model.named_parameters()
        return {name: None if p.grad is None else self.array(p.grad) for name, p in named}

    def bits(self, *things):
        """A hash of models and optimizers, made without the library under test."""
        digest = hashlib.sha256()
        for thing in things:
            state = thing.state_dict()
            if "param_groups" in state:
                values = [
                    v for _, s in sorted(state["state"].items()) for _, v in sorted(s.items())
                ]
            else:
                values = [value for value in state.values() if hasattr(value, "shape")]
            hashes = [hashlib.sha256(self.array(value).tobytes()).digest() for value in values]
            digest.update(b"".join(hashes if isinstance(thing, self.Module) else sorted(hashes)))
        return digest.hexdigest()


def arrays(count=40):
    rng = np.random.default_rng(7)
    x = rng.normal(size=(count, 6)).astype(np.float32)
    return x, x[:, :3].argmax(1)


class Noisy:
    """Augments from the generators of Python, NumPy and the framework."""

    def __init__(self, kit, count=40):
        self.kit, (self.x, self.y) = kit, arrays(count)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + self.kit.draw()
        return (self.x[index] + 0.1 * noise).astype(np.float32), self.y[index]


def wait_for_writer():
    for thread in threading.enumerate():
        if thread.name == "onward-writer":
            thread.join()


def die():
    """As in a crash, but with the last checkpoint written."""
    wait_for_writer()
    onward.dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def train(
    kit,
    *,
    epochs=2,
    workers=0,
    micro_batch_size=None,
    norm=True,
    evaluate_every=0,
    kill_at=None,
    kill_rank=0,
    pause=0.0,
    other_names=False,
    at_step=None,
    constant=None,
    **settings,
):
    """Four steps to an epoch, the last topped up. Gives the bits and rows, and the weights."""
    if other_names:
        kit.net()  # Paddle numbers its layers as they are made.
    with onward.start({"epochs": epochs}, **{"dir": "run", **settings}) as run:
        model = run.parallel(kit.net(norm))
        optimizer = kit.optimizer("AdamW", onward.decay_groups(model, 0.1), 0.01)
        run.track(model=model, optimizer=optimizer, **(constant or {}))
        options = {"num_workers": workers, "micro_batch_size": micro_batch_size}
        loader, test = (
            onward.Loader(Noisy(kit), 12, **options),
            onward.Loader(Noisy(kit, 7), 4, **options),
        )
        schedule = onward.warmup_cosine(0.01, steps=4 * epochs, warmup=2, start=0.001)
        for step in run.steps(loader, epochs=epochs):
            for x, y in step:
                loss = kit.loss(model, x, y)
                step.backward(loss)
                run.log(loss=loss)
            onward.set_lr(optimizer, schedule(step.index))
            kit.update(optimizer)
            if step.ends_epoch or (evaluate_every and step.every(evaluate_every)):
                with run.evaluate("test" if step.ends_epoch else "extra", test) as evaluation:
                    for x, y in evaluation:
                        evaluation.log(accuracy=onward.accuracy(model(x), y))
            run.log(lr=schedule(step.index), draw=random.random() + np.random.rand() + kit.draw())
            if at_step is not None:
                at_step(run, step, model)
            if step.index == kill_at and onward.dist.rank() == kill_rank:
                time.sleep(0.05 if kill_rank else 0)  # Rank 0 has the writer.
                wait_for_writer()  # So that every step is resumed from.
                os.kill(os.getpid(), signal.SIGKILL)
            if pause:
                print(f"took step {step.index + 1}.", flush=True)
                time.sleep(pause)
        print("after the loop")
    onward.dist.barrier()
    rows = [row for row in onward.open_run(run.dir).metrics if "extra/accuracy" not in row]
    return {"bits": kit.bits(model, optimizer), "rows": rows}, kit.weights(model)


def toy(kit, **options):
    """For `launch`."""
    return toys.train(kit, **options)  # noqa: F821
