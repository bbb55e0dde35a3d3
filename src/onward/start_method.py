"""How worker processes are started."""

import multiprocessing
import sys


def for_workers() -> str:
    """On Linux this is `fork`, unless the script has chosen `spawn`.

    With `fork`, a script needs no `__main__` guard, and its dataset is never pickled. A method of
    `forkserver` does not count as a choice: it is the default since Python 3.14, and becomes the
    process's method as soon as any library makes a lock, as tqdm does.
    """
    chosen = multiprocessing.get_start_method(allow_none=True)
    if sys.platform == "linux":
        return "spawn" if chosen == "spawn" else "fork"
    return chosen or "spawn"
