"""The backend for PaddlePaddle."""

from onward.backends.paddle import data, devices, group, sync, tensors, training
from onward.backends.protocol import Backend

BACKEND = Backend(tensors, devices, training, sync, data, group)
