"""Loading and padding."""

import functools
import itertools
import time

import accelerate
import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import onward

from timing import Timed, compare


def count(loader, epochs=1):
    return sum(len(batch[1]) for _ in range(epochs) for batch in loader)


def time_an_epoch_in_memory():
    shapes = [(60_000, 784, torch.uint8, 128), (600_000, 784, torch.uint8, 128)]
    shapes += [(60_000, 784, torch.float32, 128), (60_000, 32, torch.float32, 256)]
    for samples, width, dtype, size in shapes:
        x, y = torch.ones(samples, width, dtype=dtype), torch.arange(samples)
        dataset = TensorDataset(x, y)
        by_batch = BatchSampler(RandomSampler(dataset), size, False)

        def gather_alone(x=x, y=y, size=size, order=torch.randperm(samples)):  # noqa: B008
            return count(
                (x.index_select(0, rows), y.index_select(0, rows)) for rows in order.split(size)
            )

        compare(
            f"An epoch of {samples:,} in-memory samples of {width} {str(dtype)[6:]}",
            functools.partial(count, onward.Loader(dataset, size)),
            {
                "DataLoader": functools.partial(count, DataLoader(dataset, size, shuffle=True)),
                "it with a batch sampler": functools.partial(
                    count, DataLoader(dataset, None, sampler=by_batch)
                ),
            },
            gather_alone,
            turns=2 if samples > 100_000 else 7,
        )


class Listed:
    def __init__(self, pairs):
        self.pairs = pairs

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        return self.pairs[index]


def time_cheap_samples():
    pairs = [(torch.randn(16), number) for number in range(30_000)]
    for name, dataset in (("a list", pairs), ("a dataset class", Listed(pairs))):
        compare(
            f"An epoch of 30,000 pairs of a small tensor and a number, from {name}",
            functools.partial(count, onward.Loader(dataset, 96)),
            {"DataLoader": functools.partial(count, DataLoader(dataset, 96, shuffle=True))},
            turns=21,
        )


class Augmented:
    def __init__(self, length):
        self.images = torch.rand(256, 3, 40, 40)
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        top, left = torch.randint(8, (2,)).tolist()
        return self.images[index % 256, :, top : top + 32, left : left + 32].flip(-1) - 0.5, index


def time_sample_by_sample():
    for workers, length in ((0, 5120), (2, 5120), (2, 256)):
        dataset, epochs = Augmented(length), max(1, 2560 // length)
        theirs = DataLoader(
            dataset, 64, True, num_workers=workers, persistent_workers=bool(workers)
        )
        compare(
            f"A batch read sample by sample, {workers} workers, epochs of {len(theirs)} batches",
            functools.partial(count, onward.Loader(dataset, 64, num_workers=workers), epochs),
            {"DataLoader": functools.partial(count, theirs, epochs)},
            per=epochs * len(theirs),
            turns=11,
        )


def time_the_first_batch_after_a_resume():
    step, size = 25_000, 256

    def ours(samples):
        loader = onward.Loader(range(samples), size)
        loader.load_state_dict({**loader.state_dict(), "step": step})
        return len(next(iter(loader)))

    def with_accelerate():
        return len(
            next(
                iter(accelerate.skip_first_batches(DataLoader(range(14_000_000), size, True), step))
            )
        )

    saved = StatefulDataLoader(range(14_000_000), size, True, collate_fn=len)
    list(itertools.islice(saved, step))

    def with_torchdata(state=saved.state_dict()):  # noqa: B008
        loader = StatefulDataLoader(range(14_000_000), size, True)
        loader.load_state_dict(state)
        return len(next(iter(loader)))

    peers = {"Accelerate": with_accelerate, "torchdata": with_torchdata}
    compare(
        "The first batch at step 25,000 of 14 million samples",
        functools.partial(ours, 14_000_000),
        peers,
        turns=2,
    )
    compare("The same, of 10 billion", functools.partial(ours, 10**10))


def time_padding():
    def by_hand(images, multiple=32):
        height, width = (
            -(-max(image.shape[axis] for image in images) // multiple) * multiple for axis in (1, 2)
        )
        values = torch.zeros(len(images), 3, height, width)
        mask = torch.ones(len(images), height, width, dtype=torch.bool)
        for image, padded, unmasked in zip(images, values, mask, strict=True):
            padded[:, : image.shape[1], : image.shape[2]].copy_(image)
            unmasked[: image.shape[1], : image.shape[2]] = False
        return values, mask

    def copy_alone(images, values, mask):
        began = time.perf_counter()
        for image, padded in zip(images, values, strict=True):
            padded[:, : image.shape[1], : image.shape[2]].copy_(image)
        return Timed(time.perf_counter() - began, (values, mask))

    def same(a, b):
        return all(map(torch.equal, a[:2], b[:2]))

    rng = np.random.default_rng(0)
    for number in (8, 80):
        images = [
            torch.rand(3, rng.integers(480, 801), rng.integers(640, 1334)) for _ in range(number)
        ]
        compare(
            f"Padding {number} detection images",
            functools.partial(onward.pad, images, 32),
            {"zeros, then copy": functools.partial(by_hand, images)},
            functools.partial(copy_alone, images, *by_hand(images)),
            same=same,
        )
    tokens = [torch.arange(length) for length in rng.integers(10, 512, 64)]

    def with_pad_sequence():
        values = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True)
        return values, torch.arange(values.shape[1]) >= torch.tensor([len(t) for t in tokens])[
            :, None
        ]

    repeated = [
        lambda pad=pad: [pad() for _ in range(100)][-1]
        for pad in (lambda: onward.pad(tokens), with_pad_sequence)
    ]
    compare(
        "Padding 64 token sequences", repeated[0], {"pad_sequence": repeated[1]}, same=same, per=100
    )
