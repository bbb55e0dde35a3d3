"""`Survey`: one look at the variables of a script that nothing tracks."""

import contextlib
import functools
import gc
import operator
import re
import time
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from types import CellType, FunctionType, GeneratorType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from onward import backends, object_graph, user_code
from onward.checkpoints.kinds import state_access, weights_of
from onward.checkpoints.tree import flatten
from onward.data import own_generators
from onward.data.loader import Loader, has_position, reader_of
from onward.data.stream import Stream
from onward.object_graph import PLAIN, is_a
from onward.run.checks import sampling, variables
from onward.run.checks.coverage import Coverage, plain_kind
from onward.run.checks.variables import LoopCode, Members

_MOST_TENSORS = 128  # Of a model, and layers of it.
_WORDS = r"(?i)(^|[^a-z])({})s?($|[^a-z])"
_EVALUATION = re.compile(r"(?i)(^|[^a-z])(val|test|eval|dev(?!ice)|held|vis)")
_TIMER = re.compile(
    _WORDS.format(
        r"t\d|dt|tic|toc|time|timer|began|elapsed|sec|second|duration|eta|speed|throughput"
    )
)
_METER = re.compile(_WORDS.format("meter|running|smooth|smoothed|avg|loss|losse|correct|mfu"))
_RECORD = re.compile("(?i)best|min|max|lowest")
_STATE_CLASS = re.compile("Sched|Warm|Opt|EMA|Ema|Loader")
_METER_CLASS = re.compile("Meter|Metric|Timer|Logger|Smoothed|Progress")
_LOOPS = ("Loop.iterate", "Epochs.one_pass", "Epochs.lone_pass")  # The run's own generators.
_STATELESS = PLAIN | {type, FunctionType, ModuleType}


class Untracked(NamedTuple):
    """A variable that may be state.

    Its `kind` is "optimizer", "scheduler", "scaler", "model", "generator", "loader", "object" for
    one of the user's that is named like those, "weights" for a container of them, "parameter",
    "tensor", "number", "collection" or "meter".
    """

    name: str
    kind: str
    value: Any


@functools.lru_cache(maxsize=1024)
def _is_named_like_timer(name: str) -> bool:
    return bool(_TIMER.search(name))


@functools.lru_cache(maxsize=1024)
def _is_named_like_meter(name: str) -> bool:
    return bool(_METER.search(name) and not _RECORD.search(name))


@functools.lru_cache(maxsize=1024)
def _is_class_of_meter(names: str) -> bool:
    return bool(_METER_CLASS.search(names))


def is_timer(name: str, value: Any = None) -> bool:
    clocks = (time.time(), time.monotonic(), time.perf_counter()) if type(value) is float else ()
    return _is_named_like_timer(name) or any(1e3 < value <= now < value + 1e6 for now in clocks)


class Survey:
    """It holds the script's objects, so drop it before the script goes on."""

    def __init__(self, coverage: Coverage, streams: Iterable[Any]) -> None:
        self.coverage, self._frames = coverage, user_code.frames()
        coverage.add_whole(streams)  # A resume reads them again, or restores their own state.
        self._signatures: dict[tuple[str, str], Hashable] = {}
        self.variables = variables.variables(self._frames, self._members_of)
        self._loaders = [
            each
            for each in self.variables
            if type(each.value) not in _STATELESS and _is_loader(each.value)
        ]
        for _, loader in self._loaders:  # These are seeded for each batch, or only order samples.
            owners = reader_of(loader).users_objects if is_a(loader, Loader) else [loader]
            coverage.add_whole(own_generators.generators_in(owners))

    @functools.cached_property
    def code(self) -> LoopCode:
        return LoopCode(self._frames)

    def _members_of(self, value: Any) -> Members:
        if backends.tensors_of(value) or _is_meter_object(value):
            return ()
        if inner := self.coverage.unsaved_parts.get(id(value)):
            return [pair for pair in variables.members_of(value) if id(pair[1]) in inner]
        if plain_kind(value) != "model":
            return () if self.coverage.has(value) else variables.members_of(value)
        # A layer's attributes are not in its `state_dict`.
        layers = backends.owner_of_model(value, "track").training.layers(value).items()
        own = [(name, layer) for name, layer in layers if object_graph.is_users(layer)]
        return [
            (f".{name}{label}" if name else label, member)
            for name, layer in own[:_MOST_TENSORS]
            for label, member in variables.members_of(layer)
            if label != ".training" and label[1] != "_"
        ]

    @functools.cached_property
    def untracked(self) -> list[Untracked]:
        """Each object once, under its shortest name."""
        return list(self._untracked())

    def _untracked(self) -> Iterator[Untracked]:
        seen: set[int] = set()
        for name, value in self.variables:
            if value is None or is_a(value, int | float | np.number):
                yield Untracked(name, "meter" if is_meter(name, value) else "number", value)
            elif type(value) not in _STATELESS and id(value) not in seen:
                seen.add(id(value))
                kinds = () if self.coverage.has(value) else self._kinds_of(name, value)
                yield from (Untracked(name, kind, value) for kind in kinds)

    def _kinds_of(self, name: str, value: Any) -> tuple[str, ...]:
        if backends.tensors_of(value):
            if id(value) in self._optimized:
                return ("parameter",)
            return ("meter",) if is_meter(name, value) else ("tensor",)
        if _is_meter_object(value):
            return ("meter",)
        if (kind := plain_kind(value)) in ("model", "optimizer", "scheduler", "generator"):
            return (kind,)
        if "Scaler " in _class_names(value):
            return ("scaler",) if kind == "object" else ()
        return self._other_kinds_of(name, value, has_state_dict=kind == "object")

    def _other_kinds_of(self, name: str, value: Any, *, has_state_dict: bool) -> tuple[str, ...]:
        is_users = object_graph.is_users(value)
        if is_a(value, Loader | Iterator) or (is_users and "Loader" in type(value).__name__):
            return () if self._is_for_evaluation(name, value) else ("loader",)
        if self._has_shapes_of_weights(value):
            return ("weights",)
        if has_state_dict and is_users and _STATE_CLASS.search(type(value).__name__):
            return ("object",)
        if is_a(value, list | deque | set):
            return ("meter",) if is_meter(name) else ("collection",)
        return ()

    @functools.cached_property
    def _optimized(self) -> set[int]:
        return {id(p) for optimizer in self.coverage.optimizers for p in weights_of(optimizer)}

    def _has_shapes_of_weights(self, value: Any) -> bool:
        """Whether a container or an object holds a copy of a model's weights, as an EMA does."""
        if not is_a(value, dict | list | tuple):
            value = object_graph.attributes(value).get("shadow_params")  # As libraries name it.
        tensors = _tensors_in(value) if is_a(value, dict | list | tuple) else []
        if len(tensors) < 2 or any(map(self.coverage.has, tensors)):
            return False
        shapes = {tuple(x.shape) for x in tensors}
        matrices = {shape for shape in shapes if len(shape) > 1}
        return bool(matrices) and matrices <= {tuple(p.shape) for p in self.coverage.weights}

    def _is_for_evaluation(self, name: str, value: Any) -> bool:
        held = _inside(value)
        ids = {id(x) for each in held for x in (each, *object_graph.attributes(each).values())}
        names = [each.name for each in self._loaders if not ids.isdisjoint(_parts_of(each.value))]
        return any(map(_EVALUATION.search, (name, *names)))

    def unnamed_iterators(self, read_by_run: set[int]) -> list[Untracked]:
        """The iterators that only a `for` or a `zip` holds. This searches the whole heap.

        `read_by_run` has the `id` of each loader that needs no search.
        """
        found, done = [], set(read_by_run)
        for name, loader in self._loaders:
            sampler = object_graph.attributes(loader).get("batch_sampler")
            if sampler is None or _EVALUATION.search(name) or self.coverage.has(loader):
                continue
            if id(loader) in done:
                continue
            done.add(id(loader))
            holders = gc.get_referrers(sampler)
            holders += gc.get_referrers(*(each for each in holders if type(each) is dict))
            found += [Untracked(name, "loader", x) for x in holders if _position(x) is not None]
        return found

    def signature(self, found: Untracked) -> Hashable:
        """A value that changes with the variable's state. It is None if there is none to lose."""
        if (key := found[:2]) not in self._signatures or found.kind == "loader":
            self._signatures[key] = None
            with contextlib.suppress(Exception):  # No object, however odd, may make a check fail.
                self._signatures[key] = self._signature(found)
        return self._signatures[key]

    def _signature(self, found: Untracked) -> Hashable:
        name, kind, value = found
        if ops := backends.tensors_of(value):
            if len(value.shape) or kind == "parameter":
                return sampling.tensor_digest(value)
            # On a device, Paddle's `item` would wait while it holds the interpreter's lock.
            return repr((value if ops.device(value) is None else value.cpu()).item())
        if kind == "meter":
            return sampling.tree_digest(value)
        if kind == "number":
            return repr(value.item() if is_a(value, np.number) else value)
        if kind == "collection":
            return f"{len(value)} items"
        if kind == "loader":
            return self._position_in(value)
        if kind in ("model", "weights"):
            return sampling.tensors_digest(self.tensors_of(found))
        access: Any = state_access(value)
        if kind == "optimizer" and id(value) not in self.coverage.scheduled:
            return sampling.tree_digest(access.get()["state"])  # Its rate may be a function.
        if self._is_derived(name, kind, value):
            return None
        return (_all_of if kind == "generator" else sampling.tree_digest)(access.get())

    def _is_derived(self, name: str, kind: str, value: Any) -> bool:
        """Whether the loop itself sets the object's position, as in `scheduler.step(epoch)`."""
        if kind == "generator":
            return self.code.passes_to(name, "seed", "manual_seed")
        is_by_metric = "Plateau" in _class_names(value)
        return kind == "scheduler" and not is_by_metric and self.code.passes_to(name, "step")

    def tensors_of(self, found: Untracked) -> list[Any]:
        """Of a model or a container: the tensors that matter, and that no tracked model has."""
        model = found.value
        if found.kind == "weights":
            inner = object_graph.attributes(model).get("shadow_params", model)
            return sampling.spread(_tensors_in(inner), _MOST_TENSORS)
        training = backends.owner_of_model(model, "track").training
        unused = set(map(id, training.statistics(model))) if model.training else set()
        every = (*weights_of(model), *training.buffers(model))
        own = [x for x in every if id(x) not in unused and not self.coverage.has(x)]
        trained = [x for x in own if training.is_trainable(x)]
        return [*sampling.spread(trained, _MOST_TENSORS), *sampling.spread(own, _MOST_TENSORS)]

    def _position_in(self, reader: Any) -> Hashable:
        if is_a(reader, Loader):
            if not has_position(reader):
                return None  # Only its iterator has a position.
            state = reader.state_dict()
            return state["step"], state["micro_batch"]
        held = _inside(reader)
        for source in filter(_reads, held):
            if self.coverage.has(source) or any(source is each.value for each in self._loaders):
                return None  # That loader has the position, and is judged under its own name.
            if is_a(source, Loader):
                return self._position_in(source)
        if any(map(_is_the_runs_loop, held)):  # Its wrappers count steps.
            return tuple(map(_position, held))
        return tuple(_position(each) or _numbers_in(each) for each in held)


def _all_of(state: Any) -> Hashable:
    """A draw may change only a few bytes of a generator's state, which a sample would miss."""
    tree, tensors = flatten(state, "generator", [])
    return repr(tree), *map(sampling.whole_digest, tensors.values())


def _is_meter_object(value: Any) -> bool:
    if not _is_class_of_meter(_class_names(value)):
        return False
    return plain_kind(value) != "model" or not weights_of(value)


def _class_names(value: Any) -> str:
    """Those of the value's class and its bases, each followed by a space."""
    return _names_in(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _names_in(kind: type) -> str:
    return "".join(f"{base.__name__} " for base in kind.__mro__)


def is_meter(name: str, value: Any = None) -> bool:
    return is_timer(name, value) or _is_named_like_meter(name)


def _is_loader(value: Any) -> bool:
    return is_a(value, Loader) or "batch_sampler" in object_graph.attributes(value)


def _reads(value: Any) -> bool:
    """Whether this is something that an iterator may take its position from."""
    if is_a(value, Loader):
        return has_position(value)
    return hasattr(type(value), "state_dict") or type(value) is dict


def _parts_of(loader: Any) -> set[int]:
    """The ids by which to know a loader in its iterators."""
    return {id(loader), id(object_graph.attributes(loader).get("batch_sampler", loader))}


def _tensors_in(container: Any) -> list[Any]:
    return [x for _, x in object_graph.items(container) if backends.tensors_of(x)]


def _position(iterator: Any) -> Hashable:
    found = (backend.data.position(iterator) for backend in backends.imported())
    return next((position for position in found if position is not None), None)


def _is_the_runs_loop(obj: Any) -> bool:
    return is_a(obj, GeneratorType) and obj.gi_code.co_qualname in _LOOPS


def _inside(iterator: Any) -> list[Any]:
    """An iterator, and all that it and the iterators in it hold."""
    found, level = {id(iterator): iterator}, [iterator]
    for _ in range(6):
        held = [inner for each in level for inner in _held_by(each)]
        level = [x for x in held if id(x) not in found and type(x) not in PLAIN]
        found |= {id(x): x for x in level}
    return list(found.values())


def _held_by(obj: Any) -> Iterable[Any]:
    if _is_the_runs_loop(obj) or _position(obj) is not None:
        return ()
    if is_a(obj, Stream):
        return [obj.dataset]
    if is_a(obj, Iterator) and (attributes := object_graph.attributes(obj)):
        return attributes.values()
    is_wrapper = is_a(obj, Iterator | CellType) or type(obj) is tuple
    return gc.get_referents(obj)[:_MOST_TENSORS] if is_wrapper else ()


def _numbers_in(iterator: Any) -> Hashable:
    """The whole numbers by which an iterator of Python's or of the user's knows its place."""
    if is_a(iterator, GeneratorType):
        held = gc.get_referents(iterator)
    elif is_a(iterator, Iterator) and type(iterator).__module__ == "builtins":
        held = [operator.length_hint(iterator)]
    elif object_graph.is_users(iterator) and (
        is_a(iterator, Iterator) or "Loader" in type(iterator).__name__
    ):
        held = list(object_graph.attributes(iterator).values())
    else:
        held = []
    return tuple(each for each in held if type(each) is int)
