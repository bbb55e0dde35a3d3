"""`DatasetWatch`: noticing that the script has changed a dataset, which workers would not see."""

import itertools
import operator
from typing import Any

from onward import backends, object_graph
from onward.object_graph import PLAIN

_MOST_HOLDERS = 200
_MOST_ITEMS = 64  # Of a longer list or dict, only the length is watched.


class DatasetWatch:
    """Watches the attributes of a dataset and of what it holds, such as its transforms.

    It does not see a write into an array or a long list.
    """

    def __init__(self, roots: list[Any]) -> None:
        self._roots = roots
        self._find_holders()

    def _find_holders(self) -> None:
        objects = [x for x in object_graph.reachable(self._roots) if not backends.tensors_of(x)]
        holders = [x if type(x) in (dict, list) else object_graph.attributes(x) for x in objects]
        self._sized = holders[:_MOST_HOLDERS]
        short = [each for each in self._sized if len(each) <= _MOST_ITEMS]
        self._views = [each if isinstance(each, list) else each.values() for each in short]
        self.reset()

    def _read(self) -> tuple[list[int], list[Any]]:
        values = (itertools.islice(view, _MOST_ITEMS) for view in self._views)
        return list(map(len, self._sized)), list(itertools.chain.from_iterable(values))

    def reset(self) -> None:
        """Take the dataset as it is now for unchanged."""
        self._lengths, self._values = self._read()

    def has_changed(self) -> bool:
        """Whether the dataset has changed since the last call, or since `reset`."""
        lengths, values = self._read()
        if lengths == self._lengths and (
            all(map(operator.is_, values, self._values)) or all(map(_same, values, self._values))
        ):
            return False
        self._find_holders()
        return True


def _same(one: Any, other: Any) -> bool:
    """A script may assign an equal value in every step."""
    if type(one) is type(other) is tuple:
        return len(one) == len(other) and all(map(_same, one, other))
    return one is other or (type(one) is type(other) and type(one) in PLAIN and one == other)
