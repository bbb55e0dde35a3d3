"""Text logs on the console, in files and at a URL, from one rank or several."""

import datetime
import logging
import re
import sys
import warnings
from pathlib import Path

import fsspec
import pytest

import onward
from onward import dist
from onward.logs import upload
from onward.storage import GrowingFile, Location

from processes import launch, wait_for


def talking():
    logging.basicConfig()
    onward.setup_logging("first")
    onward.setup_logging("out")
    logging.getLogger().addHandler(logging.StreamHandler(sys.stdout))
    logging.getLogger("library").addHandler(logging.StreamHandler())
    rank = dist.rank()
    logging.info("<info%d>", rank)
    logging.debug("<debug>")
    logging.getLogger("library").warning("<library%d>", rank)
    logging.warning("<warning%d>", rank)
    warnings.warn("<" + f"python{rank}>", stacklevel=1)
    print(f"<print{rank}>")
    dist.print(f"<main{rank}>")
    dist.print(f"<forced{rank}>", force=True)


def said(text):
    return " ".join(sorted(re.findall(r"<([a-z]+\d?)>", text)))


def test_each_line_reaches_each_of_its_destinations_once(framework):
    job = launch(talking, 2, framework).succeed()
    assert said(job.outputs[0]) == "forced0 info0 library0 main0 print0 python0 warning0"
    assert said(job.outputs[1]) == "forced1 library1 python1 warning1"
    assert re.search(r"WARNING \[rank 1\] talking.py:\d+ <warning1>", job.outputs[1])
    assert (
        said(Path("out/log.txt").read_text())
        == "info0 library0 library1 python0 python1 warning0 warning1"
    )
    rank_log = Path("out/logs/rank-1.txt").read_text()
    assert said(rank_log) == "forced1 info1 library1 main1 print1 python1 warning1"
    assert datetime.datetime.fromisoformat(rank_log.split()[0]).tzinfo is not None
    assert Path("first/log.txt").read_text() == ""


def test_a_run_also_records_prints_and_exceptions_and_undoes_it_all(capsys):
    root = logging.getLogger()
    before = (sys.stdout, sys.stderr, root.level, list(root.handlers), warnings.showwarning)

    def script():
        with onward.start(dir="run"):
            onward.setup_logging("elsewhere").close()
            print("10%\r50%\r<printed>")
            print("<unfinished>", end="", file=sys.stderr)
            raise KeyError("<" + "raised>")

    with pytest.raises(KeyError):
        script()
    assert (sys.stdout, sys.stderr, root.level, root.handlers, warnings.showwarning) == before
    text = Path("run/log.txt").read_text()
    assert (said(text), "50%" in text) == ("printed raised unfinished", False)
    assert said("".join(capsys.readouterr())) == "printed unfinished"


def test_loglevel_and_verbose_show_debug_messages(monkeypatch, capsys):
    with onward.start(onward.parse_args(argv=["--verbose"])):
        logging.debug("<flag>")
    monkeypatch.setenv("LOGLEVEL", "debug")
    with onward.setup_logging():
        logging.debug("<variable>")
    assert said(capsys.readouterr().err) == "flag variable"


def test_a_bucket_that_cannot_append_and_fails_for_a_while_loses_no_line(bucket, monkeypatch):
    monkeypatch.setattr(upload, "PERIOD_SECONDS", 0.01)
    for part in range(2):
        with onward.setup_logging(f"{bucket.url}/logs"):
            for n in range(8):
                logging.info("line %d %s", 8 * part + n, "x" * 20_000)
                sent, bucket.down = bucket.sent, (part, n) == (0, 4)
                wait_for(lambda: bucket.refused if bucket.down else bucket.sent > sent + 20_000)  # noqa: B023
    with fsspec.open(f"{bucket.url}/logs/log.txt", "r") as file:
        assert re.findall(r"line (\d+)", file.read()) == [str(n) for n in range(16)]


def test_traffic_is_linear_in_the_size_of_a_growing_file(monkeypatch):
    written, write = [], Location.write
    monkeypatch.setattr(
        Location, "write", lambda self, data: written.append(len(data)) or write(self, data)
    )
    file, lines = GrowingFile(Location("log.txt")), [b"%09d\n" % n for n in range(600)]
    for line in lines:
        file.append(line)
    assert GrowingFile(Location("log.txt")).read() == b"".join(lines)
    assert sum(written) <= 3 * 6000
    file.cut(5555)
    assert GrowingFile(Location("log.txt")).read() == b"".join(lines)[:5555]


def leaving(url):
    onward.setup_logging(url)
    logging.info("<last>")


def test_a_url_is_flushed_at_exit(bucket):
    launch(leaving, 1, "none", url=bucket.url).succeed()
    assert said(Location(f"{bucket.url}/log.txt").read().decode()) == "last"
