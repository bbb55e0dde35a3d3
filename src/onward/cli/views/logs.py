"""`onward logs`: the logs of all ranks, merged by time."""

import datetime
import re
import time
from typing import Any

from onward.cli.views import output
from onward.errors import OnwardError
from onward.rundir.reader import RunReader

_START = re.compile(r"^(\d{4}-\d\d-\d\dT[\d:.]+[+-]\d\d:\d\d) (\w+) \[rank (\d+)\] ", re.MULTILINE)
_FOLLOW_SECONDS = 0.5


def _records(text: str) -> list[dict[str, Any]]:
    """Split a log at each line that begins with a time, so that a traceback stays whole."""
    parts = _START.split(text)[1:]
    return [
        {
            "time": parts[at],
            "level": parts[at + 1],
            "rank": int(parts[at + 2]),
            "text": parts[at + 3].rstrip("\n"),
        }
        for at in range(0, len(parts), 4)
    ]


def logs(place: str, ranks: list[int], follow: bool, as_json: bool) -> None:
    run, read = RunReader(place), dict[str, int]()
    if ranks and max(ranks) >= max(each.ranks for each in run.metadata.attempts):
        raise OnwardError(f"{place} never had a rank {max(ranks)}.")
    while True:
        live, records = follow and run.status == "running", []
        for name in run.files("logs"):
            new = run.read(name, read.get(name, 0))
            whole = new[: new.rfind(b"\n") + 1]
            read[name] = read.get(name, 0) + len(whole)
            records += _records(whole.decode(errors="replace"))
        records.sort(key=lambda record: datetime.datetime.fromisoformat(record["time"]))
        for record in (each for each in records if not ranks or each["rank"] in ranks):
            if as_json:
                output.print_json(record, indent=None)
            else:
                print(output.printable("{time} {level} [rank {rank}] {text}".format(**record)))
        if not live:
            return
        print(end="", flush=True)
        time.sleep(_FOLLOW_SECONDS)
