"""`LazyTensors`: the tensors of a `TensorFile`, where reading one may take a copy or a file."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from onward.backends.protocol import Array


class Lazy(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], tuple[str, Array]]


class LazyTensors(Mapping[str, tuple[str, Array]]):
    def __init__(self, entries: Mapping[str, Lazy | tuple[str, Array]]) -> None:
        self.entries = entries

    def __getitem__(self, key: str) -> tuple[str, Array]:
        entry = self.entries[key]
        return entry.read() if isinstance(entry, Lazy) else entry

    def __contains__(self, key: object) -> bool:
        return key in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


def entries_of(tensors: Mapping[str, tuple[str, Array]]) -> Mapping[str, Lazy | tuple[str, Array]]:
    """The tensors as they are, with none of them read."""
    return tensors.entries if isinstance(tensors, LazyTensors) else tensors
