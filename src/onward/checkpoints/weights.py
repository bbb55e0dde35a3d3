"""Model weights to start from: those of a run, a checkpoint or a file. Reading runs no code."""

import logging
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onward import backends
from onward.backends import pickles
from onward.backends.protocol import Backend
from onward.checkpoints import shards
from onward.checkpoints.checkpoint import Checkpoint
from onward.checkpoints.restore import mismatches, shape_of
from onward.checkpoints.stages import Saved
from onward.checkpoints.tensor_file import TensorFile
from onward.config.settings import spelt
from onward.dist import collectives, mesh
from onward.errors import CheckpointError, listed

logger = logging.getLogger("onward")

_WRAPPING_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "module")
_WRAPPERS = ("_orig_mod.", "module.", "_layers.")


class Weights:
    """The saved models of a checkpoint, by their tracked names, or the unnamed one of a file."""

    def __init__(self, path: Path, records: dict[str, Saved]) -> None:
        self.path, self._records = path, records
        self._first_shapes: dict[str, Any] | None = None  # Of the first model that was loaded.

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint) -> "Weights":
        names = [name for name, kind in checkpoint.result_kinds.items() if kind == "model"]
        records = {name: Saved.whole(checkpoint, checkpoint.saved_as(name, None)) for name in names}
        return cls(checkpoint.path, records)

    @classmethod
    def of_file(cls, path: Path) -> "Weights":
        if not path.exists():
            raise CheckpointError(
                f"There are no weights at {path}. To continue a run that began from them, "
                f"use {spelt('resume', 'DIR')}."
            )
        return cls(path, {"": Saved([[_read_file(path)]])})

    @property
    def checksum(self) -> str:
        stages = (each for name in sorted(self._records) for each in self._records[name].stages)
        return "+".join(file.checksum for files in stages for file in files)

    @property
    def used(self) -> bool:
        """Whether any model has taken the weights."""
        return self._first_shapes is not None

    def give(self, name: str, model: Any, backend: Backend) -> None:
        """Load the weights that were saved under `name` into `model`.

        If none have that name, the first saved model is used. Those weights go only to the first
        model that asks, and to later ones with the same shapes, such as its EMA copy.
        """
        live = backend.training.state(model)
        shapes = {key: shape_of(value) for key, value in live.items()}
        source = name if name in self._records else next(iter(self._records), None)
        if source is None or (source != name and self._first_shapes not in (None, shapes)):
            logger.warning("%s has no weights for `%s`, which is left unchanged.", self.path, name)
            return
        saved = _unwrapped(
            self._records[source].state(model, "model", backend.tensors, copy=False), live
        )
        fitting = {k: v for k, v in saved.items() if k in live and shape_of(v) == shapes[k]}
        if mesh.current().has_peers:  # The other keys are those of a pipeline's other stages.
            taken = set().union(*collectives.gather(set(live)))
            saved = {key: x for key, x in saved.items() if key in live or key not in taken}
        problems = "; ".join(mismatches(live, saved))
        if not fitting:
            raise CheckpointError(f"Nothing in {self.path} fits `{name}`: {problems}.")
        backend.training.load(model, shards.all_fitted(fitting, live, copy=False))
        self._first_shapes = self._first_shapes or shapes
        logger.info(
            "`%s` took %d of its %d tensors from %s.", name, len(fitting), len(live), self.path
        )
        if problems:
            logger.warning("Keys of `%s` that do not match: %s.", name, problems)


def _unwrapped(saved: Any, live: Mapping[str, Any]) -> dict[str, Any]:
    """The saved weights, without the prefixes that DDP and `torch.compile` add to every key."""
    weights = dict(saved) if isinstance(saved, Mapping) else {}
    for prefix in _WRAPPERS * 2:
        if not any(key in live for key in weights):
            weights = {str(key).removeprefix(prefix): value for key, value in weights.items()}
    return weights


def _read_file(path: Path) -> TensorFile:
    content = _content_of(path)
    # A training script's checkpoint often wraps the weights, as in {"epoch": 3, "model": {...}}.
    while isinstance(content, Mapping) and (
        inner := next((k for k in _WRAPPING_KEYS if isinstance(content.get(k), Mapping)), None)
    ):
        content = content[inner]
    items = content.items() if isinstance(content, Mapping) else ()
    tensors = {str(key): value for key, value in items if backends.tensors_of(value)}
    if not tensors:
        keys = listed(content) if isinstance(content, Mapping) else "no keys"
        raise CheckpointError(
            f"{path} holds no mapping from names to tensors. It has {keys}. "
            "Save the model's `state_dict` in a file of its own."
        )
    if not all(map(shards.is_dense, tensors.values())):
        return TensorFile.of(tensors, path.name)
    record = TensorFile.of_flat({"dict": [[key, {"tensor": key}] for key in tensors]}, tensors)
    if path.suffix.lower() != ".pdparams":
        return record
    retyped = {  # Paddle saves the bits of a bfloat16 tensor as uint16.
        key: ("bfloat16" if dtype == "uint16" else dtype, array)
        for key, (dtype, array) in record.tensors.items()
    }
    return TensorFile(record.tree, retyped)


def _content_of(path: Path) -> Any:
    suffix = path.suffix.lower()
    try:
        if suffix == ".safetensors":
            return TensorFile.read(path).state(backends.current_tensors(), copy=False)
        if suffix == ".pdparams":
            return pickles.read_paddle(path)
        if suffix in (".pt", ".pth", ".bin", ".ckpt", ".tar"):
            return pickles.read_torch(path)
    except (
        pickle.UnpicklingError,
        EOFError,
        RuntimeError,
        ValueError,
        KeyError,
        IndexError,
    ) as error:
        raise CheckpointError(
            f"{path} is damaged, or holds more than tensors and plain values, so reading it could "
            f"run code ({type(error).__name__}). If you trust it, "
            "load it yourself and save its `state_dict`."
        ) from error
    raise CheckpointError(
        f"{path} is not a run, a checkpoint, or a .safetensors, .pt or .pdparams file."
    )
