"""Letting a changed config reach the numbers that a script has copied into a tracked object.

With `state = {"lr": args.lr}`, a restore would put the old rate back over the new one. So a
checkpoint holds the first value of each entry that began with the name and the value of a config
key. It is the counterpart of `hyperparameters.py` for dicts and plain objects.
"""

import logging
import re
from collections.abc import MutableMapping
from typing import Any

from onward import object_graph
from onward.checkpoints.attributes import is_plain_object
from onward.config.tree import Section, leaves

logger = logging.getLogger("onward")

Numbers = dict[str, int | float]

_RATE = re.compile(r"(^|_)(lr|learning_rate)$")


def _entries(obj: Any) -> MutableMapping[Any, Any]:
    if isinstance(obj, dict):
        return obj
    return object_graph.attributes(obj) if is_plain_object(obj) else {}


class FromConfig:
    """It knows the entries that came from the config.

    Attributes:
        first_values: Those of each tracked object that has any, by its name.
    """

    def __init__(self, config: Section) -> None:
        self.first_values: dict[str, Numbers] = {}
        self._numbers = {
            (str(path[-1]), x) for path, x, _ in leaves(config) if type(x) in (int, float)
        }
        self._reported: set[tuple[str, str]] = set()

    def note(self, name: str, obj: Any) -> None:
        """Call it when the object is first tracked, before it is restored."""
        numbers = {k: x for k, x in _entries(obj).items() if type(x) in (int, float)}
        self.first_values.pop(name, None)
        if found := dict(each for each in numbers.items() if each in self._numbers):
            self.first_values[name] = found

    def carry_over(self, name: str, obj: Any, before: Numbers) -> None:
        """The object was just restored from a checkpoint whose first values were `before`."""
        entries = _entries(obj)
        for key, new in self.first_values.get(name, {}).items():
            old, saved = before.get(key, new), entries.get(key)
            if old == new or not isinstance(saved, int | float):
                continue
            if saved == old or (old and _RATE.search(key)):  # A rate keeps its decay.
                entries[key] = new if saved == old else saved / old * new
                outcome = f"{key} is now {entries[key]}, and was {saved}."
            else:
                outcome = f"{key} stays at {saved}, which the loop has set. It began at {old}."
            if (name, key) not in self._reported:
                self._reported.add((name, key))
                logger.info("`%s`: %s", name, outcome)
