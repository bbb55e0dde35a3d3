"""Reading the frameworks' own weight files. Each raises UnpicklingError rather than run code."""

import argparse
import collections
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from onward import backends


def read_torch(path: Path) -> Any:
    backends.named("torch")  # Says what to install.
    import torch

    with torch.serialization.safe_globals([argparse.Namespace]):  # Often saved beside weights.
        return torch.load(path, map_location="cpu", weights_only=True)


def read_paddle(path: Path) -> Any:
    """Needs no Paddle, whose files hold NumPy arrays."""
    with path.open("rb") as file:
        return _ArraysOnly(file).load()


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        array = np.zeros(1)
        allowed = {
            "ndarray": np.ndarray,
            "dtype": np.dtype,
            "_reconstruct": array.__reduce_ex__(2)[0],
            "_frombuffer": array.__reduce_ex__(5)[0],
        }
        if module.partition(".")[0] == "numpy" and name in allowed:
            return allowed[name]
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("_codecs", "encode"):  # How protocol 2 spells bytes.
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"{module}.{name}")
