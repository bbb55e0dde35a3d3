"""`save` and `load`: one tree of state in one file."""

import os
from typing import Any

from onward import backends
from onward.checkpoints.tensor_file import TensorFile
from onward.errors import CheckpointError
from onward.files import local, replacing


def save(path: str | os.PathLike[str], state: Any) -> None:
    """Write a tree of tensors, arrays and plain values as one safetensors file.

    The file appears whole or not at all, carries a checksum, and holds no pickle. The ranks do not
    communicate, so call it on one rank only.

    Args:
        path: The file to write. Missing folders are made, and an existing file is replaced.
        state: Tensors, arrays, numbers and text, in any nesting of dicts, lists, tuples and sets.

    Raises:
        CheckpointError: If `state` holds something that would need pickle, if it is sharded over
            the ranks, or if the file cannot be written. An earlier file at `path` is then kept.
        OnwardError: If `path` is a URL.

    Examples:
        >>> import numpy as np
        >>> save("state.safetensors", {"weight": np.ones(2), "epoch": 3})
        >>> load("state.safetensors")
        {'weight': array([1., 1.]), 'epoch': 3}
    """
    if not isinstance(path, str | os.PathLike):
        raise CheckpointError("`save` takes the path first and the state second.")
    target, record = local(path, "save"), TensorFile.of(state, "state")
    if record.is_sharded:
        raise CheckpointError(
            f"The state for {target} is sharded over the ranks, and `save` writes from one rank. "
            "Gather the whole tensors first, or `track` the object in a run."
        )
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as draft:
            record.write(draft)
    except OSError as error:
        raise CheckpointError(
            f"Cannot write {target}: {error}. Any earlier file is kept."
        ) from error


def load(path: str | os.PathLike[str], *, framework: str | None = None) -> Any:
    """Read what `save` wrote, or any safetensors file, after checking it. No code is run.

    No other rank needs to call.

    Args:
        path: The file to read.
        framework: `"torch"`, `"paddle"` or `"numpy"`: what kind of tensors to return. By default it
            is the framework that the script has imported. If it has imported none, tensors become
            NumPy arrays, and bfloat16 becomes float32.

    Returns:
        The saved state, with its tensors in the host's memory. A safetensors file from another
        program gives a flat dict of tensors.

    Raises:
        CheckpointError: If the file is missing, is damaged, or holds only one rank's shards.
        OnwardError: If `path` is a URL, or if `framework` is not installed.

    Examples:
        >>> import numpy as np
        >>> save("counts.safetensors", [np.arange(3), "three"])
        >>> load("counts.safetensors", framework="numpy")
        [array([0, 1, 2]), 'three']
    """
    if framework not in (None, "numpy", *backends.FRAMEWORKS):
        raise CheckpointError(f"`framework` is {framework!r}. Use torch, paddle or numpy.")
    ops = backends.tensors_named(framework) if framework else backends.current_tensors()
    try:
        return TensorFile.read(local(path, "load")).state(ops)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
