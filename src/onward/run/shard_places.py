"""`ShardPlace`: how far a run has read one `Shards`, and the list of its files.

Checkpoints hold the position. The list may be long and seldom changes, so it is stored once, in
`data/files-N.json` in the run's folder.
"""

import collections
from pathlib import Path
from typing import Any

import msgspec

from onward import files, storage
from onward.config.settings import spelt
from onward.data.shards import files as shard_files
from onward.data.shards.chunks import Recipe
from onward.data.shards.files import File
from onward.data.shards.ledger import Position
from onward.data.shards.reader import first_position
from onward.errors import OnwardError, listed
from onward.run import data_plan


class _Entry(msgspec.Struct, array_like=True, frozen=True):
    """A file is known by its name and content, so that its folder may move."""

    name: str
    size: int
    stamp: str
    checksum: str


def _checksums(found: list[File]) -> list[str]:
    is_remote = any(storage.is_url(file.path) for file in found)
    return shard_files.for_each(shard_files.checksum, found, remote=is_remote)


class FileList:
    """The files that a run reads, in the run's order. Only rank 0 makes one.

    Attributes:
        order: For each of them, its number among the files that the script has given.
        added: The names of those that the stored list did not have.
    """

    def __init__(self, path: Path, given: tuple[File, ...], *, is_resumed: bool) -> None:
        self._path, self._stored = path, self._read(path) if is_resumed else []
        self.order = self._matched(given)
        entries = [
            msgspec.structs.replace(entry, stamp=given[number].stamp)
            for entry, number in zip(self._stored, self.order, strict=True)
        ]
        new = sorted(set(range(len(given))).difference(self.order))
        added = [given[number] for number in new]
        pairs = zip(added, _checksums(added), strict=True)
        self._entries = entries + [_Entry(x.name, x.size, x.stamp, digest) for x, digest in pairs]
        self.order += new
        self.added = [file.name for file in added] if is_resumed else []

    @staticmethod
    def _read(path: Path) -> list[_Entry]:
        try:
            return msgspec.json.decode(path.read_bytes(), type=list[_Entry])
        except (OSError, msgspec.DecodeError):
            raise OnwardError(
                f"{path} is missing or damaged. It lists the files that the run's position in its "
                f"`Shards` refers to. {data_plan.way_out()}"
            ) from None

    def _matched(self, given: tuple[File, ...]) -> list[int]:
        """Only a file whose stamp has changed is read."""
        stamps = {(x.name, x.size, x.stamp): x.checksum for x in self._stored if x.stamp}
        counts = collections.Counter((x.name, x.size, x.stamp) for x in self._stored)
        names = {entry.name for entry in self._stored}
        keys = {n: (x.name, x.size, x.stamp) for n, x in enumerate(given) if x.name in names}
        unknown = [n for n, key in keys.items() if key not in stamps or counts[key] > 1]
        checksums = dict(zip(unknown, _checksums([given[n] for n in unknown]), strict=True))
        by_content = collections.defaultdict(list)
        for number, key in reversed(keys.items()):
            by_content[*key[:2], checksums.get(number) or stamps[key]].append(number)
        order, missing = [], []
        for entry in self._stored:
            if numbers := by_content[entry.name, entry.size, entry.checksum]:
                order.append(numbers.pop())
            else:
                missing.append(entry.name)
        if missing:
            left = {given[n].name for numbers in by_content.values() for n in numbers}
            problems = {
                "have changed": [name for name in missing if name in left],
                "are gone": [name for name in missing if name not in left],
            }
            found = (f"These files {what}: {listed(x, 5)}." for what, x in problems.items() if x)
            raise OnwardError(
                f"The run's position in its `Shards` no longer holds. {' '.join(found)} "
                f"{data_plan.way_out()} To pass over a broken record, leave its file as it was "
                "and use `skip_bad`."
            )
        return order

    def refuse_added(self) -> None:
        if self.added:
            raise OnwardError(
                f"`Shards` has more files than in the last attempt: {listed(self.added, 5)}. To "
                f"take them in at the next pass, add {spelt('resume')}."
            )

    def write(self) -> None:
        if self._entries != self._stored:
            self._path.parent.mkdir(exist_ok=True)
            files.write_text(self._path, msgspec.json.encode(self._entries).decode())


class ShardPlace:
    """The run tracks it."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._now: Position | None = None  # None until a step has been read.
        self._before: Position | None = None  # One step earlier.

    def use(self, recipe: Recipe) -> None:
        """The next loop reads the same files by this recipe, which has them in the run's order."""
        self._recipe = recipe

    def start(self, seed: int, shuffle: bool) -> tuple[Recipe, Position]:
        self._now = self._now or first_position(self._recipe, seed, shuffle)
        return self._recipe, self._now

    def advance(self, position: Position) -> None:
        self._before, self._now = self._now, position

    @property
    def can_step_back(self) -> bool:
        return self._before is not None

    def step_back(self) -> None:
        self._before, self._now = None, self._before

    def state_dict(self) -> dict[str, Any]:
        return {"positions": msgspec.json.encode((self._now, self._before)).decode()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        kind = tuple[Position | None, Position | None]
        self._now, self._before = msgspec.json.decode(state["positions"], type=kind)
