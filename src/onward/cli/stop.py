"""`onward stop`."""

from pathlib import Path

from onward.errors import OnwardError
from onward.rundir.metadata import STOP_FILE
from onward.rundir.reader import RunReader


def stop(folder: Path) -> None:
    if (status := RunReader(folder).status) != "running":
        raise OnwardError(f"{folder} is {status}, so there is nothing to stop.")
    (folder / STOP_FILE).touch()
    print(f"Asked {folder} to save and exit after its step.")
