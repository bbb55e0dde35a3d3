"""`onward sweep`: a grid of runs, several at a time."""

import collections
import concurrent.futures
import contextlib
import itertools
import os
import queue
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onward.cli.launch import on_ending_signals, wait_heeding_signals
from onward.cli.rerun import python
from onward.cli.views.output import printable
from onward.config.read import SUFFIXES
from onward.errors import OnwardError
from onward.launcher import PAUSED

_MAX_RUNS = 10_000
_FOLDER_KEYS = ("--dir", "onward.dir")


def _choices(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    parts, depth = [""], 0
    for token in re.findall(r""""[^"]*"|'[^']*'|.""", text, re.DOTALL):
        depth += (token in "([{") - (token in ")]}")
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return list(dict.fromkeys(parts))


def grid(words: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Return a label and a command for each combination of the comma-separated values.

    Examples:
        >>> [label for label, _ in grid(["a.py", "lr=1,2", "betas=[0.9,0.99]", "seed=0"])]
        ['lr=1', 'lr=2']
        >>> [words for _, words in grid(["a.py", "version=1.1,1.10", "seed=0"])]
        [['a.py', 'version=1.1', 'seed=0'], ['a.py', 'version=1.10', 'seed=0']]
    """
    axes, joined = [], list[str]()
    for word in words:  # `--seed 0,1` is `--seed=0,1`.
        follows_flag = (
            joined and joined[-1][:2] == "--" and "=" not in joined[-1] + word and "," in word
        )
        joined.append(f"{joined.pop()}={word}" if follows_flag else word)
    keys = [word.partition("=")[0].lstrip("+-") for word in joined if "=" in word]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise OnwardError(f"`{twice[0]}` is given twice. Put all its values in one list.")
    for word in joined:
        key, equals, text = word.partition("=")
        if key in ("-j", "--jobs", "--devices", "--slurm", "--sbatch", "--list"):
            raise OnwardError(
                f"{key} is an option of `onward sweep`, so it goes before the script."
            )
        if key in _FOLDER_KEYS or (key == "--resume" and text):
            raise OnwardError(f"{key} would put all the runs in one folder. Use --name.")
        fixed = not equals or key in ("--device", "--ignore")
        files = word.split(",") if word.lower().endswith(SUFFIXES) and not equals else [word]
        axes.append(files if fixed else [f"{key}={choice}" for choice in _choices(text)])
    points = list(itertools.islice(itertools.product(*axes), _MAX_RUNS + 1))
    if len(points) > _MAX_RUNS:
        raise OnwardError(f"This grid has more than {_MAX_RUNS:,} runs. Split it.")
    varied = [len(axis) > 1 for axis in axes]
    return [
        (" ".join(w.lstrip("-") for w in itertools.compress(p, varied)) or words[0], list(p))
        for p in points
    ]


def _gpus() -> list[str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [each for each in visible.split(",") if each and each != "-1"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(
            query, capture_output=True, text=True, check=True, timeout=30
        ).stdout.split()
    return []


class Point(NamedTuple):
    """One run of a sweep."""

    label: str
    words: list[str]
    cwd: str | None = None
    variables: Mapping[str, str] = {}


def sweep(words: Sequence[str], ranks: int, jobs: int | None, devices: str | None) -> int:
    """Run the grid. Return 1 if any run failed, else 75 if any is paused, and else 0."""
    return _run_all(list(itertools.starmap(Point, grid(words))), ranks, jobs, devices)


def list_runs(words: Sequence[str], ranks: int | None, forking: list[str]) -> None:
    """Print each run's own command. `forking` begins it if the runs are forks."""
    several = ["-n", str(ranks)] if ranks and ranks > 1 else []
    start = (
        [*forking, *several, "--"]
        if forking
        else ["onward", "run", *several]
        if several
        else ["python"]
    )
    for _, command in grid(words):
        print(printable(shlex.join([*start, *command])))


def sweep_forks(
    parent: str,
    step: int,
    words: Sequence[str],
    ranks: int | None,
    jobs: int | None,
    devices: str | None,
) -> int:
    """The same for a grid of forks. The parent's steps are taken once at most."""
    from onward.cli.branch import make_forks

    labels, changes = zip(*grid(words), strict=True)
    forks = make_forks(parent, step, changes, None, None)
    points = [
        Point(label, x.words, x.cwd, x.variables) for label, x in zip(labels, forks, strict=True)
    ]
    return _run_all(points, ranks or forks[0].ranks, jobs, devices)


def _run_all(points: list[Point], ranks: int, jobs: int | None, devices: str | None) -> int:
    gpus = _gpus() if devices is None else [] if devices == "cpu" else devices.split(",")
    if gpus and len(gpus) < ranks:
        raise OnwardError(f"Each run has {ranks} ranks, and there are {len(gpus)} GPUs.")
    starts = range(0, len(gpus) - ranks + 1, ranks)
    groups = [",".join(gpus[at : at + ranks]) for at in starts] or [""]  # The GPUs of each run.
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    jobs = jobs or (len(groups) if gpus else max(1, cores // ranks))
    free: queue.SimpleQueue[str] = queue.SimpleQueue()
    for group in itertools.islice(itertools.cycle(groups), jobs):
        free.put(group)
    running: set[subprocess.Popen[bytes]] = set()
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        for process in list(running):
            process.send_signal(number)

    def run(label: str, command: list[str], cwd: str | None, variables: Mapping[str, str]) -> int:
        if received:
            return PAUSED
        group = free.get()
        # One thread by default, so that a run's result does not depend on the number of jobs.
        environment = {
            "OMP_NUM_THREADS": "1",
            **os.environ,
            **variables,
            "CUDA_VISIBLE_DEVICES": group,
        }
        process = subprocess.Popen(
            python(ranks, command),
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        running.add(process)
        if received:
            process.terminate()
        tail = collections.deque(process.stdout or (), maxlen=12)
        status = process.wait()
        running.discard(process)
        free.put(group)
        status = PAUSED if status and received else status
        outcome = {0: "finished", PAUSED: "paused"}.get(status, "FAILED")
        message = f"{outcome:<9}{label}"
        if outcome == "FAILED":
            message += f"\n  {shlex.join(command)}\n{b''.join(tail).decode(errors='replace')}"
        print(printable(message.rstrip()), flush=True)
        return status

    on_ending_signals(pass_on)
    print(f"{len(points)} runs, {min(jobs, len(points))} at a time.", flush=True)
    with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
        futures = [pool.submit(run, *point) for point in points]
        wait_heeding_signals(futures)
    statuses = {future.result() for future in futures}
    print(
        "Compare them with `onward ls`."
        if statuses == {0}
        else "The same command continues what is unfinished."
    )
    return 1 if statuses - {0, PAUSED} else max(statuses)
