"""Image classification in the style of the usual ImageNet script, on scikit-learn's digits.

`before.py` has no `onward`, and `train.py` is the same script with it. Both run alone or under
`torchrun`.
"""

import argparse
import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--batch-size", type=int, default=32, help="for each rank")
parser.add_argument("--lr", type=float, default=0.05)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--print-freq", type=int, default=20)
parser.add_argument("--seed", type=int, default=0)


class Digits(Dataset):
    def __init__(self, train):
        digits, part = load_digits(), slice(None, 1440) if train else slice(1440, None)
        self.images = torch.tensor(digits.images[part], dtype=torch.float32)[:, None] / 16
        self.targets, self.train = digits.target[part].tolist(), train

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        image = self.images[index]
        if self.train:
            top, left = torch.randint(3, (2,)).tolist()
            image = nn.functional.pad(image, [1] * 4)[:, top : top + 8, left : left + 8]
        return image, self.targets[index]


def make_model():
    def block(inputs, outputs):
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]

    head = [nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 16, 10)]
    return nn.Sequential(*block(1, 16), *block(16, 32), *head)


def train_one_epoch(loader, model, criterion, optimizer, epoch, args):
    model.train()
    for i, (images, target) in enumerate(loader):
        loss = criterion(model(images), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if i % args.print_freq == 0:
            print(f"Epoch {epoch} [{i}/{len(loader)}]  loss {loss.item():.4f}")


@torch.no_grad()
def validate(loader, model):
    model.eval()
    correct = sum((model(images).argmax(1) == target).sum().item() for images, target in loader)
    return 100 * correct / len(loader.dataset)


def main(args):
    torch.manual_seed(args.seed)
    distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1
    model = make_model()
    if distributed:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    criterion = nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)
    train_set = Digits(train=True)
    sampler = DistributedSampler(train_set) if distributed else None
    train_loader = DataLoader(
        train_set, args.batch_size, sampler is None, sampler, num_workers=args.workers
    )
    val_loader = DataLoader(Digits(train=False), 128)

    best_acc1 = 0.0
    for epoch in range(args.epochs):
        if distributed:
            sampler.set_epoch(epoch)
        train_one_epoch(train_loader, model, criterion, optimizer, epoch, args)
        acc1 = validate(val_loader, model)
        scheduler.step()
        best_acc1 = max(best_acc1, acc1)
        print(f"Epoch {epoch}  acc1 {acc1:.2f}  best {best_acc1:.2f}")
    if distributed:
        dist.destroy_process_group()


if __name__ == "__main__":
    args = parser.parse_args()
    main(args)
