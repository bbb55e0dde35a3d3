"""SimCLR on scikit-learn's digits: each image's negatives come from the batches of all ranks."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler

import onward


def augmented(images):
    """Each image is shifted by up to a pixel, and gets some noise."""
    theta = torch.eye(2, 3, device=images.device).repeat(len(images), 1, 1)
    theta[:, :, 2] = 0.25 * (2 * torch.rand(len(images), 2, device=images.device) - 1)
    grid = functional.affine_grid(theta, images.shape, align_corners=False)
    shifted = functional.grid_sample(images, grid, align_corners=False)
    return shifted + 0.1 * torch.randn_like(shifted)


def contrastive_loss(first, second, temperature):
    logits = functional.normalize(first) @ functional.normalize(second).T / temperature
    target = torch.arange(len(logits), device=logits.device)
    return (
        functional.cross_entropy(logits, target) + functional.cross_entropy(logits.T, target)
    ) / 2


@torch.no_grad()
def retrieval_accuracy(encoder, images):
    """How often one view of an unseen image is nearest to its other view."""
    first, second = (functional.normalize(encoder(augmented(images))) for _ in range(2))
    return onward.accuracy(first @ second.T, torch.arange(len(images), device=images.device))


config = onward.parse_args("config.yaml")
with onward.start(config) as run:
    images = torch.tensor(load_digits().images, dtype=torch.float32)[:, None] / 16
    train, unseen, ranks = images[:1440], images[1440:].to(run.device), onward.dist.world_size()
    sampler = DistributedSampler(train, ranks, onward.dist.rank(), seed=run.seed)
    loader = DataLoader(train, config.batch_size // ranks, sampler=sampler)
    layers = nn.Flatten(), nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
    encoder = run.parallel(nn.Sequential(*layers, nn.Linear(256, 32)))
    optimizer = torch.optim.AdamW(encoder.parameters(), config.lr)
    run.track(encoder=encoder, optimizer=optimizer)

    for epoch in run.epochs(config.epochs):
        sampler.set_epoch(epoch)
        for _, batch in run.batches(loader):
            views = (augmented(batch.to(run.device)) for _ in range(2))
            first, second = (run.gather(encoder(view)) for view in views)
            loss = contrastive_loss(first, second, config.temperature)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)
        run.log(retrieval=retrieval_accuracy(encoder, unseen))
