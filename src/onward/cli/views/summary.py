"""Finding runs, and what can be said of one without reading all its metrics."""

import collections
import dataclasses
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from onward.cli.views.output import shown
from onward.errors import OnwardError
from onward.metrics.rows import decode_rows
from onward.rundir import metadata as run_metadata
from onward.rundir.identity import ALWAYS_IGNORED
from onward.rundir.metadata import Branch
from onward.rundir.reader import RunReader
from onward.rundir.remote import METRICS
from onward.storage import Location, is_url

_TAIL = 16384
_LONGEST_VALUE = 24  # In a label.
_MOST_KEYS = 3  # In a label, unless more are needed.


@dataclasses.dataclass
class Summary:
    name: str
    dir: str
    status: str
    reason: str | None
    step: int
    steps: int | None
    updated: str
    config: dict[str, Any]  # Flat, with all else that is part of the run's identity.
    latest: dict[str, Any]
    best: dict[str, Any] | None
    branches: tuple[Branch, ...]

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"branches": msgspec.to_builtins(self.branches)}


def _number(value: Any) -> Any:
    return float(value) if value in ("NaN", "Infinity", "-Infinity") else value


def summarize(run: RunReader) -> Summary:
    metadata = run.metadata
    latest = {name: _number(value) for name, value in metadata.latest.items()}
    if metadata.status == "running":  # run.json is as of the last checkpoint.
        tail = run.read(METRICS, -_TAIL)
        for row in decode_rows(tail.partition(b"\n")[2] if len(tail) == _TAIL else tail, METRICS):
            latest.update(row)
    identity, attempt = metadata.identity, metadata.attempts[-1]
    config = {key: json.loads(text) for key, text in identity.config.items()}
    if identity.exact:
        config["onward.exact"] = True
    if identity.weights:
        config["onward.weights"] = f"{metadata.weights} ({identity.weights[:8]})"
    best = metadata.best
    return Summary(
        name=run.name,
        dir=str(run.dir),
        status=run.status_in(metadata),
        reason=metadata.reason,
        step=max(metadata.step, latest.pop("step", 0)),
        steps=metadata.steps,
        updated=attempt.ended or attempt.started,
        config={"script": identity.script, **config, "seed": identity.seed},
        latest=latest,
        best=None
        if best is None
        else {"name": best.rule[1], "value": float(best.value), "step": best.step},
        branches=metadata.branches,
    )


def places_in(places: Sequence[str]) -> Iterator[str]:
    """Each place that is a run, and each run directly under the others."""
    for place in places:
        if is_url(place):
            there = Location(place)
            below = [] if (there / run_metadata.NAME).size() is not None else there.folders()
            yield from [f"{there.url}/{name}" for name in below] or [place]
        elif os.path.isdir(place) and not os.path.exists(os.path.join(place, run_metadata.NAME)):
            found = (os.path.join(place, name) for name in sorted(os.listdir(place)))
            yield from (
                path for path in found if os.path.exists(os.path.join(path, run_metadata.NAME))
            )
        else:
            yield place


def runs_in(places: Sequence[str]) -> list[tuple[RunReader, Summary]]:
    """A run that cannot be read is named on standard error, unless it is the only one."""
    found, problems = [], []
    for place in places_in(places):
        try:
            run = RunReader(place)
            found.append((run, summarize(run)))
        except OnwardError as error:
            problems.append(str(error))
        except (OSError, LookupError, TypeError, ValueError, AttributeError) as error:
            problems.append(f"{place} cannot be read: {error!r}")
    if not found:
        raise OnwardError(problems[0] if problems else f"There is no run in {', '.join(places)}.")
    for problem in problems:
        print(f"warning: {shown(problem)}", file=sys.stderr)
    return found


def differing_keys(summaries: Sequence[Summary]) -> list[str]:
    keys = dict.fromkeys(key for summary in summaries for key in summary.config)
    first = summaries[0].config if summaries else {}
    return [k for k in keys if any(repr(s.config.get(k)) != repr(first.get(k)) for s in summaries)]


def labels(summaries: Sequence[Summary]) -> list[str]:
    """Each run's name, or its whole path if names repeat."""
    names = [summary.name for summary in summaries]
    return names if len(set(names)) == len(names) else [summary.dir for summary in summaries]


def descriptions(summaries: Sequence[Summary], *, with_seed: bool = True) -> list[str]:
    """Each run by the values that tell it from the others, such as `lr=0.1 seed=2`.

    Of many keys that differ, only those are named that tell more runs apart. Runs that no key tells
    apart also have their names.
    """
    keys = [key for key in keys_that_count(summaries) if with_seed or key != "seed"]

    def described(summary: Summary, chosen: list[str]) -> str:
        pairs = ((key, summary.config[key]) for key in chosen if key in summary.config)
        return " ".join(
            shown(x) if key == "script" else f"{key}={_short(shown(x))}" for key, x in pairs
        )

    def count(chosen: list[str]) -> int:
        return len({described(summary, chosen) for summary in summaries})

    if len(keys) > _MOST_KEYS:
        every, keys = keys, []
        for key in every:
            keys += [key] * (count([*keys, key]) > count(keys))
    texts = [described(summary, keys) for summary in summaries]
    counts = collections.Counter(texts)
    return [
        text if text and counts[text] == 1 else f"{text} {name}".lstrip()
        for text, name in zip(texts, labels(summaries), strict=True)
    ]


def _short(text: str) -> str:
    """Paths differ at their ends."""
    return text if len(text) <= _LONGEST_VALUE else f"…{text[1 - _LONGEST_VALUE :]}"


def keys_that_count(summaries: Sequence[Summary]) -> list[str]:
    """The keys that differ, less those that never change a result."""
    return [key for key in differing_keys(summaries) if key.split(".")[-1] not in ALWAYS_IGNORED]


def by_seed(summaries: Sequence[Summary]) -> list[list[Summary]]:
    """Group the runs that differ only in their seed, less those that `--fresh` moved aside.

    Of several runs with one seed, only the one that has come furthest counts.
    """
    summaries = [each for each in summaries if not re.search(r"\.old-\d+$", each.name)] or summaries
    keys = [key for key in keys_that_count(summaries) if key != "seed"]
    groups: dict[str, dict[int, Summary]] = {}
    for summary in summaries:
        group = groups.setdefault(repr([summary.config.get(key) for key in keys]), {})
        if group.setdefault(seed := summary.config["seed"], summary).step < summary.step:
            group[seed] = summary
    return [list(group.values()) for group in groups.values()]
