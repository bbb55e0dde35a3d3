"""`Checkpoint`: reading and verifying the files of one saved step.

A tracked object has the file `NAME.safetensors`, and may have others beside it. Wherever a function
here takes an object's name, it also takes what `extras_name` and `scored_name` make of that name.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onward.checkpoints import extents
from onward.checkpoints import manifest as manifests
from onward.checkpoints.manifest import Manifest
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
        """The shared files that a state file refers to."""
        every = extents.extents_in(self.content_of(file)).values()
        return sorted({extent.file for pieces in every for extent in pieces} - {""})

    def read(self, file: str, *, verify: bool = True) -> TensorFile:
        path, expected = self.path / file, self.manifest.files[file]
        content = TensorFile.mapped(self.content_of(file), path, self.content_of, verify=verify)
        if content.checksum != expected.checksum:
            raise DamageError(f"{path} is not the file that was saved: its checksum differs.")
        return content

    def files_of(self, name: str, rank: int = 0, *, verify: bool = True) -> list[TensorFile]:
        """What one rank needs to restore an object: one file, or all ranks' if it is sharded."""
        local = self.file_of(name, rank)
        first = self.read(local, verify=verify)
        if not first.is_sharded:
            return [first]
        of_ranks = (file for file in self.manifest.files if file.startswith(f"{name}.rank-"))
        others = {file_name(name), *of_ranks} - {local}
        return [first, *(self.read(file, verify=verify) for file in sorted(others))]

    def extras_of(self, name: str) -> TensorFile | None:
        """Rank 0's extras of an object, if any were saved."""
        return self.read(file_name(extras_name(name))) if self.has(extras_name(name)) else None

    def verify(self) -> None:
        """A shared file is verified through the files that refer to it."""
        for file in self.manifest.files:
            self.content_of(file) if extents.is_shared(file) else self.read(file)
