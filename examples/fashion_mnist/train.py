"""Two convolutions with pooling on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017)."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import onward


def read(folder, split):
    def idx(name, header):
        content = gzip.decompress(Path(folder, f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    return idx("images-idx3", 16).view(-1, 1, 28, 28) / 255, idx("labels-idx1", 8).long()


def cnn(width, hidden, dropout):
    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()

    return nn.Sequential(
        *block(1, width),
        *block(width, 2 * width),
        *(nn.Flatten(), nn.Dropout(dropout), nn.Linear(2 * width * 49, hidden)),
        *(nn.BatchNorm1d(hidden), nn.ReLU(), nn.Dropout(dropout), nn.Linear(hidden, 10)),
    ).to(memory_format=torch.channels_last)


def main():
    config = onward.parse_args("config.yaml")
    with onward.start(config) as run:
        train = onward.Loader(read(config.data, "train"), config.batch_size)
        test = onward.Loader(read(config.data, "t10k"), 500)
        model = run.parallel(cnn(**config.model))
        optimizer = torch.optim.AdamW(onward.decay_groups(model, config.weight_decay))
        run.track(model=model, optimizer=optimizer)
        schedule = onward.warmup_cosine(config.lr, steps=config.epochs * len(train), warmup=100)

        for step in run.steps(train, epochs=config.epochs):
            for x, y in step:
                loss = cross_entropy(model(x), y, label_smoothing=0.05)
                step.backward(loss)
                run.log(loss=loss)
            onward.set_lr(optimizer, schedule(step.index))
            optimizer.step()
            optimizer.zero_grad()
            if step.ends_epoch:
                with run.evaluate("test", test) as evaluation:
                    for x, y in evaluation:
                        evaluation.log(accuracy=onward.accuracy(model(x), y))


if __name__ == "__main__":
    main()
