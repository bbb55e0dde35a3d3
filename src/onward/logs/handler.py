"""Standard `logging` for many ranks."""

import datetime
import logging
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onward import at_exit
from onward.dist import world
from onward.errors import OnwardError
from onward.logs import console
from onward.logs.upload import Upload
from onward.user_code import is_library

# Pass one as a record's `extra` to keep it from some places.
NOT_ON_CONSOLE = {"onward_places": ("main", "own")}
OWN_FILE_ONLY = {"onward_places": ("own",)}
_EVERYWHERE = ("console", "main", "own")


class Logs(logging.Handler):
    """The handler that `setup_logging` puts on the root logger. `undo` takes it all back."""

    active: "Logs | None" = None

    def __init__(
        self,
        folder: str | os.PathLike[str] | None,
        level: int,
        *,
        printed: bool = False,
        scrub: Callable[[str], str] = str,
    ) -> None:
        """With `printed`, the files also get what is printed. All text passes through `scrub`."""
        if Logs.active is not None:
            Logs.active.undo()
        super().__init__(level)
        self.of_run = printed
        self._scrub = scrub
        self._rank, self._several = world.rank(), world.is_distributed()
        self._on_console = world.is_node_main()
        self._owner = os.getpid()
        self._upload: Upload | None = None
        self._files: dict[str, int] = {}
        if folder is not None:
            self._open(os.fspath(folder))

        root = logging.getLogger()
        self._muted: set[logging.Handler] = set()
        self._root_level = root.level
        root.setLevel(level)
        root.handlers.insert(0, self)  # First, so that it can mute the others in time.
        self._captured = logging._warnings_showwarning is not None  # type: ignore[attr-defined]
        logging.captureWarnings(True)
        self._taps: dict[str, console.Tap] = {}
        if printed or not self._on_console:
            self._tap("stdout", shown=self._on_console)
        if printed:
            self._tap("stderr", shown=True)
        Logs.active = self
        at_exit.register(self.undo)

    def _open(self, folder: str) -> None:
        names = {"own": f"logs/rank-{self._rank}.txt", "main": "log.txt"}
        if "://" in folder:  # A store cannot take two writers of one file.
            names = names if self._rank == 0 else {"own": names["own"]}
            self._upload = Upload(folder, list(names.values()))
        root = self._upload.spool if self._upload else Path(folder).expanduser()
        (root / "logs").mkdir(parents=True, exist_ok=True)
        # Unbuffered appends: a kill loses nothing, and the lines of several ranks do not mix.
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        self._files = {place: os.open(root / name, flags, 0o666) for place, name in names.items()}

    def _tap(self, name: str, shown: bool) -> None:
        def record(line: str) -> None:
            self._store(time.time(), f"PRINT [rank {self._rank}] {line}", self._rank == 0)

        self._taps[name] = console.Tap(getattr(sys, name), record, shown=shown)
        setattr(sys, name, self._taps[name])

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._emit(record)
        except Exception:
            self.handleError(record)

    def _emit(self, record: logging.LogRecord) -> None:
        for other in logging.getLogger().handlers:
            if other not in self._muted and _console_of(other) is not None:
                other.addFilter(_nothing)
                self._muted.add(other)
        if (
            record.levelno < logging.INFO
            and record.name != "onward"
            and is_library(record.pathname)
        ):
            return
        shown_on = _already_shown_on(record)
        if isinstance(shown_on, console.Tap) and shown_on.record is not None:
            return  # The files have it too, as something printed.
        places = getattr(record, "onward_places", _EVERYWHERE)
        serious = record.levelno >= logging.WARNING
        source, text = f"{record.filename}:{record.lineno} ", self.format(record).rstrip()
        rank = f"[rank {self._rank}] "
        if "console" in places and shown_on is None and (serious or self._on_console):
            clock = time.strftime("%H:%M:%S", time.localtime(record.created))
            named = rank if self._several and (serious or self._rank) else ""
            where = "" if record.name == "onward" else source
            line = self._scrub(f"{clock} {record.levelname} {named}{where}{text}\n")
            console.write(console.real(sys.stderr), line)
        in_main = "main" in places and (serious or self._rank == 0)
        self._store(record.created, f"{record.levelname} {rank}{source}{text}", in_main)

    def _store(self, created: float, text: str, in_main: bool) -> None:
        moment = datetime.datetime.fromtimestamp(created).astimezone()
        line = f"{moment.isoformat(timespec='milliseconds')} {self._scrub(text)}\n"
        for place, descriptor in self._files.items():
            if place == "own" or in_main:
                try:
                    os.write(descriptor, line.encode(errors="backslashreplace"))
                except OSError:  # A full disk is for the next checkpoint to report, not a print.
                    continue

    def undo(self) -> None:
        """Put logging and the standard streams back as they were, and finish the files."""
        if Logs.active is not self or os.getpid() != self._owner:
            return
        Logs.active = None
        at_exit.unregister(self.undo)
        console.show_status("")
        for name, tap in self._taps.items():
            tap.release()
            if getattr(sys, name) is tap:
                setattr(sys, name, tap.stream)
        if self._upload is not None:
            self._upload.finish()
        root = logging.getLogger()
        root.removeHandler(self)
        root.setLevel(self._root_level)
        logging.captureWarnings(self._captured)
        for other in self._muted:
            other.removeFilter(_nothing)
        files, self._files = self._files, {}
        for descriptor in files.values():
            os.close(descriptor)


def _nothing(record: logging.LogRecord) -> bool:
    return False


def _console_of(handler: logging.Handler) -> Any:
    """The standard stream that a handler writes to, if it does."""
    stream = getattr(handler, "stream", None)
    standard = (sys.__stdout__, sys.__stderr__, console.real(sys.stdout), console.real(sys.stderr))
    return stream if stream is not None and console.real(stream) in standard else None


def _already_shown_on(record: logging.LogRecord) -> Any:
    """The stream on which a library's own handler has shown this record on its way to the root."""
    logger = logging.getLogger(record.name)
    while logger.parent is not None:
        for handler in logger.handlers:
            if record.levelno >= handler.level and (stream := _console_of(handler)) is not None:
                return stream
        logger = logger.parent
    return None


def chosen_level(verbose: bool = False) -> int:
    name = os.environ.get("LOGLEVEL", "").upper() or "INFO"
    level = int(name) if name.isdecimal() else logging.getLevelNamesMapping().get(name)
    if level is None:
        raise OnwardError(f"LOGLEVEL is `{name}`. Set it to DEBUG, INFO, WARNING or ERROR.")
    return logging.DEBUG if verbose else level


class Logging:
    """What `setup_logging` returns. Close it, or use it in `with`, to undo the set-up."""

    def __init__(self, logs: Logs | None) -> None:
        self._logs = logs

    def close(self) -> None:
        if self._logs is not None:
            self._logs.undo()

    def __enter__(self) -> "Logging":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def setup_logging(dir: str | os.PathLike[str] | None = None, *, verbose: bool = False) -> Logging:
    """Set up the root logger for one rank or many. No other rank needs to call.

    The console shows the first rank of each machine, and warnings and errors from every rank.
    `dir`, a folder or an fsspec URL, gets `log.txt` with the same for rank 0, and
    `logs/rank-N.txt` with all of each rank's messages. What other ranks print goes to their file
    instead of the console. A second call replaces the first. Inside a run, it changes nothing.
    """
    if Logs.active is not None and Logs.active.of_run:
        return Logging(None)
    return Logging(Logs(dir, chosen_level(verbose)))
