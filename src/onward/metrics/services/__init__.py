"""Keeping a run in Weights & Biases or MLflow in step with `metrics.jsonl`.

A resume writes the same lines again, so a line is known by its number. Each service is asked how
many lines it has, and gets the rest. That also fills any gap that a crash or an outage has left.
"""

import importlib
import importlib.util
import itertools
import logging
import time
from collections.abc import Callable
from typing import Any

from onward.dist.seeding import generators_kept
from onward.errors import OnwardError, nearest
from onward.metrics.rows import decode_rows
from onward.metrics.services.protocol import RunFacts, Service
from onward.metrics.writer import MetricsWriter

logger = logging.getLogger("onward")

_NAMES = ("wandb", "mlflow")  # Each is the name of its client's package, and of its module here.
_LINES_AT_ONCE = 1000
_SHARE_OF_TIME = 1 / 20  # After a slow call, or one that has failed, the next waits accordingly.


class _Follower:
    """One service, and its place in the file."""

    def __init__(self, name: str, service: Service) -> None:
        self.name, self.service = name, service
        self._lines = self._offset = 0
        self._has_failed, self.due = False, 0.0

    def send(self, writer: MetricsWriter) -> None:
        began = time.monotonic()
        try:
            with generators_kept():  # A client draws random numbers when it tries again.
                self._send_lines(writer)
        except Exception as error:
            if not self._has_failed:
                logger.warning("%s failed, and gets its rows when it is back: %r", self.name, error)
            self._has_failed = True
        self.due = began + max(1, (time.monotonic() - began) / _SHARE_OF_TIME)

    def _send_lines(self, writer: MetricsWriter) -> None:
        if writer.path is None or self._offset == writer.size:
            return
        with writer.path.open("rb") as file:
            file.seek(self._offset)
            while lines := list(itertools.islice(file, _LINES_AT_ONCE)):
                known = min(len(lines), max(0, self.service.lines - self._lines))
                self.service.send(decode_rows(b"".join(lines[known:]), writer.path))
                self._lines, self._offset = self._lines + len(lines), file.tell()


class Services:
    def __init__(self, writer: MetricsWriter, facts: Callable[[], RunFacts | None]) -> None:
        """`facts` gives None where nothing is to be sent, as on ranks other than 0."""
        self._writer, self._facts = writer, facts
        self._followers: dict[str, _Follower] = {}

    def add(self, name: str, options: dict[str, Any]) -> None:
        if name not in _NAMES:
            hint = nearest(name, _NAMES) or " For any other, pass a function."
            raise OnwardError(f'`forward_to` knows "wandb" and "mlflow", not {name!r}.{hint}')
        if importlib.util.find_spec(name) is None:
            raise OnwardError(f'`forward_to("{name}")` needs its client: `pip install {name}`.')
        if name not in self._followers and (facts := self._facts()) is not None:
            with generators_kept():
                service = importlib.import_module(f"{__name__}.{name}").connect(facts, options)
            self._followers[name] = _Follower(name, service)

    def send_if_due(self) -> None:
        for follower in self._followers.values():
            if time.monotonic() >= follower.due:
                follower.send(self._writer)

    def close(self, status: str) -> None:
        """`status` is that of the attempt."""
        while self._followers:
            _, follower = self._followers.popitem()
            follower.send(self._writer)
            try:
                follower.service.close(status)
            except Exception as error:
                logger.warning(
                    "%s could not be told that the run has ended: %r", follower.name, error
                )
