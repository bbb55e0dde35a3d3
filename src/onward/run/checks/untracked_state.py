"""`UntrackedState`: noticing objects that last from step to step, change, and are not tracked."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from onward import backends, object_graph
from onward.checkpoints.tracked_state import TrackedState
from onward.object_graph import PLAIN, is_a
from onward.run.checks import sampling
from onward.run.checks.copies import Copies
from onward.run.checks.coverage import Coverage
from onward.run.checks.findings import Findings
from onward.run.checks.survey import Survey, Untracked
from onward.run.checks.variables import last_word
from onward.run.streams import Streams

_WHAT_IS_LOST = {
    "optimizer": "an optimizer whose state changes",
    "scheduler": "a scheduler that is stepped",
    "scaler": "a loss scaler whose state changes",
    "model": "a model whose weights change",
    "generator": "a random generator that is drawn from",
    "loader": "a loader that the script reads itself",
    "object": "an object whose `state_dict` changes",
    "weights": "a copy of the weights that changes",
    "parameter": "a parameter that is trained",
}


@dataclasses.dataclass(frozen=True)
class _Seen:
    """An object as the last look found it."""

    reference: Callable[[], Any]
    signature: Hashable
    changes: int = 0


class UntrackedState:
    """Each rank looks at its own variables, and needs no other rank."""

    def __init__(self, tracked: TrackedState, streams: Streams, findings: Findings) -> None:
        self._tracked, self._streams, self._findings = tracked, streams, findings
        self._ignored: dict[int, Callable[[], Any]] = {}
        self._holders: dict[str, list[str]] = {}  # The variables that held each tracked object.
        self._rebound: dict[str, Hashable] = {}  # What those held instead when the loop began.
        self._containers: set[int] = set()  # The ids of those that the loop began with.
        self._seen: dict[tuple[int, str], _Seen] = {}
        self._unnamed: list[tuple[str, Callable[[], Any]]] = []
        self._read_by_run: set[int] = set()  # The `id` of the loader of the latest pass.
        self._copies = Copies(findings)

    def ignore(self, objects: tuple[Any, ...]) -> None:
        alive = {key: each for key, each in self._ignored.items() if each() is not None}
        new = {id(obj): object_graph.reference(obj) for obj in objects if type(obj) not in PLAIN}
        self._ignored = alive | new

    @property
    def ignored(self) -> list[Any]:
        return [obj for each in self._ignored.values() if (obj := each()) is not None]

    def survey(self) -> Survey:
        tracked = [each.obj for each in self._tracked.objects.values()]
        return Survey(Coverage(tracked, self.ignored), self._streams.datasets)

    def note_tracked(self, objects: dict[str, Any]) -> None:
        """Remember which variables hold the objects that have just been tracked."""
        self._copies.note_tracked(survey := self.survey())
        for name, obj in objects.items():
            self._holders[name] = [each.name for each in survey.variables if each.value is obj]

    def begin_loop(self, survey: Survey, *, is_resumed: bool) -> None:
        """Code between loops is run again by a resume, so only changes within a loop count."""
        self._containers = {id(each.value) for each in survey.variables}
        self._rebound = {name: _identity(new) for name, _, new in self._replaced(survey)}
        self._copies.begin_loop(survey, is_resumed=is_resumed)

    def note_pass(self, loader: Any) -> None:
        self._read_by_run = {id(loader)}

    def end_loop(self) -> None:
        self._seen, self._unnamed, self._read_by_run = {}, [], set()

    def look(self, survey: Survey, *, is_first: bool, search_heap: bool) -> None:
        """Notice what has changed since the last look in this loop."""
        if search_heap:
            unnamed = survey.unnamed_iterators(self._read_by_run)
            self._unnamed = [(each.name, object_graph.reference(each.value)) for each in unnamed]
        iterators = [Untracked(name, "loader", each()) for name, each in self._unnamed]
        earlier, self._seen = self._seen, {}
        for found in (*survey.untracked, *iterators):
            key = id(found.value), found.kind
            if self._counts(found) and key not in self._seen:
                self._seen[key] = self._compared(found, survey.signature(found), earlier.get(key))
        self._copies.look(survey, is_first=is_first)
        for name, variable, new in self._replaced(survey):
            if _identity(new) != self._rebound.get(name):
                self._findings.notice("rebound", name, _rebound_message(name, variable, new))

    def _counts(self, found: Untracked) -> bool:
        if found.kind == "weights":
            return id(found.value) in self._containers
        return found.value is not None and found.kind in _WHAT_IS_LOST

    def _compared(self, found: Untracked, signature: Hashable, before: _Seen | None) -> _Seen:
        # A container can have no weak reference, and a strong one would keep its tensors alive.
        is_weights = found.kind == "weights"
        reference = (lambda: None) if is_weights else object_graph.reference(found.value)
        if before is None or not (is_weights or before.reference() is found.value):
            return _Seen(reference, signature)
        changes = before.changes + (
            None not in (signature, before.signature) and signature != before.signature
        )
        # An evaluation that leaves its loader early moves it once, and to the same place each time.
        if changes > (found.kind == "loader"):
            self._findings.notice("untracked", found.name, _untracked_message(found))
        return _Seen(reference, signature, changes)

    def _replaced(self, survey: Survey) -> list[tuple[str, str, Any]]:
        """Each tracked name whose variable holds an untracked object now, with both."""
        values, found = dict(survey.variables), []
        held = set(map(id, values.values()))
        for name, holders in self._holders.items():
            old = self._tracked.objects[name].obj
            for variable in holders if id(old) not in self._ignored else ():
                new = values.get(variable, old)
                is_its_variable = last_word(variable) == name or id(old) not in held
                is_alike = type(new) is type(old) or (
                    backends.tensors_of(new) and backends.tensors_of(old)
                )
                if is_its_variable and is_alike and not survey.coverage.has(new):
                    found.append((name, variable, new))
                    break
        return found


def _identity(obj: Any) -> Hashable:
    """Changes if a variable is bound again, or if the tensor or container in it is written to."""
    has_values = backends.tensors_of(obj) or is_a(obj, dict | list)
    return id(obj), has_values and sampling.tree_digest(obj)


def _untracked_message(found: Untracked) -> str:
    word = last_word(found.name)
    advice = f"Add `run.track({word}={found.name})` before the loop, and make it there too."
    if found.kind == "loader" and not hasattr(found.value, "state_dict"):
        advice = (
            "Give it `state_dict` and `load_state_dict` and track it, or use `batches = "
            "onward.cycle(onward.Loader(dataset, batch_size))` and `run.track(batches=batches)`."
        )
    return (
        f"`{found.name}` is {_WHAT_IS_LOST[found.kind]}, and it is not tracked, so a resume would "
        f"start it anew. {advice} If it does not affect the result, or the script restores it "
        f"itself, add `run.ignore({found.name})`."
    )


def _rebound_message(name: str, variable: str, new: Any) -> str:
    in_place = f"`{variable}[...] = new`" if backends.tensors_of(new) else "not with `=`"
    return (
        f"`{variable}` now holds another object than the one that is tracked as `{name}`, so "
        f"checkpoints have the old one. Change the object in place ({in_place}), or hold it in a "
        f'dict: `state = {{"{name}": ...}}`, `run.track(state=state)` and `state["{name}"] = new`.'
    )
