"""Detection as set prediction, after DETR (Carion et al., 2020): digits on canvases of any size."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

import onward

NOTHING = 10  # The class of a query that finds no digit.
SIDE, LARGEST = 8, 32  # Of a digit and of a canvas. A box is its corner, in units of LARGEST.


class Canvases:
    """Each has up to three digits, which do not overlap."""

    def __init__(self, images, labels, count):
        self.images, self.labels, self.count = images, labels, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        rng = np.random.default_rng(index)
        canvas = np.zeros(rng.integers(16, LARGEST + 1, 2), np.float32)
        corners, labels = [], []
        for digit in rng.integers(len(self.images), size=rng.integers(1, 4)):
            corner = rng.integers(np.array(canvas.shape) - SIDE + 1)
            if all(abs(corner - other).max() >= SIDE for other in corners):
                canvas[tuple(slice(at, at + SIDE) for at in corner)] = self.images[digit]
                corners.append(corner)
                labels.append(self.labels[digit])
        boxes = torch.tensor(np.array(corners)) / LARGEST
        return torch.from_numpy(canvas)[None], {"boxes": boxes, "labels": torch.tensor(labels)}


def collate(samples):
    return onward.pad([image for image, _ in samples], multiple_of=4), [t for _, t in samples]


class Detector(nn.Module):
    def __init__(self, width, queries):
        super().__init__()
        self.backbone = nn.Sequential(
            *(nn.Conv2d(1, width // 2, 5, 2, 2), nn.BatchNorm2d(width // 2), nn.ReLU()),
            *(nn.Conv2d(width // 2, width, 5, 2, 2), nn.BatchNorm2d(width), nn.ReLU()),
        )
        self.position = nn.Linear(2, width)
        self.queries = nn.Parameter(torch.randn(queries, width))
        layer = nn.TransformerDecoderLayer(width, 4, 2 * width, 0.0, batch_first=True)
        self.decoder = nn.TransformerDecoder(layer, 2)
        self.label, self.box = nn.Linear(width, NOTHING + 1), nn.Linear(width, 2)

    def forward(self, images):
        features = self.backbone(images.values)
        grid = torch.cartesian_prod(*(torch.arange(n) for n in features.shape[2:])).to(features)
        memory = features.flatten(2).transpose(1, 2) + self.position(grid / 2 - 2)
        padding = images.is_padding[:, ::4, ::4].flatten(1)
        queries = self.queries.expand(len(memory), -1, -1)
        found = self.decoder(queries, memory, memory_key_padding_mask=padding)
        return self.label(found), self.box(found).sigmoid()


def summed_losses(logits, boxes, targets):
    labels, box = torch.full(logits.shape[:2], NOTHING, device=logits.device), 0
    for n, target in enumerate(targets):
        distances = torch.cdist(boxes[n], target["boxes"], p=1)
        costs = 5 * distances - logits[n].softmax(-1)[:, target["labels"]]
        queries, digits = linear_sum_assignment(costs.detach().cpu())
        labels[n, queries] = target["labels"][digits]
        box = box + distances[queries, digits].sum()
    weights = logits.new_tensor([1.0] * NOTHING + [0.3])
    return {
        "label": cross_entropy(logits.transpose(1, 2), labels, weights, reduction="sum"),
        "box": box,
    }


def mean_average_precision(scores, boxes, targets):
    """At an overlap of 0.5, over all images at once."""
    confidences, labels = scores[..., :NOTHING].max(-1)
    precisions = []
    for label in range(NOTHING):
        unfound = [list(target["boxes"][target["labels"] == label]) for target in targets]
        total, hits = sum(map(len, unfound)), []
        candidates = (labels == label).nonzero().tolist()
        for n, query in sorted(candidates, key=lambda at: -confidences[tuple(at)]):
            shared = [
                (1 - abs(boxes[n, query] - box) * LARGEST / SIDE).relu().prod()
                for box in unfound[n]
            ]
            hits.append(bool(shared) and bool(max(shared) / (2 - max(shared)) >= 0.5))
            if hits[-1]:
                unfound[n].pop(int(np.argmax(shared)))
        precisions.append(
            (np.cumsum(hits) / np.arange(1, len(hits) + 1) * hits).sum() / max(total, 1)
        )
    return float(np.mean(precisions))


def main():
    config = onward.parse_args("config.yaml")
    with onward.start(config) as run:
        digits, loaders = load_digits(), {}
        for name, rows in zip(
            ("train", "test"), np.split(np.random.permutation(1797), [1400]), strict=True
        ):
            canvases = Canvases(
                digits.images[rows] / 16, digits.target[rows], config.canvases[name]
            )
            loaders[name] = onward.Loader(canvases, config.batch_size, collate_fn=collate)
        model = run.parallel(Detector(**config.model))
        optimizer = torch.optim.AdamW(
            onward.decay_groups(model, 0.01, skip=["queries"]), fused=True
        )
        run.track(model=model, optimizer=optimizer)
        schedule = onward.warmup_cosine(config.lr, steps=config.steps, warmup=config.steps // 20)

        for step in run.steps(loaders["train"], steps=config.steps):
            boxes = step.sum(lambda batch: sum(len(target["labels"]) for target in batch[1]))
            for images, targets in step:
                losses = summed_losses(*model(images), targets)
                step.backward(
                    sum(config.loss_weights[k] * v for k, v in losses.items()), over=boxes
                )
                own = sum(len(target["labels"]) for target in targets)
                run.log({name: loss / own for name, loss in losses.items()}, weight=own)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            onward.set_lr(optimizer, schedule(step.index))
            optimizer.step()
            optimizer.zero_grad()

            if step.every(500):
                with run.evaluate("test", loaders["test"]) as evaluation:
                    for images, targets in evaluation:
                        logits, corners = model(images)
                        evaluation.collect(
                            scores=logits.softmax(-1), boxes=corners, targets=targets
                        )
                run.log({"test/mAP": mean_average_precision(**evaluation.results)})


if __name__ == "__main__":
    main()
