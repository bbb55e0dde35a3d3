"""Noticing that a job has stalled or lost a rank, and saying where each rank is.

It all happens on threads, since the main thread is the one that is stuck.
"""

import contextlib
import json
import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from onward import user_code
from onward.dist import world
from onward.dist.shared_store import SharedStore
from onward.launcher import PAUSED

logger = logging.getLogger("onward")

REPORT_SECONDS = 600.0
_TICK_SECONDS = 0.2
_ANSWER_SECONDS = 5.0
_GRACE_SECONDS = 3.0  # For the main thread to end by itself after a peer has.
_WAITING_IN = ("collectives.py", "sync_points.py", "shared_store.py", "group.py", "replicas.py")


class Watchdog:
    def __init__(
        self,
        board: SharedStore | None,
        hosts: list[str],
        timeout: float | None,
        signalled: Callable[[], bool],
        end: Callable[[str, int], None],
    ) -> None:
        """`end(reason, status)` ends the process from this thread."""
        self.progress = 0  # The loop counts this up.
        self.step = 0
        self._board, self._hosts, self._timeout = board, hosts, timeout
        self._signalled, self._end = signalled, end
        self._rank, self._main = world.rank(), threading.get_ident()
        self._moved_at = time.monotonic()
        self._roll_calls = 0
        self._failure: tuple[float, str] | None = None
        self._closed = threading.Event()
        jobs = [self._judge, self._listen] if board else [self._judge]
        self._threads = [
            threading.Thread(target=job, name="onward-watch", daemon=True) for job in jobs
        ]
        for thread in self._threads:
            thread.start()

    def announce_failure(self, reason: str, status: int) -> bool:
        """Make the other ranks end. Says whether this rank is the first to do so."""
        first = [True]

        def announce(board: SharedStore) -> None:
            first[0] = board.is_first("failures")
            if first[0]:
                board.put("failure", json.dumps([f"rank {self._rank}: {reason}", status]))

        self._try(announce, 2)
        return first[0]

    def first_failure(self) -> str | None:
        """What the first rank to fail announced."""
        found: list[str] = []
        self._try(lambda board: found.append(json.loads(board.get("failure") or "")[0]), 2)
        return found[0] if found else None

    def _try(self, job: Callable[[SharedStore], None], seconds: float) -> None:
        """The store lives on one host, and a call to a host that is cut off does not return."""

        def attempt() -> None:
            with contextlib.suppress(Exception):
                if self._board is not None:
                    job(self._board)

        with contextlib.suppress(RuntimeError):  # No thread can start while Python exits.
            (thread := threading.Thread(target=attempt, daemon=True)).start()
            thread.join(seconds)

    def _listen(self) -> None:
        assert self._board is not None
        with contextlib.suppress(Exception):
            while not self._closed.wait(_TICK_SECONDS):
                if self._board.get(call := f"roll/{self._roll_calls}") is not None:
                    self._board.put(f"{call}/{self._rank}", json.dumps(self._whereabouts()))
                    self._roll_calls += 1
                if self._failure is None and (text := self._board.get("failure")):
                    self._failure = time.monotonic(), text

    def _whereabouts(self) -> dict[str, Any]:
        frame = sys._current_frames().get(self._main)
        stack = traceback.extract_stack(frame) if frame else []
        own = [at for at, entry in enumerate(stack) if not user_code.is_library(entry.filename)]
        ours = [e.filename for e in stack[own[-1] if own else 0 :] if user_code.is_onward(e.filename)]
        there = stack[own[-1]] if own else None
        return {
            "step": self.step,
            "idle": time.monotonic() - self._moved_at,
            "waiting": any(file.endswith(_WAITING_IN) for file in ours),
            "where": f"in `{there.name}` at {there.filename}:{there.lineno}"
            if there
            else "in a library",
        }

    def _roll_call(self) -> list[dict[str, Any] | None]:
        answers: list[dict[str, Any] | None] = [None] * len(self._hosts)

        def ask(board: SharedStore) -> None:
            board.put(call := f"roll/{self._roll_calls}", "")
            until = time.monotonic() + _ANSWER_SECONDS
            while None in answers and time.monotonic() < until:
                time.sleep(_TICK_SECONDS / 2)
                for rank, answer in enumerate(answers):
                    answers[rank] = answer or json.loads(board.get(f"{call}/{rank}") or "null")

        self._try(ask, _ANSWER_SECONDS + 1)
        answers[self._rank] = self._whereabouts()
        return answers

    def _judge(self) -> None:
        seen, reported, checked_at = self.progress, False, 0.0
        others_moved_at = 0.0
        while not self._closed.wait(_TICK_SECONDS):
            now = time.monotonic()
            if self._failure is not None and now - self._failure[0] > _GRACE_SECONDS:
                self._end(*json.loads(self._failure[1]))
            if self.progress != seen:
                seen, self._moved_at, reported = self.progress, now, False
            idle = now - max(self._moved_at, others_moved_at)
            limit = min(self._timeout or float("inf"), float("inf") if reported else REPORT_SECONDS)
            leaving = self._board is not None and self._signalled()
            if idle < limit and not (leaving and min(idle, now - checked_at) > _ANSWER_SECONDS):
                continue
            answers, checked_at = self._roll_call(), time.monotonic()
            if self.progress != seen or self._closed.is_set():
                continue
            if leaving and None in answers:
                self._give_up(
                    f"Cannot save, since a rank is gone.\n{self._report(answers)}", PAUSED
                )
            # One rank may have work, such as evaluation batches, while the others have none.
            others_moved_at = checked_at - min(answer["idle"] for answer in answers if answer)
            if (idle := checked_at - others_moved_at) < limit:
                continue
            text = f"No progress for {idle:.0f} s.\n{self._report(answers)}"
            if self._timeout and idle >= self._timeout:
                self._give_up(text, 1)
            reported = True
            if self._rank == min(rank for rank, answer in enumerate(answers) if answer):
                logger.warning("%s\nTo end a job that stalls, set `timeout`.", text)

    def _give_up(self, text: str, status: int) -> None:
        summary = " ".join(text.splitlines()[:2])
        if self.announce_failure(summary, status):
            logger.error("%s", text)
        self._end(summary, status)

    def _report(self, answers: list[dict[str, Any] | None]) -> str:
        def urgency(rank: int) -> tuple[int, int]:
            answer = answers[rank]
            return (0, 0) if answer is None else (1 + answer["waiting"], answer["step"])

        lines = []
        for rank in sorted(range(len(answers)), key=urgency)[:16]:
            answer, state = answers[rank], "does not answer"
            if answer is not None:
                doing = "waits for the others" if answer["waiting"] else "is behind"
                state = (
                    f"{doing if self._board else 'is'} at step {answer['step']}, {answer['where']}"
                )
            lines.append(f"Rank {rank} on {self._hosts[rank]} {state}.")
        return "\n".join(lines)

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(timeout=_ANSWER_SECONDS + 2)
        self._threads = []
