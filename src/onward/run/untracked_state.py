"""A description of a script's variables that nothing tracks, to compare two attempts by."""

import contextlib
import itertools
import random
import sys
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import xxhash

from onward import backends, user_code
from onward.checkpoints.kinds import kind_of, members, weights_of
from onward.checkpoints.shards import local_shard
from onward.checkpoints.tensor_file import TensorFile
from onward.checkpoints.tracked import Tracked
from onward.data.loader import Loader, reader_of
from onward.errors import CheckpointError

_DEPTH = 4
_ITEMS = 64
_VALUES = 1 << 16


def survey(frames: list[FrameType], tracked: list[Any]) -> dict[str, tuple[str, str]]:
    """The kind and a checksum of each untracked variable, by a name such as `dataset.rng`."""
    surveyor = _Surveyor(tracked)
    for frame in frames:
        for name, value in {**frame.f_globals, **frame.f_locals}.items():
            if not name.startswith("__"):
                surveyor.visit(name, value, 0)
    return surveyor.found


class _Surveyor:
    def __init__(self, tracked: list[Any]) -> None:
        self.found: dict[str, tuple[str, str]] = {}
        self._weights = {id(p) for model in members(tracked, "model") for p in weights_of(model)}
        global_generators = random.random.__self__, np.random.rand.__self__  # type: ignore[attr-defined]
        self._seen = {*map(id, tracked), *map(id, global_generators), *self._weights}
        for kind in ("model", "optimizer", "scheduler", "generator", "object"):
            self._seen.update(map(id, members(tracked, kind)))

    def visit(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, bool | int | float):
            self.found[name] = "number", repr(value)
            return
        if id(value) in self._seen or depth > _DEPTH or isinstance(value, type | ModuleType | str):
            return
        self._seen.add(id(value))
        kind = kind_of(value)
        if ops := backends.tensors_of(value):
            flat = ops.to_numpy(local_shard(value)).reshape(-1)
            sample = flat[:: len(flat) // _VALUES + 1]
            self.found[name] = "tensor", xxhash.xxh3_64_hexdigest(sample.tobytes())
        elif isinstance(value, Loader):
            self.visit(f"{name}.dataset", value.dataset, depth)
            if reader_of(value).stream is None:  # It has a position if the script iterates it.
                self.found[name] = "object", repr(value.state_dict())
        elif kind == "model" and self._weights.issuperset(map(id, weights_of(value))):
            return  # It is a wrapper around a tracked model, or a part of one.
        elif kind != "values":
            with contextlib.suppress(CheckpointError):
                self.found[name] = (
                    kind,
                    TensorFile.of_flat(*Tracked("value", value).flat()).checksum,
                )
        else:
            for label, member in itertools.islice(_members_of(value), _ITEMS):
                self.visit(name + label, member, depth + 1)


def _members_of(value: Any) -> Any:
    if isinstance(value, dict):
        return ((f"[{key!r}]", item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return ((f"[{index}]", item) for index, item in enumerate(value))
    module = sys.modules.get(type(value).__module__)
    if isinstance(value, FunctionType) or user_code.is_onward(
        getattr(module, "__file__", None) or ""
    ):
        return ()
    own = not user_code.is_library(getattr(module, "__file__", None) or "<frozen")
    holds_data = hasattr(value, "__getitem__") or hasattr(value, "__iter__")
    attributes = getattr(value, "__dict__", {}) if own or holds_data else {}
    return ((f".{key}", item) for key, item in attributes.items())
