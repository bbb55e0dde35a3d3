"""`save` and `load`: one tree of state in one file."""

import os
from typing import Any

from onward import backends
from onward.checkpoints.tensor_file import TensorFile
from onward.errors import CheckpointError
from onward.files import local, replacing


def save(path: str | os.PathLike[str], state: Any) -> None:
    """Write a tree of tensors, arrays and plain values as one safetensors file.

    The file appears whole or not at all, carries a checksum, and holds no pickle. It takes no
    exchange between ranks, so call it on one.
    """
    if not isinstance(path, str | os.PathLike):
        raise CheckpointError("`save` takes the path first and the state second.")
    target, record = local(path, "save"), TensorFile.of(state, "state")
    if record.is_sharded:
        raise CheckpointError(
            "This state is sharded over the ranks. Gather it, or `track` it in a run."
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

    Tensors come to the host, in the `framework` (`"torch"`, `"paddle"` or `"numpy"`) that the
    script has imported. With none they are arrays, and bfloat16 becomes float32.
    """
    if framework not in (None, "numpy", *backends.FRAMEWORKS):
        raise CheckpointError(f"`framework` is {framework!r}. It takes torch, paddle or numpy.")
    ops = backends.tensors_named(framework) if framework else backends.current_tensors()
    try:
        return TensorFile.read(local(path, "load")).state(ops)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
