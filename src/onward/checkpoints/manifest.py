"""A checkpoint's `manifest.json`, and the names of checkpoint folders.

The structs here are the stored format: their fields are written in the order in which they are
declared, under the `name` of a field if it has one.
"""

import json
import re
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from onward.errors import CheckpointError, DamageError
from onward.version import FORMAT

NAME = "manifest.json"

ENDLESS = 2**53  # The `total` of a loop whose number of steps is not known yet.

_BLANK_CHECKSUM = "0" * 16


class EpochPosition(msgspec.Struct, frozen=True):
    """How far a call of `run.epochs` has come."""

    total: int  # The number of epochs that the run will have finished when the loop is done.
    done: int  # The number that it has finished, which is also the number of the current epoch.
    start: int  # The steps that were finished when the current epoch began.
    passes: list[int] = []  # The same for each pass that has begun in it. Empty between epochs.
    has_start: bool = False  # Whether step `start` was saved, for a resume to begin the epoch on.
    ranks_are_fixed: bool = False  # As they are once the script's own `DataLoader` has been read.
    data: dict[str, list[Any]] = {}  # Of each loader that was trained on, by its variable's name.


class LoopPlan(msgspec.Struct, frozen=True):
    """The steps and the data of one call of `run.steps`. Steps count on through a run's loops."""

    start: int  # The number of steps that the earlier loops took.
    total: int  # The number of steps that the run will have taken when this loop is done.
    first_epoch: int
    data: dict[str, Any]  # The properties of the loader that decide which samples a step holds.
    fingerprint: list[Any] = msgspec.field(name="sketch")  # Of the dataset.
    offset: int  # A step's index plus this is the number of its batch in the loader's order.
    per_epoch: int  # The steps in an epoch at the first batch size, or 0 if the data has no epochs.
    micro_batches: list[int]  # The size of each, over all ranks.
    end: int | None = None  # The step at which the loop ended, which a `break` makes early.
    best_before: int | None = None  # The step that had the best score when the loop began.
    epochs: EpochPosition | msgspec.UnsetType = msgspec.UNSET  # Only `run.epochs` has it.
    # Where the data stands, in samples: see `data/timeline.py`. `run.steps` has one, under "", and
    # `run.epochs` has one for each `Loader`. Format 1 has none.
    anchors: dict[str, dict[str, Any]] = {}

    @property
    def is_within_epoch(self) -> bool:
        return bool(self.epochs and self.epochs.passes)

    @property
    def is_within_first_epoch(self) -> bool:
        """That epoch needs no checkpoint to begin on, since the script builds its state."""
        return bool(self.epochs and self.epochs.passes and self.epochs.done == self.first_epoch)


class BestScore(msgspec.Struct, frozen=True):
    rule: tuple[str, str]  # "min" or "max", and the name of a logged value.
    step: int
    value: int | bool | float | str  # JSON has no infinities, so those are text.


class MetricsPosition(msgspec.Struct, frozen=True):
    """How far `metrics.jsonl` had come. A resume cuts the file back to here."""

    size: int = msgspec.field(name="bytes")
    # The latest step in the file under "step", and the `repr` of each value of that step.
    last_step: dict[str, Any] = msgspec.field(name="last")
    latest: dict[str, Any]  # The latest value of each name.


class FileEntry(msgspec.Struct, frozen=True):
    size: int = msgspec.field(name="bytes")
    checksum: str


class LastStep(msgspec.Struct, frozen=True):
    """Digests of the last step's data, which a resume loads again. See `run/checks/digests.py`."""

    step: int
    loop: int
    conditions: int
    samples: int
    batch: int


class ForChecks(msgspec.Struct, frozen=True):
    """What the checks of a resume need to know of the attempt that wrote the checkpoint."""

    attempt: int  # Its number, from 1.
    last: LastStep | None
    contents: list[tuple[str, str]]  # Of the dataset, when the loop began and at the checkpoint.
    data_is_fixed: bool  # False if the script has changed the dataset in the loop.
    counters: dict[str, str]  # The untracked variables that have changed, and their values.
    passes: dict[str, int]  # The next epoch of each untracked `Loader`, by its variable's name.
    gathers: bool  # Whether the loss depends on a collective of the script's.
    # Whether a script on a mesh has not called `step.backward`, as with a pipeline's schedule.
    has_plain_backward: bool = False


class SavedPosition(msgspec.Struct, frozen=True):
    """The part of a manifest that says where the run was. The rest is about the tracked state."""

    step: int
    loops: list[LoopPlan]
    stopped: str | None
    results: dict[str, str]
    metrics: MetricsPosition
    checks: ForChecks


class Stages(msgspec.Struct, frozen=True):
    """Which ranks held the same part of an object. See `stages.py`."""

    of_ranks: list[int]  # The number of each rank's stage.
    # For each stage, the keys of a model, or the names of an optimizer's parameters.
    names: list[list[str | None]]


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    step: int
    time: str
    ranks: int
    kinds: dict[str, str] = msgspec.field(name="objects")  # Of each tracked object, by name.
    best: BestScore | None
    loops: list[LoopPlan] = msgspec.field(name="phases")
    stopped: str | None  # The reason given to `run.stop`.
    results: dict[str, str]  # The means of each evaluation outside a loop, as JSON.
    metrics: MetricsPosition
    checks: ForChecks | None = None  # Format 1 has none.
    modes: dict[str, Any] = {}  # See `modes.py`.
    groups: dict[str, Any] = {}  # See `groups.py`.
    # For each object, the keys of the weights that must stay finite.
    finite_weights: dict[str, list[str]] = msgspec.field(name="watched")
    files: dict[str, FileEntry]
    # The kind of each object that `run.save()` has stored after the last step. See `final.py`.
    final: dict[str, str] | msgspec.UnsetType = msgspec.UNSET
    # Set if the next checkpoint is to replace this one: the time, in seconds since 1970, of the
    # last checkpoint that was not like that. See `retention.py`.
    interim_since: float | msgspec.UnsetType = msgspec.UNSET
    kept: bool | msgspec.UnsetType = msgspec.UNSET  # Set if rotation is to leave it alone.
    # PEFT's config of each adapter, by the names of the model and of the adapter.
    adapters: dict[str, dict[str, Any]] | msgspec.UnsetType = msgspec.UNSET
    mesh: dict[str, int] | msgspec.UnsetType = msgspec.UNSET  # The axes given to `run.mesh`.
    data_ranks: list[int] | msgspec.UnsetType = msgspec.UNSET  # Of each rank, if it had peers.
    stages: dict[str, Stages] | msgspec.UnsetType = msgspec.UNSET  # By the object's name.
    from_config: dict[str, dict[str, int | float]] = {}  # See `from_config.py`.

    @property
    def data_rank_of_each(self) -> tuple[int, ...]:
        return tuple(self.data_ranks or range(self.ranks))

    @property
    def data_size(self) -> int:
        """The number of ways in which a batch was shared out."""
        return self.data_rank_of_each[-1] + 1

    @property
    def is_interim(self) -> bool:
        return self.interim_since is not msgspec.UNSET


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
    """The file's text. It begins with a checksum of the text as it is with zeros in that field."""
    fields = {"checksum": _BLANK_CHECKSUM, "format": FORMAT, **msgspec.to_builtins(manifest)}
    text = json.dumps(fields, indent=1) + "\n"
    return text.replace(_BLANK_CHECKSUM, xxhash.xxh3_64_hexdigest(text.encode()), 1)


def decode(content: bytes, source: object) -> Manifest:
    """Check and read the file's content. `source` names the file in errors."""
    try:
        fields = json.loads(content)
        blanked = content.replace(fields["checksum"].encode(), _BLANK_CHECKSUM.encode(), 1)
        is_whole = xxhash.xxh3_64_hexdigest(blanked) == fields["checksum"]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        is_whole = False
    if not is_whole:
        raise DamageError(f"{source} is damaged: its content does not match its checksum.")
    if fields["format"] > FORMAT:
        raise CheckpointError(f"{source} has format {fields['format']}. Upgrade onward to read it.")
    try:
        manifest = msgspec.convert(fields, Manifest)
    except msgspec.ValidationError as error:
        raise DamageError(f"{source} is damaged: {error}.") from None
    for name in manifest.files:
        if not is_file_name(name):
            raise DamageError(f"{source} names {name!r}, which is not a file of its own folder.")
    return manifest


def read(checkpoint: Path) -> Manifest:
    try:
        return decode((checkpoint / NAME).read_bytes(), checkpoint / NAME)
    except FileNotFoundError:
        raise DamageError(f"{checkpoint / NAME} is missing.") from None
