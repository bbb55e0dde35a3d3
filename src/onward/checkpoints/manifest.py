"""A checkpoint's `manifest.json`, and the names of checkpoint folders."""

import json
import re
from pathlib import Path
from typing import Any

import xxhash

from onward.errors import CheckpointError, DamageError

FORMAT = 1
NAME = "manifest.json"

Manifest = dict[str, Any]

_BLANK = "0" * 16


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(name: str) -> int | None:
    return int(name[5:]) if re.fullmatch(r"step-[0-9]{8,}", name) else None


def is_file_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*\.safetensors", name))


def steps_in(checkpoints: Path) -> list[int]:
    """The steps of the published checkpoints, from the oldest."""
    found = (step_of(path.name) for path in checkpoints.glob("step-*"))
    return sorted(step for step in found if step is not None)


def encode(manifest: Manifest) -> str:
    """The checksum, which comes first, is of the text with zeros in its place."""
    rest = {key: value for key, value in manifest.items() if key not in ("checksum", "format")}
    text = json.dumps({"checksum": _BLANK, "format": FORMAT, **rest}, indent=1) + "\n"
    return text.replace(_BLANK, xxhash.xxh3_64_hexdigest(text.encode()), 1)


def decode(content: bytes, source: object) -> Manifest:
    try:
        manifest: Manifest = json.loads(content)
        blanked = content.replace(manifest["checksum"].encode(), _BLANK.encode(), 1)
        whole = xxhash.xxh3_64_hexdigest(blanked) == manifest["checksum"]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        whole = False
    if not whole:
        raise DamageError(f"{source} is damaged: its content does not match its checksum.")
    if manifest["format"] > FORMAT:
        raise CheckpointError(
            f"{source} has format {manifest['format']}. Upgrade onward to read it."
        )
    for name in manifest["files"]:
        if not is_file_name(name):
            raise DamageError(f"{source} names {name!r}, which is not a file of its own folder.")
    return manifest


def read(checkpoint: Path) -> Manifest:
    try:
        return decode((checkpoint / NAME).read_bytes(), checkpoint / NAME)
    except FileNotFoundError:
        raise DamageError(f"{checkpoint / NAME} is missing.") from None


def needed_by(manifest: Manifest) -> set[int]:
    """The steps whose checkpoints are kept beside this one, however old they are.

    They are the best, and those that a resume comes by: each earlier loop's last, and its best.
    """
    steps = [phase.get(key) for phase in manifest["phases"][1:] for key in ("start", "best_before")]
    steps.append(manifest["best"] and manifest["best"]["step"])
    return {step for step in steps if step is not None}
