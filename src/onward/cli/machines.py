"""What the launchers of one job tell each other, so that all restart together or none does."""

import contextlib
import itertools
import json
import socket
import threading
import time
from typing import NamedTuple

from onward.backends import handshake, network
from onward.backends.protocol import KeyValueStore
from onward.dist.lifelines import Lifelines
from onward.launcher import PAUSED

_POLL_SECONDS = 0.1
_CONNECT_SECONDS = 600.0
_LINGER_SECONDS = 0.5  # For the other launchers to read a report before the store's host exits.


class Report(NamedTuple):
    """How the ranks of one machine ended, or of the whole job."""

    status: int
    may_restart: bool  # The launcher has a restart left, and has had no signal.
    cause: str = ""  # For the user. It is empty if nothing failed here.
    has_lost_launcher: bool = False  # If so, some machine's report will never come.

    @property
    def is_failure(self) -> bool:
        return self.status not in (0, PAUSED)

    @property
    def ends_job(self) -> bool:
        """Whether the job is over, whatever the other machines report. This launcher then exits."""
        return bool(self.status) and not self.may_restart


class Machines:
    """One attempt's connection to the other launchers. All of them must make one together."""

    def __init__(self, store: KeyValueStore, node: int, nodes: int, master: str) -> None:
        self._store, self._nodes = store, nodes
        keys = (f"gather-{number}" for number in itertools.count())

        def gather(text: str) -> list[str]:
            return handshake.gather(store, next(keys), node, nodes, text, _CONNECT_SECONDS)

        self.address = network.own_address(master, gather)  # Where the others reach this machine.
        self._hosts = gather(socket.gethostname())
        self._lifelines = Lifelines(node, self.address, gather)
        self._lock = threading.Lock()  # The agent's thread may close the lifelines.
        self._reports: list[Report] = []  # In the order in which they were made.
        self._store_is_gone = threading.Event()
        self._closed = threading.Event()
        # Only threads use the store, since a call to a host that is cut off does not return.
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        try:
            while len(self._reports) < self._nodes:
                if text := self._store.get(f"report/{len(self._reports) + 1}"):
                    self._reports.append(report := Report(*json.loads(text)))
                    if report.ends_job:  # The store may now go, and torch would print a stack.
                        return
                elif self._closed.wait(_POLL_SECONDS):
                    return
        except RuntimeError:
            self._store_is_gone.set()

    def store_is_gone(self) -> bool:
        return self._store_is_gone.is_set()

    def _lost_launcher(self) -> str | None:
        """A sentence about a launcher that has ended without a report, if one has."""
        with self._lock:
            node = self._lifelines.dead_neighbour()
        if node is not None:
            return f"the launcher on {self._hosts[node]} is gone"
        return "the launcher that hosts the store is gone" if self.store_is_gone() else None

    def has_attempt_ended(self) -> bool:
        """Whether some machine has failed, paused or vanished, so that no rank can go on."""
        return any(report.status for report in self._reports) or bool(self._lost_launcher())

    def post(self, own: Report) -> None:
        """Tell the other launchers how this machine's ranks have ended."""
        own = self._with_loss(own)

        def put() -> None:
            with contextlib.suppress(RuntimeError):
                self._store.put(f"report/{self._store.count('reports')}", json.dumps(own))

        (thread := threading.Thread(target=put, daemon=True)).start()
        thread.join(2)

    def _with_loss(self, own: Report) -> Report:
        # A launcher that has reported may leave, and the store goes with it if it is the host.
        if any(report.ends_job for report in self._reports) or not (loss := self._lost_launcher()):
            return own
        status = own.status if own.is_failure else 1
        return Report(status, own.may_restart, loss, has_lost_launcher=True)

    def verdict(self, own: Report) -> Report | None:
        """How the job's attempt has ended, or None if that depends on a report still to come.

        The first failure decides, and a pause does if nothing has failed.
        """
        if len(reports := list(self._reports)) < self._nodes:
            reports.append(self._with_loss(own))
            if not any(report.has_lost_launcher or report.ends_job for report in reports):
                return None
        deciding = max(reports, key=lambda report: (report.is_failure, report.status == PAUSED))
        return deciding._replace(may_restart=all(report.may_restart for report in reports))

    def close(self) -> None:
        time.sleep(_LINGER_SECONDS if self._nodes > 1 else 0)
        self._closed.set()
        self._listener.join(1)
        with self._lock:
            self._lifelines.close(goodbye=True)
