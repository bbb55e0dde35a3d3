"""The only framework imports. A backend is loaded when its framework is first needed."""

import functools
import importlib
import importlib.util
import os
import sys
from typing import Any

from onward import active_run
from onward.backends import arrays
from onward.backends.protocol import Backend, Tensors
from onward.errors import OnwardError

FRAMEWORKS = ("torch", "paddle")


@functools.cache
def named(name: str) -> Backend:
    """The backend of a framework, which is imported if need be."""
    if not installed(name):
        raise OnwardError(f"This needs {name}. Install it, or onward's `{name}` extra.")
    backend: Backend = importlib.import_module(f"onward.backends.{name}").BACKEND
    return backend


def installed(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def imported() -> list[Backend]:
    """The backends of the frameworks that the script has imported."""
    return [named(name) for name in FRAMEWORKS if sys.modules.get(name)]


def current() -> Backend | None:
    """The framework in use: the chosen one, or else the one that the script imported first."""
    name = active_run.get().framework or os.environ.get("ONWARD_FRAMEWORK")
    if name:
        return named(name) if name in FRAMEWORKS else None
    found = imported()
    if len(found) > 1:
        return named(next(name for name in list(sys.modules) if name in FRAMEWORKS))
    return found[0] if found else None


def tensors_named(name: str) -> Tensors:
    return arrays if name == arrays.NAME else named(name).tensors


def current_tensors() -> Tensors:
    return backend.tensors if (backend := current()) else arrays


_BY_TYPE: dict[type, Tensors | None] = {}


def tensors_of(value: Any) -> Tensors | None:
    """The operations for a tensor or a NumPy array. None for anything else."""
    kind = type(value)
    if kind not in _BY_TYPE:
        candidates: list[Tensors] = [arrays, *(backend.tensors for backend in imported())]
        _BY_TYPE[kind] = next((ops for ops in candidates if ops.is_tensor(value)), None)
    return _BY_TYPE[kind]


def owner_of(obj: Any) -> Backend | None:
    """The backend whose model, optimizer, scheduler or generator this is."""
    return next((backend for backend in imported() if backend.training.kind(obj)), None)


def owner_of_model(model: Any, taker: str) -> Backend:
    backend = owner_of(model)
    if backend is None or backend.training.kind(model) != "model":
        raise OnwardError(
            f"`{taker}` takes a torch.nn.Module or a paddle.nn.Layer, not {type(model).__name__}."
        )
    return backend
