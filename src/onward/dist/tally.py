"""`Tally`: noticing that the ranks have made unequal numbers of backward passes.

Such ranks wait in different collectives, or pair up the gradients of different steps. Comparing in
every step would cost a collective, so they compare at each sync point, and whenever one is stuck.
"""

import contextlib
import json
import threading
from collections.abc import Callable

from onward.dist import mesh, world
from onward.dist.shared_store import SharedStore

UNEQUAL = (
    "The ranks have called `backward` unequally often, so their gradients cannot be averaged. Call "
    "it on all ranks or on none. To skip a batch on one rank, multiply its loss by 0. For a "
    "backward pass that is one rank's own, use `model.no_sync()` or `torch.autograd.grad`."
)

_END_OF_STEP, _SYNC_POINT = -1, -2
_TICK_SECONDS = 1.0


class Tally:
    """The events since the last sync point: each exchange as its model's number, and each step."""

    def __init__(self, store: SharedStore, give_up: Callable[[str, int], None]) -> None:
        self._store, self._give_up = store, give_up
        self._window: tuple[int, list[int]] = 0, []  # The number of sync points, and the events.
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="onward-tally", daemon=True)

    def note_exchange(self, model: int) -> None:
        self._window[1].append(model)

    def start(self) -> None:
        """Only a run that syncs plain backward passes needs the thread."""
        if self._thread.ident is None:
            self._thread.start()

    def note_step(self) -> None:
        self._window[1].append(_END_OF_STEP)

    def before_sync(self) -> int:
        """A digest of the events, which must be equal along the data axes."""
        self._window[1].append(_SYNC_POINT)
        return hash(tuple(event + 3 for event in self._window[1]))  # -1 and -2 have equal hashes.

    def after_sync(self) -> None:
        self._window = self._window[0] + 1, []

    def _watch(self) -> None:
        """While this rank stands still, publish its events and compare the next rank's."""
        rank, current = world.rank(), mesh.current()
        ranks = current.along(current.data, rank)
        following = ranks[(ranks.index(rank) + 1) % len(ranks)]
        before = published = None
        with contextlib.suppress(Exception):  # The watchdog reports a store that is gone.
            while not self._closed.wait(_TICK_SECONDS):
                syncs, events = self._window[0], list(self._window[1])
                if (now := (syncs, len(events))) != before:
                    before = now
                    continue
                if now != published:
                    self._store.put(f"tally/{rank}", json.dumps([syncs, events]))
                    published = now
                text = self._store.get(f"tally/{following}")
                other_syncs, others = json.loads(text) if text else (syncs, [])
                pairs = zip(events, others, strict=False)
                if other_syncs == syncs and any(ours != theirs for ours, theirs in pairs):
                    self._give_up(UNEQUAL, 1)

    def close(self) -> None:
        self._closed.set()
        if self._thread.ident is not None:
            self._thread.join(5)
