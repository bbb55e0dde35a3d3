"""`Counters`: untracked numbers, which are named at a resume and never stop a run."""

import re
from collections.abc import Hashable

from onward.data.loader import Loader, next_epoch_of
from onward.object_graph import is_a
from onward.run.checks.findings import Findings
from onward.run.checks.survey import Survey, is_timer
from onward.run.checks.variables import last_word

_KINDS = ("number", "tensor", "collection")
_MOST_COUNTERS = 100


class Counters:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._first_values: dict[str, Hashable] = {}  # As they were before any step.
        self._at_loop_start: set[str] = set()  # The names of all untracked variables.

    def begin_loop(self, survey: Survey) -> None:
        self._at_loop_start = {found.name for found in survey.untracked}
        for found in survey.untracked:
            if found.kind in _KINDS and found.name not in self._first_values:
                self._first_values[found.name] = survey.signature(found)

    def begin_first_pass(self, survey: Survey) -> set[str]:
        """Also watch the sums and meters that an epoch begins anew. Return their names."""
        new = {
            found.name: survey.signature(found)
            for found in survey.untracked
            if found.kind in (*_KINDS, "meter") and found.name not in self._at_loop_start
            if not is_timer(found.name, found.value)
        }
        self._first_values |= new
        return set(new)

    def changed(self, survey: Survey) -> dict[str, str]:
        """The variables that the loops have changed, with their values."""
        changed = {
            found.name: signature if isinstance(signature, str) else "other values"
            for found in survey.untracked
            if found.kind in (*_KINDS, "meter") and found.name in self._first_values
            if (signature := survey.signature(found)) != self._first_values[found.name]
            if found.name not in survey.code.targets
        }
        return dict(list(changed.items())[:_MOST_COUNTERS])

    def report_fallen_back(self, saved: dict[str, str]) -> None:
        """Name those that had other values at the checkpoint. Call it after `begin_loop`."""
        now, fallen = self._first_values, dict[str, str]()
        for name in (name for name in saved if name in now and now[name] != saved[name]):
            is_item = saved[name] == "other values"  # One name stands for a container's tensors.
            fallen.setdefault(re.sub(r"\[[^[]*\]$", "", name) if is_item else name, saved[name])
        if not fallen:
            return
        named = ", ".join(f"`{name}` (it had {x})" for name, x in list(fallen.items())[:10])
        entries = ", ".join(f'"{x}": ...' for x in list(dict.fromkeys(map(last_word, fallen)))[:3])
        self._findings.record_of_resume(
            "counters",
            ", ".join(list(fallen)[:10]),
            "These variables are not tracked, so they have fallen back to their first values: "
            f"{named}. If they affect the result, keep them in a dict: `state = {{{entries}}}` "
            "and `run.track(state=state)`.",
        )


def _loaders(survey: Survey) -> dict[str, Loader]:
    found = {name: value for name, value in survey.variables if is_a(value, Loader)}
    return {name: loader for name, loader in found.items() if not survey.coverage.has(loader)}


def passes_of_loaders(survey: Survey) -> dict[str, int]:
    """A loader's only state between whole passes is their count, so the run keeps that itself."""
    epochs = {name: next_epoch_of(loader) for name, loader in _loaders(survey).items()}
    return {name: epoch for name, epoch in epochs.items() if epoch}


def restore_passes(survey: Survey, saved: dict[str, int]) -> None:
    for name, loader in _loaders(survey).items():
        if name in saved:
            loader.set_epoch(saved[name])
