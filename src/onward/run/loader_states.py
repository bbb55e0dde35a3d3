"""`LoaderStates`: what a script's samplers carry from one epoch to the next, tracked by the run."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from onward import object_graph
from onward.checkpoints.kinds import state_access
from onward.checkpoints.tree import flatten
from onward.data import own_generators
from onward.data.content import content_of
from onward.data.fingerprint import fingerprint
from onward.data.loader import Loader, batch_size_of, reader_of
from onward.data.own_loader import OwnLoader, own_loader
from onward.object_graph import is_a
from onward.run.checks import sampling
from onward.run.checks.coverage import plain_kind
from onward.run.checks.survey import Survey

TRACKED_AS = "_samplers"  # Checkpoints have a file of this name.

_LONG_LIST = 1000  # Indices, which are quicker to store as an array.


def _holders(own: OwnLoader) -> list[Any]:
    """The samplers, the dataset and the generators of a loader, in a fixed order."""
    parts = own.parts
    samplers = [parts.dataset] if own.is_stream else [parts.sampler]
    for sampler in samplers:  # The list grows.
        inner = filter(_is_sampler, object_graph.attributes(sampler).values())
        samplers += [each for each in inner if not any(each is known for known in samplers)]
    # A dataset's generators are seeded for each batch.
    own_values = (
        value
        for sampler in samplers
        for value in object_graph.attributes(sampler).values()
        if not hasattr(type(value), "__getitem__")
    )
    switches = [] if own.is_stream else [parts.dataset]
    return [*samplers, *switches, *own_generators.generators_in([parts.generator, *own_values])]


def _is_sampler(value: Any) -> bool:
    return any("Sampler" in base.__name__ for base in type(value).__mro__)


def _digests(holder: Any) -> dict[str, int]:
    """Of a dataset, only switches such as `augment` count. Its other attributes may be caches."""
    is_dataset = hasattr(type(holder), "__getitem__")
    return {
        name: sampling.tree_digest(x)
        for name, x in object_graph.attributes(holder).items()
        if (type(x) in object_graph.PLAIN if is_dataset else _is_value(x))
    }


def _is_value(value: Any) -> bool:
    return type(value) in object_graph.PLAIN or hasattr(value, "shape") or is_a(value, (list, dict))


def _described(loader: Any, dataset: Any) -> list[Any]:
    size = len(dataset) if hasattr(dataset, "__len__") else None
    return [size, batch_size_of(loader), content_of(dataset).integers, fingerprint(dataset)]


class LoaderStates:
    """Objects are known by the variables that hold them when `run.epochs` begins.

    A resume restores them to the start of an epoch, and lists the epoch's batches again.

    Attributes:
        stream: The state of the iterable dataset that is being read, if it has one.
        data: A description of each loader's dataset as the loop found it, by the loader's name.
        flexible: The names of the loaders that are a `Loader`, whose position is in samples.
    """

    def __init__(self) -> None:
        self.stream: Any = None
        self.data: dict[str, list[Any]] = {}
        self.flexible: set[str] = set()
        self._names: dict[int, str] = {}  # Of the loaders, by their `id`.
        self._holders: dict[str, Any] = {}
        self._first: dict[str, dict[str, int]] = {}  # The digests of their attributes.
        self._used: set[str] = set()  # The holders that a pass has drawn from.
        self._is_replayed = False

    def find(self, survey: Survey) -> None:
        self._names, self.data, self.flexible, self._is_replayed = {}, {}, set(), False
        found: list[tuple[str, Any]] = []
        for name, value in survey.variables:
            own = own_loader(value) if "batch_sampler" in object_graph.attributes(value) else None
            if (own or is_a(value, Loader)) and self._names.setdefault(id(value), name) == name:
                found += ((f"{name}/{n}", x) for n, x in enumerate(_holders(own) if own else ()))
                self.flexible |= set() if own else {name}
                is_stream = own.is_stream if own else reader_of(value).stream is not None
                if not (survey.coverage.has(value.dataset) or is_stream):
                    self.data[name] = _described(value, value.dataset)
            elif _is_sampler(value) or plain_kind(value) == "generator":
                found.append((name, value))
        for name, holder in found:
            if self._holders.get(name) is not holder:
                self._holders[name], self._first[name] = holder, _digests(holder)

    def name_of(self, loader: Any) -> str | None:
        return self._names.get(id(loader))

    def note_pass(self, own: OwnLoader) -> None:
        ids = set(map(id, _holders(own)))
        self._used |= {name for name, holder in self._holders.items() if id(holder) in ids}

    def keep_replayed(self) -> None:
        """The samplers have listed the epoch again, so the checkpoint must not move them back."""
        self._is_replayed = True

    def note_stream(self, state: Any) -> None:
        self.stream = state

    def state_dict(self) -> dict[str, Any]:
        states = {name: self._state_of(name) for name in sorted(self._used)}
        return {"holders": states, "stream": self.stream}

    def _state_of(self, name: str) -> Any:
        holder = self._holders[name]
        if plain_kind(holder) == "generator" and (access := state_access(holder)):
            return access.get()
        changed = (
            key for key, now in _digests(holder).items() if now != self._first[name].get(key)
        )
        return dict(_storable((key, object_graph.attributes(holder)[key]) for key in changed))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stream = state["stream"]
        self._used |= state["holders"].keys() & self._holders.keys()
        for name in () if self._is_replayed else state["holders"].keys() & self._holders.keys():
            holder, saved = self._holders[name], state["holders"][name]
            if plain_kind(holder) == "generator" and (access := state_access(holder)):
                access.put(saved)
                continue
            for key, (is_packed, value) in saved.items():
                object_graph.attributes(holder)[key] = value.tolist() if is_packed else value


def _storable(attributes: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, tuple[bool, Any]]]:
    """Each with whether it is a list packed into an array. Caches of objects are left out."""
    for key, value in attributes:
        if type(value) is list and len(value) > _LONG_LIST and set(map(type, value)) == {int}:
            yield key, (True, np.array(value, np.int64))
            continue
        flatten(value, key, refusals := list[str]())
        if not refusals:
            yield key, (False, value)
