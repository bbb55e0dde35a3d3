"""Log files at a URL."""

import logging
import shutil
import tempfile
import threading
from pathlib import Path

from onward.storage import GrowingFile, Location

PERIOD_SECONDS = 10.0


class Upload:
    """Sends log files to a URL. They are written in `spool`, and a thread sends what is new."""

    def __init__(self, url: str, names: list[str]) -> None:
        location = Location(url)
        self.spool = Path(tempfile.mkdtemp(prefix="onward-logs-"))
        self._files = {name: GrowingFile(location / name) for name in names}
        self._earlier: dict[
            str, int
        ] = {}  # Each remote file's size before this process added to it.
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._loop, name="onward-logs", daemon=True)
        self._thread.start()

    def _loop(self) -> None:
        while not self._ended.wait(PERIOD_SECONDS):
            self._send(last=False)

    def _send(self, last: bool) -> Exception | None:
        """Append the new bytes to each remote file. Returns the error, if there was one."""
        try:
            for name, file in self._files.items():
                earlier = self._earlier.setdefault(name, file.size())
                with (self.spool / name).open("rb") as local:
                    local.seek(file.size() - earlier)
                    file.append(local.read())
                if last:
                    file.join_parts()
        except Exception as error:
            # Each remote file system has its own errors. The next call sends these bytes again.
            return error
        return None

    def finish(self) -> None:
        """Send the rest, trying three times. If that fails, the files are left in the spool."""
        self._ended.set()
        self._thread.join()
        error = self._send(last=True) and self._send(last=True) and self._send(last=True)
        if error:
            logging.getLogger("onward").error(
                "The logs were not uploaded (%s). They are in %s.", error, self.spool
            )
        else:
            shutil.rmtree(self.spool, ignore_errors=True)
