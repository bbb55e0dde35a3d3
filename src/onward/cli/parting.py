"""Where two scratch runs of `onward check` first differ."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from onward.checkpoints import manifest
from onward.checkpoints.checkpoint import Checkpoint
from onward.cli.views.diff import differences
from onward.run.checks.survey import is_timer
from onward.rundir.reader import RunReader


class Parting(NamedTuple):
    step: int
    what: str


def checkpoint_of(folder: Path, step: int) -> Checkpoint:
    return Checkpoint.open(folder / "run" / "checkpoints" / manifest.folder_name(step))


def logged_partings(a: Path, b: Path) -> dict[str, Parting]:
    """For each logged name that differs, where it first does."""
    found: dict[str, Parting] = {}
    for each in differences(RunReader(a / "run").metrics, RunReader(b / "run").metrics):
        what = "the logged `{name}` ({a!r} and {b!r})".format(**each)
        found.setdefault(each["name"], Parting(each["step"], what))
    return found


def state_parting(a: Path, b: Path) -> Parting | None:
    """The first checkpoint in which a tracked object differs."""
    steps = [RunReader(folder / "run").checkpoints for folder in (a, b)]
    for step in sorted({*steps[0]} & {*steps[1]}):
        ours, theirs = checkpoint_of(a, step), checkpoint_of(b, step)
        for name in (name for name in ours.kinds if not is_timer(name)):
            for file in (f for f in ours.manifest.files if f.partition(".")[0] == name):
                if ours.manifest.ranks != theirs.manifest.ranks and ".rank-" in file:
                    continue
                if (where := _difference_in(file, ours, theirs)) is not None:
                    return Parting(step, f"`{name}{where}`")
    if steps[0][-1] != steps[1][-1]:
        return Parting(min(each[-1] for each in steps), "where the loop ends")
    return None


def _difference_in(file: str, ours: Checkpoint, theirs: Checkpoint) -> str | None:
    """The key of the first tensor that differs, or "" for another value, or None if none does."""
    if file not in theirs.manifest.files:
        return ""
    if ours.manifest.files[file] == theirs.manifest.files[file]:
        return None
    one, other = ours.read(file), theirs.read(file)
    for key in sorted(one.tensors, key=lambda key: one.tree.find(f'"tensor":"{key}"')):
        if (
            key not in other.tensors
            or one.tensors[key][1].tobytes() != other.tensors[key][1].tobytes()
        ):
            return f".{key}"
    return None if _timeless(json.loads(one.tree)) == _timeless(json.loads(other.tree)) else ""


def _timeless(node: Any) -> Any:
    """A stored tree without the entries that are named like timers."""
    if type(node) is dict:
        return {tag: _timeless(content) for tag, content in node.items()}
    if type(node) is not list:
        return node
    is_entry = len(node) == 2 and type(node[0]) is str
    return None if is_entry and is_timer(node[0]) else list(map(_timeless, node))
