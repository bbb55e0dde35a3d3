"""Embeddings with a cosine margin (CosFace: Wang et al., 2018), judged on pairs of digits."""

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn.functional import cross_entropy, normalize, one_hot

import onward


class Digits:
    def __init__(self, rows, digits, noise, name=None):
        images, labels = (part[slice(*rows)] for part in load_digits(return_X_y=True))
        kept = np.isin(labels, digits)
        self.images = torch.tensor(images[kept] / 16, dtype=torch.float32).view(-1, 1, 8, 8)
        self.labels, self.noise = labels[kept], noise

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.images[index] + self.noise * torch.randn(1, 8, 8), self.labels[index]


class Backbone(nn.Sequential):
    def __init__(self, features):
        super().__init__(
            *(nn.Conv2d(1, 32, 3), nn.BatchNorm2d(32), nn.PReLU(32)),
            *(nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.PReLU(32)),
            *(nn.Flatten(), nn.Linear(512, features)),
        )


class CosineMargin(nn.Module):
    def __init__(self, features, scale, margin, classes):
        super().__init__()
        self.centres = nn.Parameter(onward.orthogonal_(torch.empty(classes, features)))
        self.scale, self.margin = scale, margin

    def forward(self, embeddings, labels):
        cosines = normalize(embeddings) @ normalize(self.centres).T
        margins = self.margin * one_hot(labels, len(self.centres))
        return cross_entropy(self.scale * (cosines - margins), labels)


def validate(run, backbone, name, loader):
    with run.evaluate(name, loader) as evaluation:
        for x, y in evaluation:
            evaluation.collect(embeddings=normalize(backbone(x)), labels=y)
    embeddings, labels = evaluation.results["embeddings"], evaluation.results["labels"]
    a, b = torch.triu_indices(len(labels), len(labels), 1)
    run.log(
        {f"{name}/auc": roc_auc_score(labels[a] == labels[b], (embeddings @ embeddings.T)[a, b])}
    )


def main():
    config = onward.parse_args("config.yaml")
    with onward.start(config) as run:
        data, specs = onward.fill(config.data), onward.fill(config.model)
        train = onward.Loader(Digits(**data.train), config.batch_size)
        validation = {each.name: onward.Loader(Digits(**each), 256) for each in data.validation}

        backbone = run.parallel(onward.build(specs.backbone.net, within=globals()))
        head = run.parallel(
            onward.build(specs.head.net, classes=len(data.train.digits), within=globals())
        )
        optimizers, schedulers = [], []
        for spec, part in ((specs.backbone, backbone), (specs.head, head)):
            optimizers.append(onward.build(spec.optimizer, part.parameters(), within=torch.optim))
            schedulers.append(
                onward.build(spec.scheduler, optimizers[-1], within=torch.optim.lr_scheduler)
            )
        run.track(backbone=backbone, head=head, optimizers=optimizers, schedulers=schedulers)

        for step in run.steps(train, steps=config.iterations):
            for x, y in step:
                embeddings = backbone(x)
                loss = head(embeddings, y)
                step.backward(loss)
                run.log(loss=loss, magnitude=embeddings.norm(dim=1).mean())
            for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
            if step.every(config.validate_every):
                for name, loader in validation.items():
                    validate(run, backbone, name, loader)


if __name__ == "__main__":
    main()
