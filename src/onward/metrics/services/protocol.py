"""What a tracking service's module gives: `connect(facts, options)` returns a `Service`."""

from typing import Any, NamedTuple, Protocol

from onward.metrics.rows import Row

LINES = "onward/lines"  # Under this name, a service keeps the number of lines that it has.


class RunFacts(NamedTuple):
    id: str  # It is the same in each attempt. A fork and a rewound run have new ones.
    name: str
    config: dict[str, Any]  # By dotted key, and without secrets.


class Service(Protocol):
    lines: int  # How many lines of `metrics.jsonl` it has, from this attempt and earlier ones.

    def send(self, rows: list[Row]) -> None:
        """Take the next lines. If it raises, `lines` says how far it has come."""

    def close(self, status: str) -> None:
        """The attempt has ended with this status."""
