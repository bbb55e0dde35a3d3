"""The backend for PaddlePaddle."""

from onward.backends.paddle import data, group, tensors, training
from onward.backends.protocol import Backend

BACKEND = Backend(tensors, training, data, group)
