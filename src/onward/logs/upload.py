"""Log files at a URL."""

import logging
import shutil
import tempfile
import threading
from pathlib import Path

from onward.storage import GrowingFile, Location

PERIOD_SECONDS = 10.0


class Upload:
    """They are written to a scratch folder, and sent on from there on a timer."""

    def __init__(self, url: str, names: list[str]) -> None:
        store = Location(url)
        self.spool = Path(tempfile.mkdtemp(prefix="onward-logs-"))
        self._files = {name: GrowingFile(store / name) for name in names}
        self._earlier: dict[str, int] = {}  # What other processes had written to each before.
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._loop, name="onward-logs", daemon=True)
        self._thread.start()

    def _loop(self) -> None:
        while not self._ended.wait(PERIOD_SECONDS):
            self._send(last=False)

    def _send(self, last: bool) -> Exception | None:
        try:
            for name, file in self._files.items():
                earlier = self._earlier.setdefault(name, file.size())
                with (self.spool / name).open("rb") as local:
                    local.seek(file.size() - earlier)
                    file.append(local.read())
                if last:
                    file.join_parts()
        except Exception as error:  # Stores raise errors of their own. The bytes wait in the spool.
            return error
        return None

    def finish(self) -> None:
        self._ended.set()
        self._thread.join()
        error = self._send(last=True) and self._send(last=True) and self._send(last=True)
        if error:
            logging.getLogger("onward").error(
                "The logs were not uploaded (%s). They are in %s.", error, self.spool
            )
        else:
            shutil.rmtree(self.spool, ignore_errors=True)
