"""A small CNN on 8x8 digits. Kill it at any time: the same command goes on to the same bits."""

import paddle
from paddle import nn
from paddle.io import TensorDataset, random_split
from paddle.nn.functional import cross_entropy
from sklearn.datasets import load_digits

import onward


def cnn(width, dropout):
    return nn.Sequential(
        *(nn.Conv2D(1, width, 3, padding=1), nn.BatchNorm2D(width), nn.ReLU()),
        *(nn.Conv2D(width, 2 * width, 3, padding=1), nn.BatchNorm2D(2 * width), nn.ReLU()),
        *(nn.MaxPool2D(2), nn.Flatten(), nn.Dropout(dropout), nn.Linear(32 * width, 10)),
    )


def evaluate(run, model, loader):
    with run.evaluate("test", loader) as evaluation:
        for x, y in evaluation:
            evaluation.log(accuracy=onward.accuracy(model(x), y))


def main():
    config = onward.parse_args("config.yaml")
    with onward.start(config) as run:  # Seeds the generators, so the split below is repeatable.
        digits = load_digits()
        images = paddle.to_tensor(digits.images, "float32").unsqueeze(1) / 16
        dataset = TensorDataset([images, paddle.to_tensor(digits.target)])
        train_set, test_set = random_split(dataset, [0.8, 0.2])
        train = onward.Loader(train_set, config.batch_size)
        test = onward.Loader(test_set, 500, shuffle=False)

        model = run.parallel(cnn(**config.model))
        optimizer = paddle.optimizer.AdamW(
            parameters=onward.decay_groups(model, config.weight_decay)
        )
        run.track(model=model, optimizer=optimizer)  # Restores them, if there is a checkpoint.
        steps = config.epochs * len(train)
        schedule = onward.warmup_cosine(config.lr, steps=steps, warmup=steps // 10)

        for step in run.steps(train, epochs=config.epochs):
            for x, y in step:  # This rank's micro-batches, on run.device.
                loss = cross_entropy(model(x), y)
                step.backward(loss)
                run.log(loss=loss)
            onward.set_lr(optimizer, schedule(step.index))
            optimizer.step()
            optimizer.clear_grad()
            if step.ends_epoch:
                evaluate(run, model, test)

        evaluate(run, model, test)


if __name__ == "__main__":
    main()
