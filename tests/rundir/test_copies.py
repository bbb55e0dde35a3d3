"""Several machines take turns at a run, and each keeps its own copy beside the mirror."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onward
from onward import OnwardError
from onward.rundir import mirror
from onward.storage import Location

import processes
from processes import command, wait_for


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr(mirror, "RETRY_SECONDS", 0.01)


def count(machine, stop_at=None, mirror="../mirror", **options):
    """Train on the machine whose disk is the folder `machine`. `mirror=None` is an outage."""
    Path(machine).mkdir(exist_ok=True)
    options |= {"dir": "run", "checkpoint_every": 10, "stop_at": stop_at, "mirror": mirror}
    with contextlib.chdir(machine), contextlib.suppress(SystemExit), onward.start(**options) as run:
        run.track(total=(total := np.zeros(1)))
        for _ in run.steps(steps=100):
            total += 1
            run.log(total=total[0], machine=machine)
            np.save(run.dir / "media" / "latest.npy", total)


def machines(run):
    """The machine that took each ten steps. Every row must be there."""
    rows = onward.open_run(run).metrics
    assert [row["total"] for row in rows] == list(range(1, len(rows) + 1))
    return "".join(row["machine"] for row in rows[::10])


def content(folder):
    found = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in found}


def test_a_stale_machine_takes_the_mirrors_copy_however_many_launches_it_has_had():
    count("a", 10)
    count("b", 80)
    for _ in range(3):
        count("a", 10, mirror=None)
    count("a")
    assert machines("a/run") == machines("mirror/run") == "abbbbbbbaa"
    assert sorted(os.listdir("a")) == ["run"]
    [lines] = Path("mirror/run/superseded").glob("log-*.txt")
    assert lines.read_text().count("Paused") == 3


def test_a_copy_from_the_middle_of_an_attempt_is_behind_too():
    with onward.start(dir="run", mirror="mirror", checkpoint_every=1, keep=1) as run:
        for step in run.steps(steps=4):
            run.log(index=step.index)
            if step.index == 1:
                wait_for(lambda: onward.open_run("run").journal()["step"] == 1)
                shutil.copytree("run", "backup/run", ignore=shutil.ignore_patterns(".*"))
    with onward.start(dir="backup/run", mirror="mirror") as run:
        for _ in run.steps(steps=4):
            pytest.fail("The run is finished.")
    assert len(onward.open_run("mirror/run").metrics) == 4


@pytest.mark.parametrize(("local", "whole"), [(20, "abbbbaaaaa"), (70, "aaaaaaaaaa")])
def test_if_both_have_moved_on_nothing_is_overwritten(local, whole):
    count("a", 10)
    count("b", 50)
    count("a", local, mirror=None)
    before = content("a/run"), content("mirror/run")
    with pytest.raises(OnwardError, match=f"folder to step {local}, and the mirror to step 50"):
        count("a")
    assert (content("a/run"), content("mirror/run")) == before
    count("a", resume=True)
    assert machines("a/run") == machines("mirror/run") == whole
    kept = content("a/run.old-1") if local < 50 else content("mirror/run.old-1")
    assert kept == before[local > 50]


def test_checkpoints_that_never_reached_the_mirror_are_kept_aside_when_it_has_gone_on(monkeypatch):
    count("a", 10)
    with monkeypatch.context() as patch:
        patch.setattr(Location, "upload", lambda *_: 1 / 0)  # The attempt is only announced.
        with pytest.raises(OnwardError, match="not up to date"):
            count("a")
    count("b", 30)
    count("a")
    assert (machines("mirror/run"), machines("a/run.old-1")) == ("abbaaaaaaa", "a" * 10)


def test_a_launch_that_took_no_step_elsewhere_does_not_count_as_moving_on():
    count("a", 10)
    count("a", 50, mirror=None)
    count("b", 10)
    count("a")
    assert machines("mirror/run") == "a" * 10
    assert onward.open_run("mirror/run").read("log.txt") in Path("a/run/log.txt").read_bytes()


def test_a_mirror_that_comes_back_in_mid_run_is_not_overwritten_either(monkeypatch):
    from onward.rundir import claim

    with onward.start(dir="run", mirror="mirror", checkpoint_every=1) as run:
        for step in run.steps(steps=4):
            if step.index == 1:
                wait_for(lambda: onward.open_run("run").journal()["step"] == 1)
                shutil.copytree("run", "backup/run", ignore=shutil.ignore_patterns(".*"))
    before = content("mirror/run")
    monkeypatch.setattr(claim._Claimant, "_read_mirror", lambda _: None)
    with (
        pytest.raises(OnwardError, match="it has step 4, which this folder did not go on from"),
        onward.start(dir="backup/run", mirror="mirror") as run,
    ):
        for _ in run.steps(steps=9):
            pass
    assert content("mirror/run") == before


def test_a_damaged_local_checkpoint_costs_the_mirror_nothing():
    count("a", 30)
    next(Path("a/run/checkpoints/step-00000030").glob("*.safetensors")).write_bytes(b"")
    count("a", 25)
    count("b")
    assert machines("b/run") == "aaabbbbbbb"


TURNS = st.tuples(st.sampled_from("abc"), st.integers(1, 9), st.sampled_from([None, "../mirror"]))


@settings(max_examples=6)
@given(st.lists(TURNS, max_size=6))
def test_after_any_turns_the_run_ends_with_every_row(tmp_path_factory, turns):
    with contextlib.chdir(tmp_path_factory.mktemp("turns")):
        for machine in "abc":
            count(machine, 10)
        reached = 10
        for machine, tens, place in turns:
            count(machine, 10 * tens, place, resume=True)
            assert (now := onward.open_run("mirror/run").checkpoints[-1]) >= reached
            assert len(machines("mirror/run")) * 10 == (reached := now)
        count("d")
        assert len(machines("d/run")) == len(machines("mirror/run")) == 10


def test_a_file_that_is_rewritten_at_the_same_size_is_copied_and_no_other(monkeypatch):
    count("a", 20)
    Path("a/run/media/still.txt").write_text("the same")
    count("a", 20)
    count("a", mirror=None)
    upload, sent = Location.upload, []
    monkeypatch.setattr(Location, "upload", lambda to, file: sent.append(file) or upload(to, file))
    count("a")
    assert np.load("mirror/run/media/latest.npy") == 100
    assert {file.name for file in sent if file.parent.name == "media"} == {"latest.npy"}


def test_a_mirror_reads_alike_by_path_and_by_url():
    count("a", 10)
    count("a", 50)
    Path("mirror/run/checkpoints/step-00000060").mkdir()  # On its way.
    by_path, by_url = "mirror/run", Path("mirror/run").absolute().as_uri()
    for words in (["logs"], ["verify"], ["export", "--step", "last"]):
        first, second = (command(*words, place) for place in (by_path, by_url))
        assert (first.returncode, first.stdout) == (second.returncode, second.stdout)
    for stored in map(onward.open_run, (by_path, by_url)):
        assert (len(stored.metrics), stored.checkpoints) == (50, [30, 40, 50])
        assert stored.load(total=np.zeros(1)) == 50
        assert stored.read("log.txt", -9) == stored.read("log.txt")[-9:]


def test_a_download_of_a_mirror_can_be_continued():
    count("a", 10)
    count("a", 50)
    shutil.copytree("mirror", "b")
    count("b", mirror=None)
    assert machines("b/run") == "aaaaabbbbb"


@pytest.fixture
def sftp(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # The client must not offer the user's own keys.
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    (served := tmp_path / "served").mkdir()
    words = [sys.executable, Path(processes.__file__).with_name("sftp.py"), served]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as server:
        yield f"sftp://me:hunter22@127.0.0.1:{int(server.stdout.readline())}/runs"
        server.kill()


def test_over_sftp_machines_take_turns_and_start_afresh(sftp):
    for machine, step in (("a", 10), ("b", 60), ("a", None)):
        count(machine, step, sftp)
    assert machines(f"{sftp}/run") == "abbbbbaaaa"
    count("a", 10, sftp, fresh=True)
    assert onward.open_run(f"{sftp}/run.old-1").checkpoints == [80, 90, 100]
    assert b":hunter22@" not in b"".join(content("a").values())


def test_listings_go_past_one_page_and_large_files_go_in_parts(bucket):
    """S3 lists 1,000 keys at a time, and s3fs sends a file of 100 MiB or more in parts."""
    place, names = Location(f"{bucket.url}/run/media"), [f"{n}.txt" for n in range(1001)]
    place._filesystem.pipe({f"{place.path}/{name}": b"" for name in names})
    assert sorted(place.files()) == place.folders() == sorted(names)
    with open("large", "wb") as file:
        file.seek(100 << 20)
        file.write(b"end")
    (place / "large").upload(Path("large"))
    assert place._filesystem.info(f"{place.path}/large")["ETag"].endswith('-3"')
    assert (place / "large").read(100 << 20) == b"end"


def test_a_fetch_keeps_a_file_that_was_edited_after_the_last_attempt():
    count("a", 10)
    count("b", 20)
    Path("a/run/media/latest.npy").write_text("edited")
    os.utime("a/run/run.json", (0, 0))
    count("a", 20)
    assert Path("a/run/superseded/media/latest.npy").read_text() == "edited"
