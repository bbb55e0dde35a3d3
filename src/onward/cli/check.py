"""`onward check`: does this script resume to the same bits, and if not, why?"""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from onward import backends
from onward.backends.protocol import Array
from onward.checkpoints.stages import Saved
from onward.cli.parting import Parting, checkpoint_of, logged_partings, state_parting
from onward.cli.rerun import answer, rerun, scratch_folder
from onward.cli.views.output import shown
from onward.errors import OnwardError, listed
from onward.run.checks.survey import is_meter, is_timer
from onward.rundir.finding import Finding
from onward.rundir.reader import RunReader


def _lost(a: Path, b: Path, step: int, ranks: int, *kinds: str) -> list[str]:
    """The untracked variables of these kinds that the two runs have differently before `step`."""
    found: dict[str, None] = {}
    for rank in range(ranks):
        first, ours, theirs = (
            answer(f, f"survey-{s}-{rank}") or {} for f, s in ((a, 0), (a, step), (b, step))
        )
        # What the loop itself makes, such as its last batch, does not exist before the first step.
        for name in (name for name in first if name in ours and name in theirs):
            if ours[name] != theirs[name] and ours[name][0] in kinds:
                found[name] = None
    return list(found)


def _findings(*folders: Path) -> list[Finding]:
    """What the runs' own checks have found, apart from what this command judges itself."""
    found = (x for folder in folders for x in RunReader(folder / "run").read_metadata().findings)
    others = (x for x in found if x.key != ("proof", "computation") and x.kind != "counters")
    return list({x.key: x for x in others}.values())


def _parting(a: Path, b: Path, stop: int, counters: list[str], meters: list[str]) -> Parting | None:
    """The first difference that is not a timer's or a meter's."""
    of_state = state_parting(a, b)
    has_model = "model" in checkpoint_of(a, stop).kinds.values()

    def counts(name: str, step: int) -> bool:
        if of_state is not None:
            return step <= of_state.step and not is_timer(name) and step > stop
        if is_timer(name) or (step <= stop and has_model):  # It is a measurement.
            return False
        return not (meters and (is_meter(name) or not counters))

    logged = [each for name, each in logged_partings(a, b).items() if counts(name, each.step)]
    first = min(logged, default=None)
    if first and of_state and first.step == of_state.step:
        return Parting(first.step, f"{of_state.what}, and {first.what}")
    return first or of_state


def _causes(a: Path, b: Path, step: int, stop: int, counters: list[str]) -> Iterator[str]:
    """For runs that part at `step`, although their checks have found nothing."""
    if step <= stop and (unseeded := _lost(a, b, 0, 1, "generator")):
        yield f"an unseeded generator: {listed(unseeded, 5)}. Make it with `run.seed`."
    elif step <= stop:
        yield (
            "something that differs from launch to launch, since the runs part before the stop: "
            "the clock, an unseeded generator, a model or data made before `start`, or a kernel "
            "that is not deterministic."
        )
    elif counters:
        yield (
            f"an untracked counter or tensor: {listed(counters, 5)}. Keep it in a dict and track "
            "that, or derive it from `step.index`."
        )
    else:
        yield "state that nothing tracks: a cache, a closure, or an attribute that the loop sets."


def _values(dtype: str, array: Array) -> Array:
    """Some of a tensor's values. NumPy cannot compute with float8, so that is left out."""
    if "float8" in dtype:
        return np.empty(0, np.float32)
    return backends.arrays.from_numpy(array.ravel()[:65536], dtype)


def _is_close(a: Path, b: Path, stop: int, end: int) -> bool:
    """Whether typical weights part by far less than they have moved since the stop."""
    checkpoints = checkpoint_of(a, stop), checkpoint_of(a, end), checkpoint_of(b, end)
    for name, keys in checkpoints[1].manifest.finite_weights.items():
        if checkpoints[1].kinds[name] != "model" or name not in checkpoints[0].kinds or not keys:
            continue
        tensors = [Saved.whole(checkpoint, name).arrays() for checkpoint in checkpoints]
        before, ours, theirs = (
            np.concatenate([_values(*each[key]) for key in keys]) for each in tensors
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
        if not _judge_resume(a, b, stop, end, ranks):
            return False
        if ranks == 1:
            return True
        try:
            run(c, steps, 1)
        except OnwardError as error:
            metadata = RunReader(c / "run").read_metadata()
            kind, _, reason = (metadata.reason or "").partition(": ")
            if not kind.endswith("OnwardError") or metadata.step != stop:
                raise OnwardError(f"It cannot continue on one rank. {error}") from None
            print(shown(f"It refuses to continue on one rank: {reason}"))
            return True
        return _judge_move(a, c, stop, end)


def _judge_resume(a: Path, b: Path, stop: int, end: int, ranks: int) -> bool:
    counters, meters = (_lost(a, b, stop, ranks, *of) for of in (("number", "tensor"), ("meter",)))
    parting, findings = _parting(a, b, stop, counters, meters), _findings(a, b)
    if parting is None and not any(each.stops or each.kind == "proof" for each in findings):
        on = f" on {ranks} ranks" if ranks > 1 else ""
        print(
            f"It resumes exactly{on}: stopped after step {stop}, "
            f"it has the same bits at step {end}."
        )
        if counters:
            print(f"Not tracked, and without effect so far: {shown(listed(counters, 5))}.")
        for finding in findings:
            print(shown(finding.message))
        return True
    if parting is None:
        print(f"It has the same bits at step {end}, but a run would be refused.")
    else:
        how = f"Stopped after step {stop}, it differs at step {parting.step} in {parting.what}."
        print(shown(f"It does not resume exactly. {how}"))
    for finding in findings:
        print(shown(f"Cause: {finding.message}"))
    if parting is not None and (not findings or parting.step <= stop):
        for cause in _causes(a, b, parting.step, stop, counters):
            print(shown(f"Likely cause: {cause}"))
    return False


def _judge_move(a: Path, c: Path, stop: int, end: int) -> bool:
    parting = _parting(a, c, stop, [], _lost(a, c, stop, 1, "meter"))
    if parting is None:
        print("Continued on one rank, it has the same bits too.")
    elif not RunReader(a / "run").read_metadata().identity.exact and _is_close(a, c, stop, end):
        print(
            "Continued on one rank, its weights agree to rounding. For the same bits, set `exact`."
        )
    else:
        print(shown("Continued on one rank, it differs at step {} in {}.".format(*parting)))
        print(
            "Likely cause: code that depends on the rank or on their number, or on how the batch "
            "is shared out, as batch norm and random draws do. A fixed `micro_batch_size` mends "
            "those two."
        )
        return False
    return True
