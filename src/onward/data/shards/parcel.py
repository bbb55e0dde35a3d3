"""`Parcel`: an object on its way from a worker, with its large arrays in shared memory."""

import mmap
import os
import pickle
import tempfile
from multiprocessing import reduction
from typing import IO, Any

from onward.backends.protocol import Array
from onward.dist import collectives

_SHARED_FROM = 1 << 20  # In bytes. Less is quicker to send through a pipe.
_ALIGNMENT = 64


def _nameless_file() -> IO[bytes]:
    """It goes when its last user ends. In a container, `/dev/shm` may be too small for it."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("onward"), "r+b")
    return tempfile.TemporaryFile()


class Parcel:
    """`multiprocessing` alone would send each of torch's tensors through a file of its own."""

    def __init__(self, value: Any) -> None:
        self._pickle = collectives.pickled(value, buffers := list[Array]()).getvalue()
        self._buffers, self._file, self._places = buffers, None, list[slice]()
        if os.name == "posix" and sum(map(len, buffers)) >= _SHARED_FROM:
            with _nameless_file() as file:
                for buffer in buffers:
                    start = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
                    self._places.append(slice(start, start + file.write(buffer.data)))
                file.flush()
                self._buffers, self._file = [], reduction.DupFd(file.fileno())

    def open(self) -> Any:
        """Call it once, while the worker lives."""
        if self._file is None:
            return pickle.loads(self._pickle, buffers=[each.data for each in self._buffers])
        with open(self._file.detach(), "r+b") as file:
            shared = memoryview(mmap.mmap(file.fileno(), 0))
        return pickle.loads(self._pickle, buffers=[shared[place] for place in self._places])
