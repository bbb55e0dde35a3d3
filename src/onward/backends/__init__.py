"""The only code that imports a framework. Each backend is loaded when it is first needed."""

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
    """Whether a framework could be imported. This does not import it."""
    return importlib.util.find_spec(name) is not None


def imported() -> list[Backend]:
    """The backends of the frameworks that the script has imported."""
    return [named(name) for name in FRAMEWORKS if sys.modules.get(name)]


def current() -> Backend | None:
    """The backend in use, or None if there is no framework.

    It is that of the `framework` setting, or else of the framework that the script imported first.
    """
    name = active_run.get().framework or os.environ.get("ONWARD_FRAMEWORK")
    if name:
        return named(name) if name in FRAMEWORKS else None
    found = imported()
    if len(found) > 1:
        return named(next(name for name in list(sys.modules) if name in FRAMEWORKS))
    if found:
        return found[0]
    pending = getattr(sys, "lazy_modules", ())  # Python 3.15's `lazy import`.
    return next((named(name) for name in FRAMEWORKS if name in pending and installed(name)), None)


def tensors_named(name: str) -> Tensors:
    """The tensor operations of "torch", "paddle" or "numpy"."""
    return arrays if name == arrays.NAME else named(name).tensors


def current_tensors() -> Tensors:
    """The tensor operations of the framework in use, or else those of NumPy."""
    return backend.tensors if (backend := current()) else arrays


_BY_TYPE: dict[type, Tensors | None] = {}  # The answers of `tensors_of`, which is on hot paths.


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
    """The backend of a model. If it is no model, the error names the function `taker`."""
    backend = owner_of(model)
    if backend is None or backend.training.kind(model) != "model":
        raise OnwardError(
            f"`{taker}` takes a torch.nn.Module or a paddle.nn.Layer, not {type(model).__name__}."
        )
    return backend
