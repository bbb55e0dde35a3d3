"""The backend for PyTorch."""

from onward.backends.protocol import Backend
from onward.backends.torch import data, devices, group, meshes, sync, tensors, training

BACKEND = Backend(tensors, devices, training, sync, data, group, meshes)
