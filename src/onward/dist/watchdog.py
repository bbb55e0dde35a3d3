"""Noticing that a job has stalled, lost a rank or got a signal, and saying where each rank is.

All of this runs on threads, since the main thread is the one that is stuck.
"""

import contextlib
import json
import logging
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

from onward import launcher, user_code
from onward.backends import network
from onward.dist import collectives, world
from onward.dist.lifelines import Lifelines
from onward.dist.shared_store import SharedStore
from onward.launcher import PAUSED

logger = logging.getLogger("onward")

REPORT_SECONDS = 600.0
_TICK_SECONDS = 0.2
_ANSWER_SECONDS = 5.0
_GRACE_SECONDS = 3.0  # The main thread gets this long to end by itself after another rank has.


class _Whereabouts(NamedTuple):
    """A rank's answer to a roll call."""

    step: int
    idle_seconds: float
    is_waiting: bool  # For other ranks, in this package's code.
    location: str  # In the user's code.


class _Failure(NamedTuple):
    """Another rank has announced that the job must end."""

    heard_at: float
    reason: str
    exit_status: int


class _Death(NamedTuple):
    """Another rank's process has ended in the middle of the run."""

    noticed_at: float
    rank: int


class Watchdog:
    def __init__(
        self,
        store: SharedStore | None,
        hosts: list[str],
        timeout: float | None,
        current_step: Callable[[], int],
        signal_name: Callable[[], str | None],
        exit_now: Callable[[str, int], None],
    ) -> None:
        """All ranks must make one together.

        `exit_now(reason, status)` must end the process from the watchdog's thread.
        """
        self._store, self._hosts, self._timeout = store, hosts, timeout
        self._current_step, self._signal_name, self._exit_now = current_step, signal_name, exit_now
        self._rank, self._main_thread = world.rank(), threading.get_ident()
        self._has_progressed = False
        self._progressed_at = time.monotonic()
        self._roll_calls = 0
        self._failure: _Failure | None = None
        self._has_failed = False
        self._death: _Death | None = None
        self._lifelines = _connect_ranks() if store else None
        self._should_log_signal = True
        self._signal_lock = threading.Lock()
        self._closed = threading.Event()
        self._threads = [
            threading.Thread(target=job, name="onward-watchdog", daemon=True)
            for job in ([self._watch, self._listen] if store else [self._watch])
        ]
        for thread in self._threads:
            thread.start()

    def note_progress(self) -> None:
        """Something within a step is done. A new step is noticed without a call."""
        self._has_progressed = True

    def note_ending(self) -> None:
        """The main thread is about to report how the run ends, so a signal is no longer news."""
        with self._signal_lock:
            self._should_log_signal = False

    def announce_failure(self, reason: str, exit_status: int) -> bool:
        """Make the other ranks end. Return whether this rank is the first to fail."""
        self._has_failed, is_first = True, [True]

        def announce(store: SharedStore) -> None:
            is_first[0] = store.is_first("failures")
            if is_first[0]:
                store.put("failure", json.dumps([f"rank {self._rank}: {reason}", exit_status]))

        self._use_store(announce, 2)
        return is_first[0]

    def first_failure(self) -> str | None:
        """The reason that the first rank to fail announced."""
        found: list[str] = []
        self._use_store(lambda store: found.append(json.loads(store.get("failure") or "")[0]), 2)
        return found[0] if found else None

    def _use_store(self, job: Callable[[SharedStore], None], seconds: float) -> None:
        """Wait only `seconds` for the job, since a call to a host that is cut off never returns."""

        def run_job() -> None:
            with contextlib.suppress(Exception):
                if self._store is not None:
                    job(self._store)

        with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
            (thread := threading.Thread(target=run_job, daemon=True)).start()
            thread.join(seconds)

    def _listen(self) -> None:
        """Answer other ranks' roll calls, and hear of their failures."""
        assert self._store is not None
        with contextlib.suppress(Exception):
            while not self._closed.wait(_TICK_SECONDS):
                if self._store.get(call := f"roll/{self._roll_calls}") is not None:
                    self._store.put(f"{call}/{self._rank}", json.dumps(self._whereabouts()))
                    self._roll_calls += 1
                if self._failure is None and (text := self._store.get("failure")):
                    self._failure = _Failure(time.monotonic(), *json.loads(text))

    def _whereabouts(self) -> _Whereabouts:
        innermost = sys._current_frames().get(self._main_thread)  # noqa: SLF001  It is documented.
        is_waiting, location = False, "in a library"
        for frame, line in traceback.walk_stack(innermost) if innermost else ():
            code = frame.f_code
            if not user_code.is_library(code.co_filename):
                location = f"in `{code.co_name}` at {code.co_filename}:{line}"
                break
            is_waiting |= frame.f_globals.get("__package__") == __package__
        idle = time.monotonic() - self._progressed_at
        return _Whereabouts(self._current_step(), idle, is_waiting, location)

    def _roll_call(self) -> list[_Whereabouts | None]:
        """Each rank's whereabouts, or None for a rank that does not answer."""
        answers: list[_Whereabouts | None] = [None] * len(self._hosts)

        def ask(store: SharedStore) -> None:
            store.put(call := f"roll/{self._roll_calls}", "")
            until = time.monotonic() + _ANSWER_SECONDS
            while None in answers and time.monotonic() < until:
                time.sleep(_TICK_SECONDS / 2)
                for rank, answer in enumerate(answers):
                    if answer is None and (text := store.get(f"{call}/{rank}")):
                        answers[rank] = _Whereabouts(*json.loads(text))

        self._use_store(ask, _ANSWER_SECONDS + 1)
        answers[self._rank] = self._whereabouts()
        return answers

    def _watch(self) -> None:
        has_reported, asked_at, any_progressed_at = False, 0.0, 0.0
        step = self._current_step()
        while not self._closed.wait(_TICK_SECONDS):
            self._log_signal()
            self._follow_ended_ranks()
            now = time.monotonic()
            earlier, step = step, self._current_step()
            if self._has_progressed or step != earlier:
                self._has_progressed, self._progressed_at, has_reported = False, now, False
            idle = now - max(self._progressed_at, any_progressed_at)
            never = float("inf")
            limit = min(self._timeout or never, never if has_reported else REPORT_SECONDS)
            # A rank that was told to end may be waiting for a rank that is already dead.
            is_ending = self._store is not None and self._signal_name() is not None
            if idle < limit and not (is_ending and min(idle, now - asked_at) > _ANSWER_SECONDS):
                continue
            answers, asked_at = self._roll_call(), time.monotonic()
            if self._has_progressed or step != self._current_step() or self._closed.is_set():
                continue
            if is_ending and None in answers:
                self.give_up(f"Cannot save, since a rank is gone.\n{self._table(answers)}", PAUSED)
            # One rank may have work, such as evaluation batches, while the others have none.
            idle = min(answer.idle_seconds for answer in answers if answer)
            any_progressed_at = asked_at - idle
            if idle >= limit:
                self._report_stall(idle, answers)
                has_reported = True

    def _log_signal(self) -> None:
        """Say at once that a signal has come, since the step that it waits for may take long."""
        name = self._signal_name()
        # For Ctrl-C, the signal's handler has already written to the terminal.
        if name in (None, signal.SIGINT.name) or not self._should_log_signal:
            return
        is_first = [True]  # A launcher sends the signal to every rank, and one warning is enough.
        self._use_store(lambda store: is_first.append(store.is_first("signals")), 1)
        here = self._whereabouts()
        with self._signal_lock:
            if self._should_log_signal:
                logger.log(
                    logging.WARNING if is_first[-1] else logging.DEBUG,
                    "Received %s at step %d, %s. The run pauses when the work in progress is done.",
                    *(name, here.step, here.location),
                )
            self._should_log_signal = False

    def _follow_ended_ranks(self) -> None:
        """End this process if another rank has failed or died, and the main thread stays stuck."""
        now = time.monotonic()
        if (failure := self._failure) is not None:
            if now - failure.heard_at > _GRACE_SECONDS:
                self._exit_now(failure.reason, failure.exit_status)
        elif self._death is None:
            if self._lifelines and (rank := self._lifelines.dead_neighbour()) is not None:
                self._death = _Death(now, rank)
        elif now - self._death.noticed_at > _GRACE_SECONDS:
            rank = self._death.rank
            self.give_up(f"Rank {rank} on {self._hosts[rank]} has died, so the job ends.", 1)

    def _report_stall(self, idle: float, answers: list[_Whereabouts | None]) -> None:
        text = f"No progress for {idle:.0f} s.\n{self._table(answers)}"
        if self._timeout and idle >= self._timeout:
            self.give_up(text, 1)
        if self._rank == min(rank for rank, answer in enumerate(answers) if answer):
            logger.warning("%s\nTo end a job that stalls, set `timeout`.", text)

    def give_up(self, text: str, exit_status: int) -> None:
        """End all ranks, from a thread other than the main one."""
        summary = " ".join(text.splitlines()[:2])
        if self.announce_failure(summary, exit_status):
            logger.error("%s", text)
        self._exit_now(summary, exit_status)

    def _table(self, answers: list[_Whereabouts | None]) -> str:
        """A line for each of up to 16 ranks, with those that hold the others up first."""

        def suspicion(rank: int) -> tuple[int, int]:
            answer = answers[rank]
            return (0, 0) if answer is None else (1 + answer.is_waiting, answer.step)

        lines = []
        for rank in sorted(range(len(answers)), key=suspicion)[:16]:
            answer, state = answers[rank], "does not answer"
            if answer is not None:
                doing = "waits for the others" if answer.is_waiting else "is behind"
                state = f"{doing if self._store else 'is'} at step {answer.step}, {answer.location}"
            lines.append(f"Rank {rank} on {self._hosts[rank]} {state}.")
        return "\n".join(lines)

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(timeout=_ANSWER_SECONDS + 2)
        self._threads = []
        if self._lifelines is not None:
            # A rank that hosts the store may exit before the others have read of its failure there.
            self._lifelines.close(goodbye=not self._has_failed)


def _connect_ranks() -> Lifelines:
    address = network.own_address(launcher.master_host(), collectives.gather)
    return Lifelines(world.rank(), address, collectives.gather)
