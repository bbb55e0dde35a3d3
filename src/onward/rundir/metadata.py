"""`run.json`: what a run is, how it stands, and each attempt at it.

The structs here are the stored format. A field that has a default is written only once it is set.
"""

import json
import uuid
from pathlib import Path
from typing import Any, Literal

import msgspec

from onward import files
from onward.checkpoints.manifest import BestScore
from onward.config.settings import Determinism, spelt
from onward.errors import OnwardError
from onward.rundir.finding import Finding
from onward.rundir.identity import Identity, is_difference
from onward.version import FORMAT

NAME = "run.json"
STOP_FILE = "stop"  # `onward stop` makes this file in the run's folder.

Status = Literal["running", "paused", "crashed", "finished", "evaluated"]


class AttemptRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """One launch of the script on a run."""

    started: str
    status: Status
    reason: str | None
    command: list[str]
    cwd: str
    host: str
    ranks: int
    environment: dict[str, Any]  # The versions, hardware and thread count that the bits depend on.
    from_step: int
    seed: int
    changes: list[str]  # What differed from the attempt before, and was accepted.
    submission: str | None  # The scheduler's or launcher's name for the job.
    git_commit: str | None
    parsed: str | bool | None = None  # As in `RunMetadata`, at the time of this attempt.
    ended: str | None = None
    to_step: int | None = None
    verdict: str | None = None  # What came of comparing this attempt with the earlier ones.
    id: str | None = None  # Tells attempts apart in two copies of the run. Format 1 has none.

    def as_killed(self) -> "AttemptRecord":
        """A job that was killed could not record its own end."""
        if self.status != "running":
            return self
        return msgspec.structs.replace(self, status="crashed", reason="killed")


class Branch(msgspec.Struct, frozen=True):
    """A point at which a run took another way than the run whose past it has."""

    kind: Literal["fork", "rewind"]
    step: int
    name: str  # That of the other run. After a rewind, it is the folder that was set aside.
    id: str  # Likewise.
    time: str
    skip: int = 0  # The number of steps whose data is passed over here.

    def described(self) -> str:
        if self.kind == "fork":
            return f"forked from {self.name} at step {self.step}"
        skipped = f", skipping the data of {self.skip} steps" if self.skip else ""
        return f"rewound to step {self.step}{skipped}; what came after is in {self.name}"


class RunMetadata(msgspec.Struct, frozen=True, omit_defaults=True):
    format: int
    id: str
    status: Status
    reason: str | None
    step: int  # Of the latest checkpoint.
    steps: int | None  # The planned total, as of the latest loop.
    identity: Identity
    weights: str | None  # Where the run's first weights came from.
    best: BestScore | None
    latest: dict[str, Any]  # The latest value of each metric.
    references: list[Any]  # The path and the text of each `${...}` in the config.
    code: dict[str, str]  # The checksum of each of the user's modules.
    attempts: list[AttemptRecord]
    removals: list[str] | None = None  # The `~key` overrides that the config has had.
    # If the script changed the config after `parse_args`, the checksum of the changed config.
    parsed: str | bool | None = None
    first_format: int = 1  # The format that the run began with.
    deterministic: Determinism | None = None
    keep: int | None = None
    keep_every: int | None = None
    findings: tuple[Finding, ...] = ()
    branches: tuple[Branch, ...] = ()  # From the oldest.

    @classmethod
    def new(cls, identity: Identity) -> "RunMetadata":
        return cls(
            format=FORMAT,
            id=uuid.uuid4().hex,
            status="running",
            reason=None,
            step=0,
            steps=None,
            identity=identity,
            weights=None,
            best=None,
            latest={},
            references=[],
            code={},
            attempts=[],
            first_format=FORMAT,
        )

    @property
    def identity_has_changed(self) -> bool:
        """Whether the run was ever resumed with another config, seed or weights."""
        return any(is_difference(line) for attempt in self.attempts for line in attempt.changes)

    @property
    def skips(self) -> dict[int, int]:
        """By a step's index, the number of steps' worth of data to pass over before that step.

        A branch leaves behind whatever was decided for the steps after it.
        """
        found: dict[int, int] = {}
        for branch in self.branches:
            found = {step: skip for step, skip in found.items() if step < branch.step}
            found |= {branch.step: branch.skip} if branch.skip else {}
        return found

    def replaces(self, other: "RunMetadata") -> bool:
        """Whether this run is `other`, rewound."""
        return any(each.kind == "rewind" and each.id == other.id for each in self.branches)

    @property
    def is_fork(self) -> bool:
        return any(each.kind == "fork" for each in self.branches)

    def replace(self, **fields: Any) -> "RunMetadata":
        return msgspec.structs.replace(self, **fields)

    def with_attempt(self, attempt: AttemptRecord) -> "RunMetadata":
        attempts = [*(earlier.as_killed() for earlier in self.attempts), attempt]
        return self.replace(format=FORMAT, attempts=attempts, status="running", reason=None)

    def replace_in_attempt(self, **fields: Any) -> "RunMetadata":
        """A copy in which fields of the latest attempt are changed."""
        *earlier, latest = self.attempts
        return self.replace(attempts=[*earlier, msgspec.structs.replace(latest, **fields)])


def decode(content: bytes, source: object) -> RunMetadata:
    """Check and read the file's content. `source` names the file in errors."""
    try:
        fields = json.loads(content)
        if fields["format"] > FORMAT:
            raise OnwardError(f"{source} has format {fields['format']}. Upgrade onward to read it.")
        return msgspec.convert(fields, RunMetadata)
    except (ValueError, KeyError, TypeError, msgspec.ValidationError):
        raise OnwardError(
            f"{source} is damaged. Put back a copy, or start again with {spelt('fresh')}."
        ) from None


def read(folder: Path) -> RunMetadata | None:
    """The metadata of the run in `folder`, or None if there is no run."""
    try:
        return decode((folder / NAME).read_bytes(), folder / NAME)
    except (FileNotFoundError, NotADirectoryError):
        return None


def encode(metadata: RunMetadata) -> str:
    return json.dumps(msgspec.to_builtins(metadata), indent=1) + "\n"


def write(folder: Path, metadata: RunMetadata) -> None:
    files.write_text(folder / NAME, encode(metadata))


def continuation(command: list[str]) -> list[str]:
    """The command without `--fresh` and `--stop-at`, which would keep it from continuing a run."""
    with_value = ("--stop-at", "--stop_at")
    one_off = ("--fresh", *with_value, "onward.fresh", "onward.stop_at")
    return [
        word
        for before, word in zip(["", *command], command, strict=False)
        if word.partition("=")[0] not in one_off and before not in with_value
    ]
