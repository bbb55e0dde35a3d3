"""`onward replay`: one step of a run again, with its samples."""

import math
import shutil
from typing import Any

from onward.checkpoints import manifest
from onward.cli.past import Past, surroundings
from onward.cli.rerun import answer, rerun, scratch_folder
from onward.cli.views import output
from onward.cli.views.output import shown
from onward.config import stored
from onward.config.write import flat
from onward.data import split
from onward.errors import OnwardError
from onward.metrics.entries import means
from onward.rundir import identity
from onward.rundir import metadata as run_metadata
from onward.rundir.reader import RunReader


def replay(
    place: str, step: int, ranks: int | None, debug: bool, each: bool, as_json: bool
) -> None:
    run = RunReader(place)
    past, attempts = Past(run), run.metadata.attempts
    attempt = attempts[(number := past.attempt_of(step)) - 1]
    ranks = 1 if debug else ranks or attempt.ranks
    cwd, variables = surroundings(attempt)
    with scratch_folder() as folder:
        start = first.step if (first := past.copy_start(folder / "run", step - 1)) else 0
        metadata = past.use_config(number, folder / "run", run.metadata.replace(step=start))
        run_metadata.write(folder / "run", metadata)
        then = flat(stored.stored_config(folder / "run"))
        if not as_json:
            print(f"Replaying from step {start} on {ranks} rank{'s' * (ranks > 1)}.", flush=True)

        def again(stop_at: int, **probe: Any) -> Any:
            (folder / "step.json").unlink(missing_ok=True)
            rerun(
                past.arguments.words(attempt, folder / "run"),
                ranks,
                folder,
                {"describe": step - 1, **probe},
                cwd=cwd,
                variables=variables,
                may_fail=True,
                resume=folder / "run",
                seed=attempt.seed,
                stop_at=stop_at,
                checkpoint_every=max(1, step - 1) if each else 10**12,
                keep=1000,
            )
            return answer(folder, "step")

        if (found := again(step, debug=debug)) is None:
            raise OnwardError(f"The run ended before step {step}.")
        changes = RunReader(folder / "run").metadata.attempts[-1].changes
        changes = [line for line in changes if not identity.is_difference(line)]
        now = flat(stored.stored_config(folder / "run"))
        changes += [
            line for line in identity.differences(then, now) if not line.startswith("onward")
        ]
        changes += [
            f"{line}, at step {each.from_step}"
            for each in attempts[:number]
            for line in each.changes
            if each.from_step > start
        ]
        alone = None
        if each and found["samples"]:
            shutil.rmtree(
                folder / "run" / "checkpoints" / manifest.folder_name(step), ignore_errors=True
            )
            run_metadata.write(folder / "run", RunReader(folder / "run").metadata.replace(step=0))
            alone = again(step, each=True)
    recorded = {k: v for row in run.metrics if row["step"] == step for k, v in row.items()}
    result = _result(step, found, alone, recorded) | {"changes": changes}
    output.print_json(result) if as_json else _print(result)


def _by_micro_batch(found: dict[str, Any]) -> list[dict[str, Any]]:
    """Values logged outside the micro-batch loop also carry number 0, and never another."""
    entries = [entry for entry in found["entries"] if not entry[1]]
    inside = {name for entry in entries if entry[2] for name in entry[4]}
    parts = []
    for number, cut in enumerate(split.slices(found["sizes"])):
        values = means([(0, 0, 0, 1, entry[4]) for entry in entries if entry[2] == number])
        samples = found["samples"] and found["samples"][cut]
        parts.append(
            {"samples": samples, "values": {k: v for k, v in values.items() if k in inside}}
        )
    return parts


def _result(
    step: int, found: dict[str, Any], alone: Any, recorded: dict[str, Any]
) -> dict[str, Any]:
    values = means([entry for entry in found["entries"] if not entry[1]])
    values |= {k: v for entry in found["entries"] if entry[1] for k, v in entry[4].items()}
    return {
        "step": step,
        "samples": found["samples"],
        "under_subset": found["under_subset"],
        "values": values,
        "recorded": {name: recorded[name] for name in values if name in recorded},
        "micro_batches": _by_micro_batch(found) if len(found["sizes"]) > 1 else [],
        "each": _by_micro_batch(alone) if alone else [],
    }


def _print(result: dict[str, Any]) -> None:
    for change in result["changes"]:
        print(f"Not as it ran: {shown(change)}")
    samples = result["samples"] or "of `Shards` or a stream, or none"
    print(f"Step {result['step']} has the samples {samples}.")
    if result["under_subset"]:
        print(f"In the dataset under the Subset, those are {result['under_subset']}.")
    for name, value in result["values"].items():
        then = result["recorded"].get(name, value)
        verdict = "not recorded" if name not in result["recorded"] else "as recorded"
        print(
            shown(
                f"  {name} {value!r} "
                f"({verdict if repr(then) == repr(value) else f'recorded: {then!r}'})"
            )
        )
    for number, part in enumerate(result["micro_batches"]):
        values = "  ".join(f"{name} {shown(value)}" for name, value in part["values"].items())
        print(shown(f"Micro-batch {number}: {values}  samples {part['samples']}"))
    for name in result["each"][0]["values"] if result["each"] else ():
        scored = [
            (p["values"][name], p["samples"][0]) for p in result["each"] if name in p["values"]
        ]
        if not any(isinstance(value, str) for value, _ in scored):
            scored.sort(key=lambda pair: -math.inf if math.isnan(pair[0]) else -pair[0])
            top = ", ".join(f"sample {index} ({shown(value)})" for value, index in scored[:3])
            print(shown(f"Taken alone, `{name}` is highest for {top}."))
