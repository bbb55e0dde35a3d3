"""A model's trained weights alone, and PEFT's form of them."""

import contextlib
import json
from collections.abc import Iterable
from typing import Any

from onward.checkpoints.manifest import Manifest
from onward.checkpoints.modes import always_frozen

_PREFIX = "base_model.model."  # PEFT's files have it, even for a model that was not wrapped.


def configs_of(model: Any) -> dict[str, Any]:
    """The config of each of a model's PEFT adapters, as JSON has it."""

    def plain(value: Any) -> Any:
        return sorted(value) if isinstance(value, set) else str(value)

    with contextlib.suppress(Exception):  # No odd attribute may cost a save.
        for _ in range(2):  # Through DDP and `torch.compile`.
            model = model if hasattr(model, "peft_config") else model.module
        configs = {name: config.to_dict() for name, config in model.peft_config.items()}
        return dict(json.loads(json.dumps(configs, default=plain)))
    return {}


def frozen_throughout(name: str, manifests: Iterable[Manifest]) -> set[str]:
    """The parameters of a tracked model that were frozen in the loop of each of the manifests."""
    frozen = [always_frozen(each.modes.get(name)) for each in manifests if name in each.kinds]
    return set.intersection(*frozen) if frozen else set()


def in_form_of_peft(tensors: dict[str, Any], parameters: set[str], adapter: str) -> dict[str, Any]:
    """The `parameters` and the adapter's buffers, under keys without the adapter's name."""
    found = {}
    for key, tensor in tensors.items():
        inner = f"{key}.".replace(f".modules_to_save.{adapter}.", ".").replace(f".{adapter}.", ".")
        if inner != f"{key}." or key in parameters:
            inner = inner[:-1].replace("lora_magnitude_vector.weight", "lora_magnitude_vector")
            found[inner if inner.startswith(_PREFIX) else _PREFIX + inner] = tensor
    return found
