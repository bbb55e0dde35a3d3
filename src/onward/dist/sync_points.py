"""Agreeing on the next sync point, with no collective on the steps before it.

A sync point is a step after which all ranks exchange their logged values and their requests. Most
sync points are scheduled, and need nothing from this module. A rank that wants an earlier one posts
a call in the shared store. A thread on every rank sees the call, even while that rank is waiting
for gradients, and answers with the first step at which its rank can still stop. The largest answer
is the sync point.
"""

import threading

from onward.dist.shared_store import SharedStore

_POLL_SECONDS = 0.05


class SyncPoints:
    def __init__(self, store: SharedStore | None, rank: int, ranks: int) -> None:
        """`store` is None for a single rank, which can have a sync point after any step."""
        self._store, self._rank, self._ranks = store, rank, ranks
        # Held from this rank's answer until all answers are in, so that the rank cannot train past
        # the step that it has offered.
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._calls = 0  # How many calls have been answered.
        self._reachable = 0  # The first step at which this rank can still stop.
        self._agreed: int | None = None
        self._listener = threading.Thread(target=self._listen, name="onward-sync", daemon=True)
        if store is not None:
            self._listener.start()

    def begin_loop(self, step: int) -> None:
        """A loop begins with `step` steps finished."""
        with self._lock:
            self._reachable, self._agreed = step + 1, None

    def is_due(self, step: int, scheduled: bool, wanted: bool) -> bool:
        """Whether all ranks sync now that `step` is finished. If so, call `passed` afterwards.

        Every rank must ask after every step, and `scheduled` must be the same on all of them. A
        sync point that is only `wanted` takes place now if no rank has gone past this step, and
        otherwise at the first step that all ranks can still stop at.
        """
        if self._store is None:
            return scheduled or wanted
        with self._lock:
            if wanted and not scheduled and self._agreed is None:
                self._store.put(f"call/{self._calls}", "")
                self._answer(self._store)
            if scheduled or self._agreed == step:
                return True
            self._reachable = step + 1
            return False

    def passed(self, step: int) -> None:
        """The ranks have had their exchange after `step`."""
        with self._lock:
            self._reachable = step + 1
            # A later step that is agreed comes from a new call by a faster rank, and still holds.
            if self._agreed is not None and self._agreed <= step:
                self._agreed = None

    def _listen(self) -> None:
        assert self._store is not None
        try:
            while not self._closed.wait(_POLL_SECONDS):
                number = self._calls
                if self._store.get(f"call/{number}") is not None:
                    with self._lock:
                        if number == self._calls:
                            self._answer(self._store)
        except Exception:  # The rank that hosts the store has died. The next collective will fail.
            return

    def _answer(self, store: SharedStore) -> None:
        call = f"call/{self._calls}"
        store.put(f"{call}/{self._rank}", str(self._reachable))
        answers = (store.wait(f"{call}/{rank}", self._closed) for rank in range(self._ranks))
        self._agreed = max(int(answer or 0) for answer in answers)
        self._calls += 1

    def close(self) -> None:
        self._closed.set()
        if self._listener.is_alive():
            self._listener.join(timeout=5)
