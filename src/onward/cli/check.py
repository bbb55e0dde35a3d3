"""`onward check`: does this script resume to the same bits, and if not, why?"""

import itertools
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from onward import backends
from onward.checkpoints import manifest
from onward.checkpoints.checkpoint import Checkpoint
from onward.checkpoints.shards import whole_arrays
from onward.cli.rerun import answer, rerun, scratch_folder
from onward.cli.views.output import shown
from onward.cli.views.show import first_difference
from onward.errors import OnwardError, listed
from onward.rundir.reader import RunReader

_CAUSES = {
    "optimizer": "an untracked optimizer",
    "scheduler": "an untracked scheduler",
    "model": "an untracked model, such as an EMA copy",
    "generator": "a private generator",
    "object": "untracked state",
    "tensor": "untracked tensors, such as an EMA copy",
    "number": "untracked numbers",
}


def _checkpoint(folder: Path, step: int) -> Checkpoint:
    return Checkpoint.open(folder / "run" / "checkpoints" / manifest.folder_name(step))


def _parting(a: Path, b: Path) -> tuple[int, str] | None:
    """The first step after which two runs differ, and in what."""
    runs = RunReader(a / "run"), RunReader(b / "run")
    logged = first_difference(runs[0].metrics, runs[1].metrics)
    value = logged and (logged["step"], "the logged `{name}` ({a!r} and {b!r})".format(**logged))
    for step in sorted({*runs[0].checkpoints} & {*runs[1].checkpoints}):
        ours, theirs = _checkpoint(a, step), _checkpoint(b, step)
        for name in ours.kinds:
            for file in (f for f in ours.manifest.files if f.partition(".")[0] == name):
                if ours.manifest.ranks != theirs.manifest.ranks and ".rank-" in file:
                    continue
                if ours.manifest.files[file] != theirs.manifest.files.get(file):
                    also = f", and {value[1]}" if value and value[0] == step else ""
                    return step, f"`{name}{_first_tensor(ours, theirs, file)}`{also}"
        if value and value[0] <= step:
            return value
    if runs[0].checkpoints[-1] != runs[1].checkpoints[-1]:
        return min(run.checkpoints[-1] for run in runs), "where the loop ends"
    return value or None


def _first_tensor(ours: Checkpoint, theirs: Checkpoint, file: str) -> str:
    others = theirs.read(file).tensors if file in theirs.manifest.files else {}
    record = ours.read(file)
    for key in sorted(record.tensors, key=lambda key: record.tree.find(f'"tensor":"{key}"')):
        if key not in others or record.tensors[key][1].tobytes() != others[key][1].tobytes():
            return f".{key}"
    return ""


def _lost(a: Path, b: Path, step: int, ranks: int) -> dict[str, list[str]]:
    """By kind, the untracked variables that the two runs have differently before `step`."""
    found: dict[str, dict[str, None]] = {kind: {} for kind in _CAUSES}
    for rank in range(ranks):
        first, ours, theirs = (
            answer(f, f"survey-{s}-{rank}") or {} for f, s in ((a, 0), (a, step), (b, step))
        )
        # What the loop itself makes, such as its last batch, does not exist before the first step.
        for name in (name for name in first if name in ours and name in theirs):
            if ours[name] != theirs[name]:
                found[ours[name][0]][name] = None
    return {kind: list(names) for kind, names in found.items() if names}


def _causes(a: Path, lost: dict[str, list[str]], before_stop: bool) -> Iterator[str]:
    weighty = {kind: names for kind, names in lost.items() if kind not in ("tensor", "number")}
    for kind, names in (
        {k: v for k, v in weighty.items() if k == "generator"} if before_stop else weighty or lost
    ).items():
        advice = "Seed it and track it" if kind == "generator" else "Pass it to `run.track`"
        other = ", or draw from the global generators" if kind == "generator" else ""
        yield f"{_CAUSES[kind]}: {listed(names, 5)}. {advice}{other}."
    if weighty.get("generator") if before_stop else lost:
        return
    generators = [
        name for name, (kind, _) in (answer(a, "survey-0-0") or {}).items() if kind == "generator"
    ]
    if generators and not before_stop:
        yield f"a private generator in the workers: {listed(generators, 5)}. Use the global ones."
    elif before_stop:
        yield (
            "a kernel that is not deterministic, since the runs part before the stop. On a GPU, "
            "set `exact`. Else look for the clock, an unseeded generator, "
            "or a model made before `start`."
        )
    else:
        yield "state that nothing tracks: a cache, a closure, or an attribute that the loop sets."


def _is_close(a: Path, b: Path, stop: int, end: int) -> bool:
    """Whether typical weights part by far less than they have moved since the stop."""
    checkpoints = _checkpoint(a, stop), _checkpoint(a, end), _checkpoint(b, end)
    for name, keys in checkpoints[1].manifest.finite_weights.items():
        if checkpoints[1].kinds[name] != "model" or name not in checkpoints[0].kinds or not keys:
            continue
        tensors = [whole_arrays(checkpoint.files_of(name)) for checkpoint in checkpoints]
        before, ours, theirs = (
            np.concatenate(
                [backends.arrays.from_numpy(each[k][1], each[k][0]).ravel()[:65536] for k in keys]
            )
            for each in tensors
        )
        moved = ours != before
        if moved.any() and np.median(abs(ours - theirs)[moved]) > 0.02 * np.median(
            abs(ours - before)[moved]
        ):
            return False
    return True


def check(words: Sequence[str], steps: int, ranks: int) -> bool:
    with scratch_folder() as scratch:
        a, b, c = (scratch / name for name in ("unbroken", "resumed", "moved"))
        # The bits depend on the thread count, which launchers set only for several ranks.
        threads = {"OMP_NUM_THREADS": "1"} if ranks > 1 else {}

        def run(folder: Path, stop_at: int, count: int = ranks) -> None:
            probe = {"survey": list(range(steps))}
            rerun(
                words,
                count,
                folder,
                probe,
                variables=threads,
                stop_at=stop_at,
                checkpoint_every=1,
                keep=steps + 1,
            )

        run(a, steps)
        taken = RunReader(a / "run").checkpoints
        if (end := max(taken, default=0)) < 2:
            raise OnwardError(f"The script took {end} steps of `run.steps`, and a check needs two.")
        run(b, stop := end // 2)
        if ranks > 1:
            shutil.copytree(b, c)
        run(b, steps)
        lost, parting = _lost(a, b, stop, ranks), _parting(a, b)
        # A number or a lone tensor may be a timer or a running loss, which harms nothing.
        tensors = [name for name in lost.get("tensor", ()) if name[-1] == "]" or "." in name]
        if parting is None and not tensors and lost.keys() <= {"tensor", "number"}:
            on = f" on {ranks} ranks" if ranks > 1 else ""
            print(
                f"It resumes exactly{on}: stopped after step {stop}, "
                f"it has the same bits at step {end}."
            )
            if lost:
                print(
                    "Not tracked, and without effect so far: "
                    f"{shown(listed(itertools.chain(*lost.values()), 5))}."
                )
            if ranks > 1:
                run(c, steps, 1)
            return ranks == 1 or _judge_move(a, c, stop, end)
        step, what = parting or (stop, "state that the checkpoint does not hold")
        print(
            shown(
                f"It does not resume exactly. Stopped after step {stop}, "
                f"it differs at step {step} in {what}."
            )
        )
        for cause in _causes(a, lost, before_stop=parting is not None and step <= stop):
            print(shown(f"Likely cause: {cause}"))
        return False


def _judge_move(a: Path, c: Path, stop: int, end: int) -> bool:
    parting = _parting(a, c)
    if parting is None:
        print("Continued on one rank, it has the same bits too.")
    elif not RunReader(a / "run").read_metadata().identity.exact and _is_close(a, c, stop, end):
        print(
            "Continued on one rank, its weights agree to rounding. For the same bits, set `exact`."
        )
    else:
        print(shown("Continued on one rank, it differs at step {} in {}.".format(*parting)))
        print("Likely cause: code that depends on the rank or on their number, or SyncBatchNorm.")
        return False
    return True
