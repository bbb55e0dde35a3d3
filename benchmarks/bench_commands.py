"""The command, and starting a run."""

import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import onward
from onward.rundir import timing
from onward.rundir.timing import Window

from timing import Timed, compare, quiet


def python(*words):
    def run():
        subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)

    return run


def a_run(folder, lr=0.1):
    with quiet(), onward.start({"lr": lr, **{f"key{n}": n for n in range(50)}}, dir=folder) as run:
        for step in run.steps(steps=100):
            run.log(loss=1 / (1 + step.index), accuracy=0.5)


def time_the_start():
    peers = {"accelerate": python("-m", "accelerate.commands.accelerate_cli", "--help")}
    compare(
        "`onward --help`", python("-m", "onward", "--help"), peers, python("-c", "pass"), turns=3
    )


def time_start_in_a_large_repository():
    Path("repo").mkdir()
    script = "import time, onward; start = onward.start; began = time.perf_counter()\n"
    Path("repo/train.py").write_text(
        script + "start(dir='run', fresh=True).close(); print(time.perf_counter() - began)"
    )
    with contextlib.chdir("repo"):
        subprocess.run(["git", "init", "-q"], check=True)
        for files in (5_000, 50_000):
            for number in range(files):
                Path(f"{number // 100}").mkdir(exist_ok=True)
                Path(f"{number // 100}/{number}.py").write_text(str(number))
            subprocess.run(["git", "add", "[0-9]*"], check=True)
            subprocess.run(
                [
                    "git",
                    "-c",
                    "user.name=a",
                    "-c",
                    "user.email=a@a",
                    "-c",
                    "gc.auto=0",
                    "commit",
                    "-qm",
                    "a",
                ],
                check=True,
            )
            compare(
                f"`start` and `close` in a git repository of {files:,} files",
                lambda: Timed(
                    float(
                        subprocess.check_output(
                            [sys.executable, "train.py"], stderr=subprocess.DEVNULL
                        )
                    )
                ),
                floor=lambda: subprocess.run(["git", "diff", "HEAD"], check=True) and None,
                turns=5,
            )


def time_listing():
    for number in range(10):
        a_run(f"seeds/{number}", number)
    for runs in (1000, 10_000):
        for number in range(runs):
            Path(f"runs/{number}").mkdir(parents=True, exist_ok=True)
            shutil.copy(f"seeds/{number % 10}/run.json", f"runs/{number}")
        compare(f"`onward ls` over {runs:,} runs", python("-m", "onward", "ls"), turns=3)


def time_curves():
    a_run("long")
    rows = (
        {"step": step, "loss": 1 / step, "lr": step * 1e-7, "norm": step % 7 / 3}
        for step in range(1, 10**6 + 1)
    )
    Path("long/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for view in ("plot", "report"):
        compare(
            f"`onward {view}` of a million steps of 3 values",
            python("-m", "onward", view, "long"),
            turns=3,
        )


def time_views_of_timing():
    """A run of a week has about 20,000 windows."""
    for count in (20_000, 200_000):
        for seed in range(3):
            with quiet(), onward.start(dir=f"timed/{seed}", seed=seed, fresh=True) as run:
                for _ in run.steps(steps=1):
                    run.log(loss=1)
            steps = range(1, count + 1)
            windows = [Window(n, 1, 512, {"training": 29, "data": 1}, {"tokens": 9}) for n in steps]
            (run.dir / timing.name_of(1)).write_bytes(timing.encode(windows))
            rows = (json.dumps({"step": n, "loss": 1 / n + seed}) + "\n" for n in steps)
            (run.dir / "metrics.jsonl").write_text("".join(rows))
        show = python("-m", "onward", "show", "timed/0")
        compare(f"`onward show` of a run with {count:,} windows of timing", show, turns=3)
        plot = python("-m", "onward", "plot", "timed", "--seeds", "--x", "time", "--smooth", "0.9")
        compare("`onward plot --seeds --x time --smooth 0.9` of three such runs", plot, turns=3)
