"""A small Vision Transformer on Paddle, for scikit-learn's 8x8 digits."""

import paddle
from paddle import nn
from paddle.io import TensorDataset, random_split
from paddle.nn.functional import cross_entropy
from sklearn.datasets import load_digits

import onward


class VisionTransformer(nn.Layer):
    def __init__(self, patch, width, depth, heads, dropout):
        super().__init__()
        small = nn.initializer.Normal(std=0.02)
        self.patches = nn.Conv2D(1, width, patch, stride=patch)
        self.class_token = self.create_parameter([1, 1, width], default_initializer=small)
        tokens = (8 // patch) ** 2 + 1
        self.positions = self.create_parameter([1, tokens, width], default_initializer=small)
        block = nn.TransformerEncoderLayer(
            width, heads, 2 * width, dropout, "gelu", normalize_before=True
        )
        self.encoder = nn.TransformerEncoder(block, depth, nn.LayerNorm(width))
        self.head = nn.Linear(width, 10)
        onward.orthogonal_(self.head.weight)

    def forward(self, images):
        patches = self.patches(images).flatten(2).transpose([0, 2, 1])
        tokens = paddle.concat([self.class_token.expand([len(images), -1, -1]), patches], axis=1)
        return self.head(self.encoder(tokens + self.positions)[:, 0])


def main():
    config = onward.parse_args("config.yaml")
    with onward.start(config) as run:
        digits = load_digits()
        images = paddle.to_tensor(digits.images / 8 - 1, "float32").unsqueeze(1)
        dataset = TensorDataset([images, paddle.to_tensor(digits.target)])
        train_set, test_set = random_split(dataset, [0.8, 0.2])
        train, test = onward.Loader(train_set, config.batch_size), onward.Loader(test_set, 500)

        model = run.parallel(VisionTransformer(**config.model))
        groups = onward.decay_groups(model, config.weight_decay, skip=["positions", "class_token"])
        optimizer = paddle.optimizer.AdamW(parameters=groups)
        run.track(model=model, optimizer=optimizer)
        steps = config.epochs * len(train)
        schedule = onward.warmup_cosine(config.lr, steps=steps, warmup=steps // 10)

        for step in run.steps(train, steps=steps):
            for x, y in step:
                loss = cross_entropy(model(x), y)
                step.backward(loss)
                run.log(loss=loss)
            onward.set_lr(optimizer, schedule(step.index))
            optimizer.step()
            optimizer.clear_grad()
            if step.every(5 * len(train)):
                with run.evaluate("test", test) as evaluation:
                    for x, y in evaluation:
                        top1, top3 = onward.accuracy(model(x), y, k=(1, 3))
                        evaluation.log(accuracy=top1, top3=top3)


if __name__ == "__main__":
    main()
