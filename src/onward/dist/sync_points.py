"""Agreeing on the next step at which all ranks talk, with no collective on the steps between.

Most meetings are scheduled, and need nothing from here. A rank that wants an earlier one posts a
call on the board. A thread on every rank sees that and answers with the first step that its
rank can still stop at, even while that rank waits for gradients. The latest answer is the step.
"""

import threading
from collections.abc import Callable

from onward.dist import world
from onward.dist.shared_store import SharedStore

_POLL_SECONDS = 0.05


class SyncPoints:
    def __init__(self, board: SharedStore | None) -> None:
        """`board` is None for a single rank, which can always meet at once."""
        self._board = board
        self._rank, self._size = world.rank(), world.world_size()
        self._lock = threading.Lock()  # Held from an answer to the decision.
        self._closed = threading.Event()
        self._calls = 0
        self._reachable = 0
        self._agreed: int | None = None
        self._listener = threading.Thread(target=self._listen, name="onward-meetings", daemon=True)
        if board is not None:
            self._listener.start()

    def begin(self, step: int) -> None:
        """A loop begins with `step` steps finished."""
        with self._lock:
            self._reachable, self._agreed = step + 1, None

    def hold(self, step: int, scheduled: bool, wanted: bool, meet: Callable[[], None]) -> bool:
        """Call `meet` if all ranks meet now that `step` is finished, and say whether they did.

        `scheduled` must be the same on all ranks. A meeting that is only `wanted` takes place now
        if no rank has gone on yet, and otherwise as soon as it can.
        """
        if self._board is None:
            if scheduled or wanted:
                meet()
            return scheduled or wanted
        with self._lock:
            if wanted and not scheduled and self._agreed is None:
                self._board.put(f"call/{self._calls}", "")
                self._answer(self._board)
            if not scheduled and self._agreed != step:
                self._reachable = step + 1
                return False
        meet()
        with self._lock:
            self._reachable = step + 1
            if self._agreed is not None and self._agreed <= step:  # Else a faster rank's new call.
                self._agreed = None
        return True

    def _listen(self) -> None:
        assert self._board is not None
        try:
            while not self._closed.wait(_POLL_SECONDS):
                number = self._calls
                if self._board.get(f"call/{number}") is not None:
                    with self._lock:
                        if number == self._calls:
                            self._answer(self._board)
        except Exception:  # The store went with its rank. The next collective will say so.
            return

    def _answer(self, board: SharedStore) -> None:
        call = f"call/{self._calls}"
        board.put(f"{call}/{self._rank}", str(self._reachable))
        answers = (board.wait(f"{call}/{rank}", self._closed) for rank in range(self._size))
        self._agreed = max(int(answer or 0) for answer in answers)
        self._calls += 1

    def close(self) -> None:
        self._closed.set()
        if self._listener.is_alive():
            self._listener.join(timeout=5)
