"""Reading the frameworks' own weight files.

A file that would run code when it is loaded raises UnpicklingError instead.
"""

import argparse
import collections
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from onward import backends


def read_torch(path: Path) -> Any:
    """Read a file that `torch.save` wrote, onto the CPU."""
    backends.named("torch")  # If torch is missing, this says what to install.
    import torch

    # A mapped file is shared by a machine's ranks. Files from before torch 1.6 cannot be mapped.
    can_map = zipfile.is_zipfile(path)
    with torch.serialization.safe_globals([argparse.Namespace]):  # Often saved beside weights.
        return torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)


def read_paddle(path: Path) -> Any:
    """Read a file that `paddle.save` wrote. It holds NumPy arrays, so Paddle is not needed."""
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
