"""The `logging` handler that sends each rank's records to the console and to the log files."""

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

# Where a record can go: the console, `log.txt`, and this rank's `logs/rank-N.txt`.
_CONSOLE, _MAIN_FILE, _RANK_FILE = "console", "main file", "rank file"
_EVERYWHERE = (_CONSOLE, _MAIN_FILE, _RANK_FILE)
_DESTINATIONS = "onward_destinations"

# Pass one of these as a record's `extra` to limit where the record goes.
NOT_ON_CONSOLE = {_DESTINATIONS: (_MAIN_FILE, _RANK_FILE)}
OWN_FILE_ONLY = {_DESTINATIONS: (_RANK_FILE,)}


class Logs(logging.Handler):
    """The handler of a run or of `setup_logging`.

    Making one installs it on the root logger, in place of any earlier one. `undo` removes it.
    """

    active: "Logs | None" = None  # The one that is installed. A process has one root logger.

    def __init__(
        self,
        folder: str | os.PathLike[str] | None,
        level: int,
        *,
        printed: bool = False,
        scrub: Callable[[str], str] = str,
    ) -> None:
        """Install the handler.

        Args:
            folder: The folder or URL for the log files, or None to write no files.
            level: The lowest level that is logged.
            printed: Whether the files also get everything that is printed, as a run's files do.
            scrub: Removes secrets from each record, and from each printed line that is stored.
        """
        if Logs.active is not None:
            Logs.active.undo()
        super().__init__(level)
        self.of_run = printed
        self._scrub = scrub
        self._rank, self._is_distributed = world.rank(), world.is_distributed()
        self._on_console = world.is_node_main()
        self._owner_pid = os.getpid()
        self._upload: Upload | None = None
        self._files: dict[str, int] = {}  # The descriptor of each destination that is a file.
        if folder is not None:
            self._open(os.fspath(folder))

        root = logging.getLogger()
        self._muted: set[logging.Handler] = set()
        self._root_level = root.level
        root.setLevel(level)
        root.handlers.insert(0, self)  # First, so that it can mute the others in time.
        # `logging` has no public way to ask whether it already captures warnings.
        earlier_hook = logging._warnings_showwarning  # type: ignore[attr-defined]  # noqa: SLF001
        self._captured = earlier_hook is not None
        logging.captureWarnings(True)
        self._taps: dict[str, console.Tap] = {}
        if printed or not self._on_console:
            self._tap("stdout", shown=self._on_console)
        if printed:
            self._tap("stderr", shown=True)
        Logs.active = self
        at_exit.register(self.undo)

    def _open(self, folder: str) -> None:
        names = {_RANK_FILE: f"logs/rank-{self._rank}.txt", _MAIN_FILE: "log.txt"}
        if "://" in folder:  # A file at a URL can have only one writer, so rank 0 has `log.txt`.
            names = names if self._rank == 0 else {_RANK_FILE: names[_RANK_FILE]}
            self._upload = Upload(folder, list(names.values()))
        root = self._upload.spool if self._upload else Path(folder).expanduser()
        (root / "logs").mkdir(parents=True, exist_ok=True)
        # Unbuffered appends: a kill loses nothing, and the lines of several ranks do not mix.
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        self._files = {key: os.open(root / name, flags, 0o666) for key, name in names.items()}

    def _tap(self, name: str, shown: bool) -> None:
        def record(line: str) -> None:
            self._write_to_files(time.time(), f"PRINT [rank {self._rank}] {line}", self._rank == 0)

        self._taps[name] = console.Tap(getattr(sys, name), record, shown=shown)
        setattr(sys, name, self._taps[name])

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._emit(record)
        except Exception:
            self.handleError(record)

    def _emit(self, record: logging.LogRecord) -> None:
        # Mute the root logger's other console handlers, which would show each record again.
        for other in logging.getLogger().handlers:
            if other not in self._muted and _console_of(other) is not None:
                other.addFilter(_reject_all)
                self._muted.add(other)
        if (
            record.levelno < logging.INFO
            and record.name != "onward"
            and is_library(record.pathname)
        ):
            return  # Only the script's debug messages and onward's are wanted.
        shown_on = _already_shown_on(record)
        if isinstance(shown_on, console.Tap) and shown_on.is_recording:
            return  # The tap has already written it to the files, as printed text.
        destinations = getattr(record, _DESTINATIONS, _EVERYWHERE)
        serious = record.levelno >= logging.WARNING
        source, text = f"{record.filename}:{record.lineno} ", self.format(record).rstrip()
        rank = f"[rank {self._rank}] "
        if _CONSOLE in destinations and shown_on is None and (serious or self._on_console):
            clock = time.strftime("%H:%M:%S", time.localtime(record.created))
            named = rank if self._is_distributed and (serious or self._rank) else ""
            # A captured warning begins with its own place.
            where = "" if record.name in ("onward", "py.warnings") else source
            line = self._scrub(f"{clock} {record.levelname} {named}{where}{text}\n")
            console.write(console.real(sys.stderr), line)
        in_main = _MAIN_FILE in destinations and (serious or self._rank == 0)
        self._write_to_files(record.created, f"{record.levelname} {rank}{source}{text}", in_main)

    def _write_to_files(self, created: float, text: str, in_main: bool) -> None:
        moment = datetime.datetime.fromtimestamp(created).astimezone()
        line = f"{moment.isoformat(timespec='milliseconds')} {self._scrub(text)}\n"
        for destination, descriptor in self._files.items():
            if destination == _RANK_FILE or in_main:
                try:
                    os.write(descriptor, line.encode(errors="backslashreplace"))
                except OSError:
                    # A full disk must not make `print` raise. The next checkpoint will report it.
                    continue

    def undo(self) -> None:
        """Put logging and the standard streams back as they were, and finish the files."""
        if Logs.active is not self or os.getpid() != self._owner_pid:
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
            other.removeFilter(_reject_all)
        files, self._files = self._files, {}
        for descriptor in files.values():
            os.close(descriptor)


def _reject_all(record: logging.LogRecord) -> bool:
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
    """DEBUG if `verbose`, or else the level in the LOGLEVEL variable, which defaults to INFO."""
    name = os.environ.get("LOGLEVEL", "").upper() or "INFO"
    level = int(name) if name.isdecimal() else logging.getLevelNamesMapping().get(name)
    if level is None:
        raise OnwardError(f"LOGLEVEL is `{name}`. Set it to DEBUG, INFO, WARNING or ERROR.")
    return logging.DEBUG if verbose else level
