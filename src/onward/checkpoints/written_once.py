"""Writing a tensor that several ranks hold only into the file of the first of them.

Equal tensors are found by their bytes, since no plan guarantees that its replicas are equal.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping

import xxhash

from onward.checkpoints.tensor_file import TensorFile, as_flat_bytes
from onward.dist import collectives

_PROBE = 1 << 12  # In bytes. Most tensors that differ do so here, and need not be hashed whole.
_SMALLEST = 1 << 8  # In bytes. A reference to a smaller tensor would save nothing.

Content = Callable[[], TensorFile]
Place = tuple[str, str]  # A file and a key in it.


def without_replicas(contents: Mapping[str, Content], names: Collection[str]) -> dict[str, Content]:
    """Mark the replicas in this rank's files of the objects with these names. All must call."""
    tensors = {
        (file, key): (dtype, array)
        for file, content in contents.items()
        if file.partition(".")[0] in names
        for key, (dtype, array) in content().tensors.items()
        if array.nbytes >= _SMALLEST
    }

    def alike(places: Collection[Place], most: int | None) -> list[list[Place]]:
        """The sets of all ranks' tensors whose first bytes are equal, in the order of the ranks."""
        digests = {}
        for file, key in places:
            dtype, array = tensors[file, key]
            stem = file.partition(".rank-")[0].removesuffix(".safetensors")
            form = xxhash.xxh3_64_intdigest(repr((stem, key, dtype, array.shape)).encode())
            digests[file, key] = xxhash.xxh3_128_digest(as_flat_bytes(array)[:most], form)
        found: dict[bytes, list[Place]] = {}
        for of_rank in collectives.gather(digests):
            for place, digest in of_rank.items():
                found.setdefault(digest, []).append(place)
        return [each for each in found.values() if each[1:]]

    suspects = [place for places in alike(tensors, _PROBE) for place in places if place in tensors]
    replicas: dict[str, dict[str, str]] = {}
    for (holder, _), *others in alike(suspects, None):
        for file, key in others:
            replicas.setdefault(file, {})[key] = holder
    return {
        file: functools.partial(_marked, content, replicas[file]) if file in replicas else content
        for file, content in contents.items()
    }


def _marked(content: Content, replicas: dict[str, str]) -> TensorFile:
    return dataclasses.replace(content(), replicas=replicas)
