"""A script's variables, by names such as `trainer.optimizer` or `rngs[0]`."""

import dis
import functools
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from types import CodeType, FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from onward import object_graph, user_code
from onward.object_graph import PLAIN, is_a, is_proxy

_DEPTH = 4
_MOST_VARIABLES = 5000
_SHELL_NAMES = re.compile(r"\W.*|__.*|_i*\d*|_[iod]h|In|Out")  # Python's and IPython's own.

Members = Iterable[tuple[str, Any]]


class Variable(NamedTuple):
    name: str
    value: Any


def variables(frames: list[FrameType], members_of: Callable[[Any], Members]) -> list[Variable]:
    """All that the frames can reach, with the shortest names first. An object may have several.

    `members_of` says what to go on to from an object, each with the text to add to its name.
    """
    namespaces = [*(dict(frame.f_locals) for frame in frames), *(x.f_globals for x in frames)]
    roots = {name: value for each in reversed(namespaces) for name, value in each.items()}
    level = [Variable(k, v) for k, v in roots.items() if not _is_shells(k) and not is_proxy(v)]
    found, opened = list(level), set(map(id, namespaces))
    for _ in range(_DEPTH):
        holders, level = level, []
        for name, value in holders:
            if type(value) not in PLAIN and id(value) not in opened:
                opened.add(id(value))
                members = itertools.islice(members_of(value), max(0, _MOST_VARIABLES - len(level)))
                level += [
                    Variable(name + label, member)
                    for label, member in members
                    if not is_proxy(member)
                ]
        found += level
    return found


@functools.lru_cache(maxsize=4096)
def _is_shells(name: Hashable) -> bool:
    return bool(_SHELL_NAMES.fullmatch(str(name)))


def members_of(value: Any) -> Members:
    """The items of a container, and the attributes of what the user has written."""
    if is_a(value, object_graph.CONTAINERS):
        pairs = object_graph.items(value)
        return [(f"[{key!r}]", item) for key, item in pairs if type(key) in PLAIN]
    if is_a(value, FunctionType):
        is_users = not user_code.is_library(value.__code__.co_filename)
        return _dotted(object_graph.closure(value)) if is_users else ()
    attributes = object_graph.attributes(value)
    if is_a(value, ModuleType):
        file = attributes.get("__file__")
        return (
            _dotted(attributes) if isinstance(file, str) and not user_code.is_library(file) else ()
        )
    if "batch_sampler" in attributes and not object_graph.is_users(value):  # A `DataLoader`.
        return [(".dataset", attributes.get("dataset"))]
    is_namespace = is_a(value, SimpleNamespace) or type(value).__name__ == "Namespace"
    return _dotted(attributes) if is_namespace or object_graph.is_users(value) else ()


def _dotted(attributes: Mapping[str, Any]) -> Members:
    return [(f".{name}", value) for name, value in attributes.items() if name[:2] != "__"]


def last_word(name: str) -> str:
    """`rng` for `self.rng`, for `rng[0]` and for `state['rng']`."""
    return str(re.findall(r"[^\W\d]\w*", name)[-1])


def names_since(places: dict[CodeType, int]) -> set[Any]:
    """The names in the code that the script's frames have passed since they stood at `places`."""
    return {
        each.argval
        for frame in user_code.frames()
        for each in _instructions(frame.f_code)
        if places.get(frame.f_code, 0) < each.offset < frame.f_lasti and type(each.argval) is str
    }


class LoopCode:
    """What the code of the script's loop does with its names, as far as its bytecode shows."""

    def __init__(self, frames: list[FrameType]) -> None:
        """The innermost frame stands at the loop's `for`. Functions that the loop names count."""
        body: list[dis.Instruction] = []
        self.targets: set[str] = set()  # The names that any `for` of these frames assigns to.
        for frame in frames:
            self.targets |= _targets(frame.f_code)
        for frame in frames[:1]:
            body += (x for x in _instructions(frame.f_code) if x.offset > frame.f_lasti)
            named = (frame.f_globals.get(x.argval) for x in body if isinstance(x.argval, str))
            for function in [each for each in named if is_a(each, FunctionType)]:
                body += _instructions(function.__code__)  # type: ignore[union-attr]
        # Each `name.method(`, and whether it has arguments.
        self._calls = {
            (name.argval, method.argval, after.opname != "CALL")
            for name, method, after in zip(body, body[1:], body[2:], strict=False)
            if method.opname == "LOAD_ATTR" and isinstance(name.argval, str)
        }

    def passes_to(self, name: str, *methods: str) -> bool:
        """Whether the loop calls one of the variable's methods with an argument."""
        return any((last_word(name), method, True) in self._calls for method in methods)


@functools.lru_cache(maxsize=64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def _targets(code: CodeType) -> set[str]:
    def names(rest: Iterator[dis.Instruction]) -> Iterator[str]:
        for each in itertools.takewhile(lambda x: x.opname.startswith(("STORE", "UNPACK")), rest):
            yield from each.argval if type(each.argval) is tuple else [each.argval]

    every = _instructions(code)
    starts = (number + 1 for number, each in enumerate(every) if each.opname == "FOR_ITER")
    return {name for start in starts for name in names(itertools.islice(every, start, None))}
