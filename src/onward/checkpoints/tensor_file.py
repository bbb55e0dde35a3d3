"""One tree of state as one safetensors file, with the tree and a checksum in its metadata."""

import concurrent.futures
import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import xxhash

from onward import backends
from onward.backends.arrays import CARRIERS
from onward.backends.protocol import Array, Tensors
from onward.checkpoints import extents
from onward.checkpoints.extents import HEAD_KEY, LONGEST_HEADER, Extent
from onward.checkpoints.lazy_tensors import Lazy, LazyTensors, entries_of
from onward.checkpoints.manifest import is_file_name
from onward.checkpoints.tree import flatten, unflatten
from onward.errors import CheckpointError, DamageError

FORMAT = 1
_FORMAT_WITH_SHARED = 2  # Of a file that refers to shared files, or to other ranks'.

_TREE_KEY = "onward.tree"  # In the file's metadata.

# From safetensors' names for types to NumPy's.
_CODES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_NATIVE = frozenset(_CODES.values())
LONGEST_TREE = LONGEST_HEADER // 2
_PIECE = 1 << 24  # Bytes that are hashed at a time. Stored checksums depend on this.
_THREADS = min(8, os.cpu_count() or 1)


@dataclasses.dataclass(frozen=True)
class TensorFile:
    """State on the host: the tree as JSON, and each tensor's type and values."""

    tree: str
    tensors: Mapping[str, tuple[str, Array]]
    stored_checksum: str | None = None  # From the header, if this was read from an onward file.
    # For each tensor that another rank's file holds under the same key, that file's name.
    replicas: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, state: Any, name: str) -> "TensorFile":
        """The result shares memory with `state` where it can. `name` is for messages."""
        return cls.of_flat(*flatten(state, name))

    @classmethod
    def of_flat(cls, tree: Any, tensors: dict[str, Any]) -> "TensorFile":
        """The same from a tree and its tensors, as `flatten` gives them."""
        return cls(as_json(tree), {key: _on_host(x) for key, x in tensors.items()})

    @classmethod
    def viewing(cls, tree: Any, tensors: dict[str, Any]) -> "TensorFile":
        """The same, to hash or to check right away. It reads the live tensors one at a time."""
        return cls(as_json(tree), LazyTensors({key: _when_read(x) for key, x in tensors.items()}))

    @functools.cached_property
    def checksum(self) -> str:
        """The checksum that the file was saved with, or else that of the content."""
        if self.stored_checksum is not None:
            return self.stored_checksum
        return _checksum(self.tree, self.tensors)

    @property
    def own_tensors(self) -> Mapping[str, tuple[str, Array]]:
        """Those that are not `replicas`."""
        every = entries_of(self.tensors).items()
        return LazyTensors({key: each for key, each in every if key not in self.replicas})

    def dtype_of(self, key: str) -> str:
        """Of a stored tensor, which is not read for that."""
        return entries_of(self.tensors)[key][0]

    def shape_of(self, key: str) -> tuple[int, ...]:
        entry = entries_of(self.tensors)[key]
        return tuple(entry.shape if isinstance(entry, Lazy) else entry[1].shape)

    def own_checksum(self) -> str:
        """A file with replicas is verified by this, so that no byte is hashed for two files."""
        listed = [(k, f, self.dtype_of(k), self.shape_of(k)) for k, f in self.replicas.items()]
        return _checksum(self.tree + json.dumps(listed), self.own_tensors)

    @property
    def is_sharded(self) -> bool:
        return has_shards(self.tree)

    def state(self, ops: Tensors, *, copy: bool = True, device: Any = None) -> Any:
        """The tree as Python values. Tensors saved from a device go to `device`, if given."""
        return unflatten(json.loads(self.tree), lambda node: self.leaf(node, ops, copy, device))

    def leaf(self, node: dict[str, Any], ops: Tensors, copy: bool, device: Any) -> Any:
        """The tensor or the array that one node of the tree stands for."""
        if "offset" in node:
            raise CheckpointError(
                "This file holds only one rank's shards. To get the whole tensors, read its "
                "checkpoint with `onward.open_run(...).load(...)`."
            )
        maker = backends.arrays if "array" in node else ops
        dtype, array = self.tensors[node["array" if "array" in node else "tensor"]]
        if "device" in node and device is not None:
            return maker.copy_to(maker.from_numpy(array, dtype), device)
        return maker.from_numpy(array.copy() if copy else array, dtype)

    def write(
        self,
        path: Path,
        metadata: dict[str, str] | None = None,
        shared: Mapping[str, list[Extent]] | None = None,
    ) -> None:
        """Write the file. The caller has to sync it, and to make the write atomic.

        If `metadata` is given, it is written instead of the tree and the checksum. Of a tensor in
        `shared`, only the extents that name no shared file are written.
        """
        specs, as_bytes, referring, alive = {}, {}, {}, []
        for key, (dtype, array) in self.own_tensors.items():
            if shared and key in shared:
                rest, stored = _unshared(as_flat_bytes(array), shared[key])
                referring[key], dtype, array = (dtype, array.shape, stored), "uint8", rest
                if not len(rest):
                    continue
            elif dtype not in _NATIVE:  # safetensors lacks complex128, text and dates, for example.
                as_bytes[key] = dtype, array.shape
                dtype, array = "uint8", as_flat_bytes(array)
            alive.append(array)
            specs[key] = safetensors.TensorSpec(
                dtype=dtype, shape=array.shape, data_ptr=array.ctypes.data, data_len=array.nbytes
            )
        fields = {"format": FORMAT, "checksum": self.checksum, "types": as_bytes}
        if referring:
            fields |= {"format": _FORMAT_WITH_SHARED, "shared": referring}
        if self.replicas:
            others = {k: (f, self.dtype_of(k), self.shape_of(k)) for k, f in self.replicas.items()}
            fields |= {
                "format": _FORMAT_WITH_SHARED,
                "replicas": others,
                "own": self.own_checksum(),
            }
        head = json.dumps(fields)
        if len(self.tree) > LONGEST_TREE:
            raise CheckpointError(
                f"The state for {path.name} has over 50 MB of plain values, too much for a "
                "safetensors header. Keep long lists as arrays or tensors."
            )
        path.touch()
        mode = path.stat().st_mode  # This follows the umask. safetensors would leave 0600.
        try:
            safetensors.serialize_file(
                specs, path, metadata or {HEAD_KEY: head, _TREE_KEY: self.tree}
            )
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None
        path.chmod(mode)

    @classmethod
    def read(cls, path: Path, *, verify: bool = True) -> "TensorFile":
        """The tensors are views of the mapped file. Another program's file gives a flat dict."""
        with path.open("rb") as file:
            content = extents.map_file(file)
        return cls.mapped(content, path, functools.partial(extents.map_beside, path), verify=verify)

    @classmethod
    def mapped(
        cls, content: Any, path: Path, shared: Callable[[str], Any], *, verify: bool
    ) -> "TensorFile":
        """The same for a file's content. `shared(name)` gives that of a file that it refers to."""
        try:
            record, head = _parse(content, shared)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DamageError(
                f"{path} is damaged, cut short, or not a safetensors file ({type(error).__name__})."
            ) from None
        if not verify or record.stored_checksum is None:
            return record
        if record.replicas:
            is_whole = record.own_checksum() == head.get("own")
        else:
            is_whole = _checksum(record.tree, record.tensors) == record.stored_checksum
        if not is_whole:
            which = " or a shared file that it refers to" * ("shared" in head)
            raise DamageError(f"{path}{which} is damaged: its content does not match its checksum.")
        return record


def has_shards(tree: str) -> bool:
    """Whether a tree, given as compact JSON, has a node for a shard."""
    return '","offset":[' in tree  # A saved string cannot match, because its quotes are escaped.


def as_json(tree: Any) -> str:
    return json.dumps(tree, separators=(",", ":"))


def _on_host(tensor: Any) -> tuple[str, Array]:
    """A tensor's type, and its values as a file holds them. They are copied only if need be."""
    ops: Any = backends.tensors_of(tensor)
    array = ops.to_numpy(tensor)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    dtype = backends.arrays.dtype(array) if ops is backends.arrays else ops.dtype(tensor)
    return dtype, array if array.flags.c_contiguous else array.copy(order="C")


def _when_read(tensor: Any) -> Lazy:
    """A live tensor, which leaves its device only when it is read."""
    return Lazy("", tuple(tensor.shape), functools.partial(_on_host, tensor))


def checksum_of(tree: Any, tensors: dict[str, Any]) -> str:
    """The checksum that `TensorFile.of_flat` would give, without a copy of the whole state."""
    return TensorFile.viewing(tree, tensors).checksum


def _checksum(tree: str, tensors: Mapping[str, tuple[str, Array]]) -> str:
    """A hash of the tree, and of each tensor's name, type, shape and bytes.

    Tensors are read only until each thread has a piece to hash, since reading may copy them.
    """
    layout, digests, waiting, size = [], [], [], 0
    for key in sorted(tensors):
        dtype, array = tensors[key]
        layout.append((key, dtype, array.shape))
        waiting.append(as_flat_bytes(array))
        size += array.nbytes
        if size >= _PIECE * _THREADS:
            digests.append(_shared_out(waiting))
            waiting, size = [], 0
    head = (tree + json.dumps(layout)).encode()
    return xxhash.xxh3_64_hexdigest(b"".join((head, *digests, _shared_out(waiting))))


def _shared_out(flats: list[Any]) -> bytes:
    """The digests of all pieces. Each is hashed alone, so the number of threads does not matter."""
    pieces = [flat[at : at + _PIECE] for flat in flats for at in range(0, len(flat), _PIECE)]
    shares = min(_THREADS, sum(map(len, pieces)) // _PIECE + 1)
    if shares == 1:
        return _digests(pieces)
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:  # xxhash releases the GIL.
        ends = [len(pieces) * share // shares for share in range(shares + 1)]
        rest = [pool.submit(_digests, pieces[a:b]) for a, b in itertools.pairwise(ends[1:])]
        # The calling thread takes the first share.
        return _digests(pieces[: ends[1]]) + b"".join(each.result() for each in rest)


def _digests(pieces: list[Any]) -> bytes:
    return b"".join(map(xxhash.xxh3_64_digest, pieces))


def as_flat_bytes(array: Array) -> Any:
    return array.reshape(-1).view(np.uint8) if array.nbytes else np.empty(0, np.uint8)


def _unshared(flat: Array, pieces: list[Extent]) -> tuple[Array, list[Extent]]:
    """The bytes that no shared file has, and the extents with offsets into those bytes."""
    own, stored, done, size = [flat[:0]], [], 0, 0
    for extent in pieces:
        stored.append(extent if extent.file else extent._replace(offset=size))
        if not extent.file:
            own.append(flat[done : done + extent.length])
            size += extent.length
        done += extent.length
    return own[1] if len(own) == 2 else np.concatenate(own), stored


def _parse(content: Any, content_of: Callable[[str], Any]) -> tuple[TensorFile, Any]:
    """The file and its head. safetensors' readers copy each tensor, and lack bfloat16 for NumPy."""
    header, metadata, start = extents.header_of(content)
    ours = HEAD_KEY in metadata or _TREE_KEY in metadata
    head: Any = json.loads(metadata[HEAD_KEY]) if ours else {"format": FORMAT, "types": {}}
    if head["format"] not in (FORMAT, _FORMAT_WITH_SHARED):
        raise DamageError(
            f"A tensor file has format {head['format']}, and this version of onward reads up to "
            f"{_FORMAT_WITH_SHARED}. The file is damaged, or it needs a newer onward."
        )
    tensors, total = dict[str, Any](), 0
    for key, entry in header.items():
        dtype, shape = head["types"].get(key) or (_CODES[entry["dtype"]], entry["shape"])
        first, last = entry["data_offsets"]
        flat = np.frombuffer(content, np.uint8, last - first, start + first)
        # NumPy refuses to view bytes as objects, so a file cannot smuggle in pointers.
        tensors[key] = dtype, flat.view(CARRIERS.get(dtype, dtype)).reshape(shape)
        total += last - first
    if start + total != len(content):
        raise ValueError
    if not ours:
        return TensorFile(
            json.dumps({"dict": [[k, {"tensor": k}] for k in tensors]}), tensors
        ), head
    if shared := head.get("shared"):
        tensors |= extents.in_pieces(shared, content, content_of)
    replicas = head.get("replicas", {})
    tensors |= _in_other_files(replicas, content_of)
    holders = {key: file for key, (file, _, _) in replicas.items()}
    every = LazyTensors(tensors) if shared or replicas else tensors
    return TensorFile(metadata[_TREE_KEY], every, head["checksum"], holders), head


def _in_other_files(replicas: dict[str, Any], content_of: Callable[[str], Any]) -> dict[str, Lazy]:
    if not all(is_file_name(file) for file, _, _ in replicas.values()):
        raise ValueError

    @functools.cache
    def holder(file: str) -> Mapping[str, tuple[str, Array]]:
        return TensorFile.mapped(content_of(file), Path(file), content_of, verify=False).own_tensors

    def read(file: str, key: str) -> tuple[str, Array]:
        if key not in holder(file):
            raise DamageError(f"{file} lacks `{key}`, for which another file refers to it.")
        return holder(file)[key]

    return {
        key: Lazy(dtype, tuple(shape), functools.partial(read, file, key))
        for key, (file, dtype, shape) in replicas.items()
    }
