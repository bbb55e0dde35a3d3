"""Scripts for `tests/run/test_gpu.py`: `python on_gpu.py work=NAME`. Each prints its bits.

KILL_AT names a step, counted from 0, in which rank 0 dies. With GLOO=1 the script makes a group of
its own, which lets several ranks share one GPU.
"""

import os
import signal

import torch
from torch import nn
from torch.nn.functional import cross_entropy, interpolate
from torch.utils.data import DataLoader, DistributedSampler

import onward

import toys

kit = toys.Kit("torch")


def die_if_told(index):
    if os.environ.get("KILL_AT") == str(index) and onward.dist.is_main():
        toys.wait_for_writer()
        os.kill(os.getpid(), signal.SIGKILL)


class Text(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.words, self.body, self.head = nn.Embedding(50, 128), body, nn.Linear(128, 50)

    def forward(self, x):
        hidden = self.body(self.words(x))
        return self.head(hidden[0] if isinstance(hidden, tuple) else hidden)


def attention():
    layer = nn.TransformerEncoderLayer(128, 2, 256, batch_first=True)
    return Text(nn.TransformerEncoder(layer, 2))


def convolutions():
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.1)),
        *(nn.Conv2d(32, 50, 5), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    )


def tokens():
    return torch.randint(50, (2, 96, 1024)).unbind()


def images():
    return torch.randn(96, 3, 64, 64), torch.randint(50, (96,))


def compiled():
    model = attention()
    for layer in model.body.layers:
        layer.compile()
    return model


def sharded():
    from torch.distributed.fsdp import fully_shard

    model = attention()
    for layer in model.body.layers:
        fully_shard(layer)
    return fully_shard(model)


MODELS = {
    "convolutions": (convolutions, images),
    "attention": (attention, tokens),
    "attention in float32": (attention, tokens),
    "lstm": (lambda: Text(nn.LSTM(128, 128, 2, batch_first=True, dropout=0.2)), tokens),
    "compiled": (compiled, tokens),
    "sharded": (sharded, tokens),
    "no deterministic kernel": (
        lambda: nn.Sequential(nn.Conv2d(3, 2, 3), nn.AdaptiveAvgPool2d(5), nn.Flatten()),
        images,
    ),
    "upsampling": (lambda: nn.Sequential(Upsampled(), convolutions()), images),
}


class Upsampled(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 3, 3)

    def forward(self, x):
        return interpolate(super().forward(x), scale_factor=2, mode="bilinear")


def on_steps(run, work):
    make, data = MODELS[work]
    model, dataset = run.parallel(make()), data()
    optimizer = torch.optim.AdamW(model.parameters())
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(onward.Loader(dataset, 12, micro_batch_size=4), steps=10):
        die_if_told(step.index)
        for x, y in step:
            with torch.autocast(run.device.type, torch.bfloat16, enabled="float32" not in work):
                loss = cross_entropy(model(x).flatten(0, -2), y.flatten())
            step.backward(loss)
            run.log(loss=loss)
        kit.update(optimizer)
    return model, optimizer


def own_loop(run):
    """As most scripts are written: their own loader, DDP, loss scaler and epochs."""
    model = convolutions().to(run.device, memory_format=torch.channels_last)
    dataset, sampler = torch.utils.data.TensorDataset(*images()), None
    if onward.dist.is_distributed():
        model, sampler = nn.parallel.DistributedDataParallel(model), DistributedSampler(dataset)
    loader = DataLoader(dataset, 8, not sampler, sampler, num_workers=2, pin_memory=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scaler = torch.amp.GradScaler(run.device.type, growth_interval=3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    run.track(model=model, optimizer=optimizer, scaler=scaler, scheduler=scheduler)
    for epoch in run.epochs(3):
        if sampler:
            sampler.set_epoch(epoch)
        for i, (x, y) in run.batches(loader):
            die_if_told(epoch * len(loader) + i)
            x, y = x.to(run.device, non_blocking=True), y.to(run.device, non_blocking=True)
            with torch.autocast(run.device.type):
                loss = cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            run.log(loss=loss)
        scheduler.step()
    return model, optimizer


def captured(run):
    """The whole update is one CUDA graph, with dropout in it."""
    model = run.parallel(kit.net(norm=False))
    rate = torch.tensor(0.0, device=run.device)  # So the warm-up leaves the weights as they are.
    optimizer = torch.optim.Adam(model.parameters(), rate, capturable=True)
    x, y = torch.zeros(8, 6, device=run.device), torch.zeros(8, dtype=int, device=run.device)

    def update():
        optimizer.zero_grad(set_to_none=False)
        (loss := kit.loss(model, x, y)).backward()
        optimizer.step()
        return loss.detach()

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        update(), update()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = update()
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(onward.Loader(toys.arrays(), 8), steps=10):
        die_if_told(step.index)
        onward.set_lr(optimizer, 0.01 / (1 + step.index))
        for inputs, targets in step:
            x.copy_(inputs), y.copy_(targets)
            graph.replay()
        run.log(loss=loss)
    return model, optimizer


def whole(model):
    """A copy of the weights that is not sharded."""
    state = model.state_dict().values()
    parts = (x.full_tensor() if hasattr(x, "full_tensor") else x for x in state)
    return nn.ParameterList(nn.Parameter(x, requires_grad=False) for x in parts)


if __name__ == "__main__":
    config = onward.parse_args({"work": ""})
    if os.environ.get("GLOO"):
        torch.distributed.init_process_group("gloo")
    with onward.start(config, checkpoint_every=3, log_every=1) as run:
        loop = {"own loop": own_loop, "captured": captured}.get(config.work)
        model, _ = loop(run) if loop else on_steps(run, config.work)
        onward.dist.print(run.device.type, kit.bits(whole(model)))
