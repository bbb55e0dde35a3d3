"""A description of a script's variables that nothing tracks, to compare two attempts by."""

import itertools
import random
import sys
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import xxhash

from onward import backends, user_code
from onward.checkpoints.shards import own_part
from onward.checkpoints.tensor_file import TensorFile
from onward.checkpoints.tracked import Tracked, kind_of, members, weights_of
from onward.data.loader import Loader
from onward.errors import CheckpointError

_DEPTH = 4
_ITEMS = 64
_VALUES = 1 << 16


def survey(frames: list[FrameType], tracked: list[Any]) -> dict[str, tuple[str, str]]:
    """The kind and a checksum of each variable, by a name such as `dataset.rng`."""
    found: dict[str, tuple[str, str]] = {}
    seen = {id(obj) for obj in (*tracked, random.random.__self__, np.random.rand.__self__)}  # type: ignore[attr-defined]
    for kind in ("model", "optimizer", "scheduler", "generator", "object"):
        seen.update(map(id, members(tracked, kind)))
    weights = {id(p) for model in members(tracked, "model") for p in weights_of(model)}
    seen |= weights

    def visit(name: str, value: Any, depth: int) -> None:
        if isinstance(value, bool | int | float):
            found[name] = "number", repr(value)
            return
        if id(value) in seen or depth > _DEPTH or isinstance(value, type | ModuleType | str):
            return
        seen.add(id(value))
        kind = kind_of(value)
        if ops := backends.tensors_of(value):
            flat = ops.to_numpy(own_part(value)).reshape(-1)
            sample = flat[:: len(flat) // _VALUES + 1]
            found[name] = "tensor", xxhash.xxh3_64_hexdigest(sample.tobytes())
        elif isinstance(value, Loader):
            visit(f"{name}.dataset", value.dataset, depth)
            if value.stream is None:  # It has a position if the script iterates it itself.
                found[name] = "object", repr(value.state_dict())
        elif kind == "model" and weights.issuperset(map(id, weights_of(value))):
            return  # A wrapper or a part of a tracked model.
        elif kind != "values":
            try:
                found[name] = kind, TensorFile.of_flat(*Tracked("value", value).flat()).checksum
            except CheckpointError:
                return
        else:
            for label, member in itertools.islice(_members_of(value), _ITEMS):
                visit(name + label, member, depth + 1)

    for frame in frames:
        for name, value in {**frame.f_globals, **frame.f_locals}.items():
            if not name.startswith("__"):
                visit(name, value, 0)
    return found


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
