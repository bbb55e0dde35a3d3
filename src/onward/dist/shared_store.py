"""Messages between ranks that need no collective, so any thread can pass them at any time."""

import threading
import uuid

from onward.dist import collectives, world


class SharedStore:
    """One run's keys in the ranks' key-value store. All ranks must make one for each run."""

    def __init__(self) -> None:
        self._store = world.group().store()
        # The store may hold the keys of an earlier run of this process. If the script made the
        # group under torchrun, it also holds those of the attempt that failed.
        self._prefix = f"onward/{collectives.broadcast(uuid.uuid4().hex)}/"

    def put(self, key: str, text: str) -> None:
        self._store.put(self._prefix + key, text)

    def get(self, key: str) -> str | None:
        return self._store.get(self._prefix + key)

    def is_first(self, key: str) -> bool:
        """Whether this is the first call with this `key` on any rank."""
        return self._store.count(self._prefix + key) == 1

    def wait(self, key: str, given_up: threading.Event) -> str | None:
        """Poll until some rank has put `key`. Returns None if `given_up` is set before that."""
        pause = 0.0005
        while (text := self.get(key)) is None and not given_up.wait(pause):
            pause = min(pause * 1.2, 0.05)
        return text
