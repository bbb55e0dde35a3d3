"""The backend for PyTorch."""

from onward.backends.protocol import Backend
from onward.backends.torch import data, group, tensors, training

BACKEND = Backend(tensors, training, data, group)
