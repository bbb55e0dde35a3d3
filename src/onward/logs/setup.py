"""`setup_logging`: a run's logging, for a script that has no run."""

import os

from onward.logs.handler import Logs, chosen_level


class Logging:
    """What `setup_logging` returns. Close it, or use it in `with`, to undo the set-up."""

    def __init__(self, logs: Logs | None) -> None:
        self._logs = logs

    def close(self) -> None:
        """Finish the log files, and put logging and the standard streams back as they were."""
        if self._logs is not None:
            self._logs.undo()

    def __enter__(self) -> "Logging":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def setup_logging(dir: str | os.PathLike[str] | None = None, *, verbose: bool = False) -> Logging:
    """Set up the root logger for one rank or many. No other rank needs to call.

    The console shows the first rank of each machine, and warnings and errors from every rank. What
    the other ranks print goes to their log files instead of the console. A second call replaces
    the first. Inside a run, which has set up logging already, it changes nothing.

    Args:
        dir: A folder or an fsspec URL for the log files, or None to write no files. `log.txt` gets
            rank 0's messages and every rank's warnings and errors; at a URL, it gets only rank 0's
            messages. `logs/rank-N.txt` gets all the messages of rank N.
        verbose: Whether to log debug messages too. Otherwise the level is that of the LOGLEVEL
            environment variable, or INFO.

    Returns:
        An object that undoes the set-up when it is closed, or at the end of its `with` block. If
        it is never closed, the files are finished when the program ends.

    Raises:
        OnwardError: If LOGLEVEL is not the name or the number of a level.

    Examples:
        >>> import logging
        >>> from pathlib import Path
        >>> with setup_logging("out"):
        ...     logging.info("loaded 60000 images")
        >>> "loaded 60000 images" in Path("out/log.txt").read_text()
        True
    """
    if Logs.active is not None and Logs.active.of_run:
        return Logging(None)
    return Logging(Logs(dir, chosen_level(verbose)))
