"""SimCLR on scikit-learn's digits: each image's negatives come from the batches of all ranks."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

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
    loader, unseen = onward.Loader(images[:1440], config.batch_size), images[1440:].to(run.device)
    layers = nn.Flatten(), nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
    encoder = run.parallel(nn.Sequential(*layers, nn.Linear(256, 32)))
    optimizer = torch.optim.AdamW(encoder.parameters(), config.lr)
    run.track(encoder=encoder, optimizer=optimizer)

    for _ in run.epochs(config.epochs):
        for _, batch in run.batches(loader):
            first, second = (run.gather(encoder(augmented(batch))) for _ in range(2))
            loss = contrastive_loss(first, second, config.temperature)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)
        run.log(retrieval=retrieval_accuracy(encoder, unseen))
