"""What `onward` needs from a framework.

A backend has one module for each protocol: `torch/tensors.py` meets `Tensors`, and so on. The tests
in `tests/backends/` hold every backend to the promises in these docstrings.
"""

import dataclasses

from onward.backends.protocol.data import Data, LoaderParts
from onward.backends.protocol.devices import Devices
from onward.backends.protocol.group import Group, KeyValueStore
from onward.backends.protocol.meshes import Meshes, Subgroup
from onward.backends.protocol.sync import Reducer, Sync, Wrapper
from onward.backends.protocol.tensors import Array, Region, Shard, Tensor, Tensors, Terms
from onward.backends.protocol.training import Kind, Training

__all__ = [
    "Array",
    "Backend",
    "Data",
    "Devices",
    "Group",
    "KeyValueStore",
    "Kind",
    "LoaderParts",
    "Meshes",
    "Reducer",
    "Region",
    "Shard",
    "Subgroup",
    "Sync",
    "Tensor",
    "Tensors",
    "Terms",
    "Training",
    "Wrapper",
]


@dataclasses.dataclass(frozen=True)
class Backend:
    """One framework's modules."""

    tensors: Tensors
    devices: Devices
    training: Training
    sync: Sync
    data: Data
    group: Group
    meshes: Meshes | None = None

    @property
    def name(self) -> str:
        """The name of the framework: "torch" or "paddle"."""
        return self.tensors.NAME
