"""Logging."""

import csv
import functools
import json
import os
from pathlib import Path

import torch
from lightning_fabric import Fabric
from lightning_fabric.loggers import CSVLogger
from mmengine.logging import HistoryBuffer

import onward

from timing import compare, memory, steps_by_hand


def alone(values, steps):
    Path("m.jsonl").unlink(missing_ok=True)
    with onward.MetricLog("m.jsonl", every=100) as log:
        for _ in range(steps):
            log(values)
            log.commit()
    return lambda: [
        json.loads(line)["metric0"] for line in Path("m.jsonl").read_text().splitlines()
    ]


def with_fabric(values, steps):
    fabric = Fabric(accelerator="cpu", loggers=CSVLogger("fabric"))
    for step in range(steps):
        fabric.log_dict(values, step)
    fabric.logger.finalize("success")
    path = Path(fabric.logger.log_dir, "metrics.csv")
    return lambda: [float(row["metric0"]) for row in csv.DictReader(path.read_text().splitlines())]


def time_logging():
    for names, steps in ((8, 20_000), (1000, 300), (10_000, 30)):
        values = {f"metric{n}": torch.rand(()) for n in range(names)}
        compare(
            f"Logging {names:,} scalar tensors, writing included",
            functools.partial(alone, values, steps),
            {"Fabric": functools.partial(with_fabric, values, steps)},
            same=lambda ours, theirs: ours() == theirs(),
            per=steps,
        )


def time_a_meter():
    losses = list(torch.rand(20_000))

    def ours():
        meter = onward.Meter()
        for loss in losses:
            meter.update(loss, 32)
        return round(meter.mean, 6)

    def with_mmengine():
        history = HistoryBuffer()
        for loss in losses:
            history.update(loss.item(), 32)
        return round(float(history.mean()) * 32, 6)

    compare(
        "A meter's update, over 20,000", ours, {"MMEngine": with_mmengine}, per=len(losses), turns=3
    )


def time_a_million_steps():
    sizes = []
    with steps_by_hand({}, onward.Loader(torch.arange(1000), 10)) as (run, steps):

        def a_tenth():
            for _, step in zip(range(100_000), steps, strict=False):
                for _ in step:
                    run.log(loss=0.5)
            sizes.append(memory() / 2**20)

        compare("An empty logged step, over a million", a_tenth, per=100_000, turns=9)
    print(
        "| Memory after each 200,000 of those | "
        f"{', '.join(f'{size:.0f}' for size in sizes[1::2])} MiB | | | | |"
    )


def time_sums():
    def counted(method, counts, steps):
        with onward.MetricLog("sums.jsonl", every=100) as log:
            for _ in range(steps):
                (log.sum if method == "sum" else log)(counts)
                log.commit()
        return log.latest

    for names, steps in ((1, 20_000), (10, 10_000)):
        counts = {f"count{n}": 512 for n in range(names)}
        compare(
            f"`log.sum` of {names} count{'s' * (names > 1)}, writing included",
            functools.partial(counted, "sum", counts, steps),
            floor=functools.partial(counted, "mean", counts, steps),
            per=steps,
        )


def time_trackers():
    """Each peer is the service's own client, called in every step as a script would."""
    import mlflow
    import wandb

    os.environ.update(WANDB_MODE="offline", WANDB_SILENT="true", MLFLOW_ALLOW_FILE_STORE="true")
    mlflow.set_tracking_uri(Path("mlruns").absolute().as_uri())

    def logged(steps, service=None, send=None):
        with onward.start(dir="run", fresh=True, framework="none") as run:
            if service:
                run.log.forward_to(service)
            for step in run.steps(steps=steps):
                run.log(values := {"loss": 1 / (1 + step.index), "lr": 0.1})
                if send:
                    send(values, step=step.index)

    def with_wandb(steps):
        with wandb.init() as tracked:
            logged(steps, send=tracked.log)

    def with_mlflow(steps):
        with mlflow.start_run():
            logged(steps, send=mlflow.log_metrics)

    for service, by_hand in (("wandb", with_wandb), ("mlflow", with_mlflow)):
        for steps in (500, 5000):
            compare(
                f"A whole run of {steps:,} empty steps, forwarded to {service} on disk",
                functools.partial(logged, steps, service),
                {"its client in each step": functools.partial(by_hand, steps)},
                turns=3,
            )
