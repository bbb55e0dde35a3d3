"""Exchanges through a key-value store, for processes that have no process group.

The processes are the ranks before their group is made, or the launchers of several machines. All of
them must call each function.
"""

import json
import time
import uuid
from collections.abc import Iterator

from onward.backends.protocol import KeyValueStore


def fresh_prefix(store: KeyValueStore, rank: int, size: int, seconds: float) -> str:
    """Agree on a prefix for keys that no earlier attempt has used in this store.

    torchrun's store outlives an attempt, so any fixed key may hold a dead process's value. The
    count of restarts is no safe prefix either, since each machine has its own. So rank 0 posts a
    random challenge, and each other rank answers with a random name, under which that rank then
    gets the prefix. Neither side can take an old value for a new one.

    Raises:
        TimeoutError: Some process has not come within `seconds`.
    """
    polls = _polls(seconds)
    if rank:
        return _answer_challenges(store, rank, polls)
    # A rank may answer and then die while rank 0 waits for a slower one. The second round is quick,
    # and gets the name of the process that has replaced that rank.
    _challenge(store, size, polls)
    names, prefix = _challenge(store, size, polls), f"attempt-{uuid.uuid4().hex}"
    for name in names:
        store.put(f"handshake/prefix/{name}", prefix)
    return prefix


def _challenge(store: KeyValueStore, size: int, polls: Iterator[None]) -> list[str]:
    store.put("handshake/challenge", challenge := uuid.uuid4().hex)
    return [_wait(store, f"handshake/{challenge}/{rank}", polls) for rank in range(1, size)]


def _answer_challenges(store: KeyValueStore, rank: int, polls: Iterator[None]) -> str:
    name, answered = uuid.uuid4().hex, None
    while (prefix := store.get(f"handshake/prefix/{name}")) is None:
        if (challenge := store.get("handshake/challenge")) != answered:
            store.put(f"handshake/{challenge}/{rank}", name)
            answered = challenge
        next(polls)
    return prefix


def gather(
    store: KeyValueStore, key: str, rank: int, size: int, text: str, seconds: float
) -> list[str]:
    """Every process's `text`, in the order of the ranks. `key` must not have been used before.

    Raises:
        TimeoutError: Some process has not come within `seconds`.
    """
    polls = _polls(seconds)
    store.put(f"{key}/{rank}", text)
    if rank == 0:  # If each rank read each text, the store's work would grow with the square.
        store.put(key, json.dumps([_wait(store, f"{key}/{each}", polls) for each in range(size)]))
    return list(json.loads(_wait(store, key, polls)))


def _wait(store: KeyValueStore, key: str, polls: Iterator[None]) -> str:
    while (text := store.get(key)) is None:
        next(polls)
    return text


def _polls(seconds: float) -> Iterator[None]:
    """Each `next` sleeps a little longer than the last, and raises once `seconds` have passed."""
    until, pause = time.monotonic() + seconds, 0.001
    while time.monotonic() < until:
        time.sleep(pause)
        pause = min(pause * 1.2, 0.1)
        yield
    raise TimeoutError(f"Some processes of the job did not come within {seconds:.0f} s.")
