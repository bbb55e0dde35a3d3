"""`Checkpoint`: reading and verifying the files of one saved step.

A tracked object has the file `NAME.safetensors`, and may have others beside it. Wherever a function
here takes an object's name, it also takes what `extras_name` and `scored_name` make of that name.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from onward.checkpoints import extents
from onward.checkpoints import manifest as manifests
from onward.checkpoints.manifest import Manifest, Stages
from onward.checkpoints.tensor_file import TensorFile
from onward.errors import DamageError

_MOST_HELD = 200


def file_name(name: str, rank: int = 0) -> str:
    """The file of a tracked object. Ranks that have no file of their own use rank 0's."""
    return f"{name}.rank-{rank}.safetensors" if rank else f"{name}.safetensors"


def extras_name(name: str) -> str:
    """The name under which an object's extras are saved. See `extras.py`."""
    return f"{name}.extras"


def scored_name(name: str) -> str:
    """The name under which an object is saved as it was when it was scored. See `scored.py`."""
    return f"{name}.scored"


def final_name(name: str) -> str:
    """The name under which an object is saved as it was after the last step. See `final.py`."""
    return f"{name}.final"


def rank_of(file: str) -> int:
    return int(file.partition(".rank-")[2].partition(".")[0] or 0)


class _Files(Sequence[TensorFile]):
    """A file, and others that are opened once anything but the first is asked for."""

    def __init__(self, first: TensorFile, others: Callable[[], list[TensorFile]]) -> None:
        self._first, self._others = first, functools.cache(others)

    def __getitem__(self, index: Any) -> Any:
        return self._first if index == 0 else [self._first, *self._others()][index]

    def __len__(self) -> int:
        return 1 + len(self._others())


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest
    # The content of the files that `held` has mapped.
    contents: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        return cls(path, manifests.read(path))

    def held(self) -> "Checkpoint":
        """The same checkpoint, which can still be read after a live run has deleted it.

        Each mapped file takes a descriptor, so of very many files only the first are held.
        """
        files = list(self.manifest.files)[:_MOST_HELD]
        return dataclasses.replace(self, contents={file: self.content_of(file) for file in files})

    @property
    def step(self) -> int:
        return self.manifest.step

    @property
    def kinds(self) -> dict[str, str]:
        """The kind of each tracked object, by its name."""
        return self.manifest.kinds

    def is_on_this_machine(self) -> bool:
        """Whether this machine has the same checkpoint at the same path as rank 0 has."""
        try:
            return manifests.read(self.path) == self.manifest
        except DamageError:
            return False

    def has(self, name: str) -> bool:
        return file_name(name) in self.manifest.files

    def as_scored(self, name: str) -> str:
        """The name under which the object's state that earned this step's score is saved."""
        return scored_name(name) if self.has(scored_name(name)) else name

    @property
    def result_kinds(self) -> dict[str, str]:
        """`kinds`, with any objects that were saved only after the last step."""
        return self.kinds | (self.manifest.final or {})

    def saved_as(self, name: str, which: int | str | None) -> str:
        """The name of the state that a user means by a step, "best", "last", or by none of them."""
        if self.has(final_name(name)) and (which is None or name not in self.kinds):
            return final_name(name)
        return self.as_scored(name) if which in (None, "best") else name

    def scored_files(self) -> list[str]:
        prefixes = tuple(f"{scored_name(name)}." for name in self.kinds)
        return [file for file in self.manifest.files if file.startswith(prefixes)]

    def has_rank_files(self, name: str) -> bool:
        """Whether any rank other than 0 has a file of its own for an object."""
        return any(file.startswith(f"{name}.rank-") for file in self.manifest.files)

    def file_of(self, name: str, rank: int = 0) -> str:
        of_rank = file_name(name, rank)
        return of_rank if of_rank in self.manifest.files else file_name(name)

    def checksum(self, name: str, rank: int = 0) -> str:
        return self.manifest.files[self.file_of(name, rank)].checksum

    def content_of(self, file: str) -> Any:
        """The bytes of one of its files, mapped."""
        path = self.path / file
        if (expected := self.manifest.files.get(file)) is None:
            raise DamageError(f"{path} is referred to, but is not a file of this checkpoint.")
        content = self.contents[file] if file in self.contents else extents.map_beside(path, file)
        if len(content) != expected.size:
            raise DamageError(
                f"{path} is damaged: it has {len(content)} bytes, not {expected.size}."
            )
        return content

    def shared_by(self, file: str) -> list[str]:
        """The files that a state file refers to: other ranks', and shared ones."""
        holders = set(self.read(file, verify=False).replicas.values())
        every = (
            x
            for each in (file, *holders)
            for x in extents.extents_in(self.content_of(each)).values()
        )
        return sorted(holders | {extent.file for pieces in every for extent in pieces} - {""})

    def read(self, file: str, *, verify: bool = True) -> TensorFile:
        path, expected = self.path / file, self.manifest.files[file]
        content = TensorFile.mapped(self.content_of(file), path, self.content_of, verify=verify)
        if content.checksum != expected.checksum:
            raise DamageError(f"{path} is not the file that was saved: its checksum differs.")
        return content

    def stages_of(self, name: str) -> Stages:
        """A file's name, such as that of scored weights, stands for its object."""
        stages = (self.manifest.stages or {}).get(name.partition(".")[0])
        return stages or Stages([0] * self.manifest.ranks, [[]])

    def files_of(self, name: str, rank: int = 0, *, verify: bool = True) -> Sequence[TensorFile]:
        """A rank's file of an object and, if that is sharded, the others of the rank's stage.

        Without `verify`, those others are opened only if they are used.
        """
        local, stages = self.file_of(name, rank), self.stages_of(name).of_ranks
        first = self.read(local, verify=verify)
        if not first.is_sharded:
            return [first]
        alike = (self.file_of(name, n) for n, stage in enumerate(stages) if stage == stages[rank])
        others = sorted(set(alike) - {local})
        files = _Files(first, lambda: [self.read(file, verify=verify) for file in others])
        return list(files) if verify else files

    def files_by_stage(self, name: str, *, verify: bool = True) -> dict[int, Sequence[TensorFile]]:
        """`files_of` the first rank of each stage, by its number. Equal stages count once."""
        stages, firsts = self.stages_of(name).of_ranks, dict[tuple[str, ...], int]()
        for stage in dict.fromkeys(stages):
            content = {self.checksum(name, n) for n, each in enumerate(stages) if each == stage}
            firsts.setdefault(tuple(sorted(content)), stage)
        return {n: self.files_of(name, stages.index(n), verify=verify) for n in firsts.values()}

    def extras_of(self, name: str) -> TensorFile | None:
        """Rank 0's extras of an object, if any were saved."""
        return self.read(file_name(extras_name(name))) if self.has(extras_name(name)) else None

    def verify(self, files: Iterable[str] | None = None) -> None:
        """By default, all files. A shared file is verified through the files that refer to it."""
        for file in self.manifest.files if files is None else files:
            self.content_of(file) if extents.is_shared(file) else self.read(file)
