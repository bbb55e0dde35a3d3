"""The mirror, against a real S3 server."""

import contextlib
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import onward
from onward import OnwardError
from onward.rundir import mirror
from onward.storage import Location

import toys
from processes import command, launch, wait_for
from toys import toy


@pytest.fixture(params=["folder", "s3"])
def place(request):
    return request.getfixturevalue("bucket").url + "/a" if request.param == "s3" else "copies"


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr(mirror, "RETRY_SECONDS", 0.01)
    monkeypatch.setattr(mirror, "PERIOD_SECONDS", 0.05)


def test_on_an_empty_machine_the_same_command_resumes_from_the_mirror(torch_kit, place):
    def draw(run, step, model):
        (run.dir / "media" / f"{step.index}.txt").write_text("a picture")

    unbroken, weights = toys.train(torch_kit, dir="unbroken")
    options = {"mirror": place, "checkpoint_every": 1, "keep": 2, "at_step": draw}
    for step in (2, 5):
        with pytest.raises(SystemExit):
            toys.train(torch_kit, stop_at=step, **options)
        shutil.rmtree("run")
    assert toys.train(torch_kit, **options)[0] == unbroken
    assert [a["from_step"] for a in onward.open_run("run").journal()["attempts"]] == [0, 2, 5]
    assert (
        len(list(Path("run/media").iterdir())),
        Path("run/log.txt").read_text().count("Paused"),
    ) == (8, 2)

    url = f"{place if '://' in place else Path(place).absolute().as_uri()}/run"
    copy, model = onward.open_run(url), torch_kit.net()
    assert (copy.metrics, copy.checkpoints, copy.status) == (unbroken["rows"], [7, 8], "finished")
    assert (copy.config, copy.load(model=model)) == ({"epochs": 2}, 8)
    np.testing.assert_equal(torch_kit.weights(model), weights)
    for source in (
        url,
        f"{url}/checkpoints/step-00000008",
        f"{url}/checkpoints/step-00000008/model.safetensors",
    ):
        with onward.start(weights=source) as run:
            run.track(model=(model := torch_kit.net()))
        np.testing.assert_equal(torch_kit.weights(model), weights)
    with onward.start(onward.parse_args(argv=["--resume", url, "--eval-only"])) as run:
        assert (run.resumed, run.config) == (True, {"epochs": 2})
    assert command("verify", url).returncode == 0


def test_a_kill_and_a_lost_disk_on_two_ranks(bucket):
    options = {"mirror": bucket.url, "checkpoint_every": 2, "log_every": 1, "epochs": 9}
    job = launch(toy, 2, pause=0.3, **options)
    wait_for(lambda: len(Location(f"{bucket.url}/run/checkpoints").files()) >= 6)
    job.send(9)
    job.wait()
    shutil.rmtree("run")
    job = launch(toy, 2, **options)
    unbroken = launch(toy, 2, dir="unbroken", epochs=9).results()[0][0]
    assert (job.results()[0][0], "Resuming" in job.output) == (unbroken, True)
    assert onward.open_run(f"{bucket.url}/run").metrics == unbroken["rows"]


def test_an_outage_in_mid_upload_stalls_nothing_and_is_caught_up(bucket, capsys):
    direct = bucket.url + "/run"
    with onward.start(dir="run", mirror=bucket.url, checkpoint_every=1) as run:
        run.track(weights=(weights := np.zeros(200_000)))
        for step in run.steps(steps=9):
            weights += 1
            run.log(index=step.index)
            if step.index == 1:
                wait_for(
                    lambda: "checkpoints/step-00000001/manifest.json" in Location(direct).files()
                )
                bucket.cut_after = bucket.sent + 800_000
            if step.index == 2:
                wait_for(lambda: bucket.down)
            if step.index == 7:
                wait_for(lambda: "The mirror failed" in Path("run/log.txt").read_text())
                bucket.down = False
    assert onward.open_run(direct).checkpoints == [7, 8, 9]
    assert onward.open_run(direct).metrics == onward.open_run("run").metrics
    assert len(Location(f"{direct}/checkpoints").files()) == 6


def test_a_finished_run_says_that_its_mirror_failed_and_the_same_command_mends_it(bucket):
    def script(outage):
        with onward.start(dir="run", mirror=bucket.url) as run:
            for _ in run.steps(steps=2):
                pass
            bucket.down = outage

    with pytest.raises(OnwardError, match="The mirror is not up to date"):
        script(True)
    with pytest.raises(OnwardError, match="The mirror cannot be read"):
        onward.start(dir="other", mirror=bucket.url)
    bucket.down = False
    script(False)
    assert onward.open_run(f"{bucket.url}/run").status == "finished"


def test_only_new_bytes_are_sent(bucket):
    def script(**settings):
        with (
            contextlib.suppress(SystemExit),
            onward.start(dir="run", mirror=bucket.url, **settings) as run,
        ):
            run.track(weights=np.zeros(250_000))
            for step in run.steps(steps=4):
                run.log(text="x" * (0 if step.index else 2_000_000))

    script(stop_at=2)
    first = bucket.sent
    script(stop_at=2)
    assert (4e6 < first < 9e6, bucket.sent - first < 1e6) == (True, True)


def test_fresh_sets_the_mirrors_copy_aside_too(place):
    for steps in (3, 1):
        with onward.start({"steps": steps}, dir="run", mirror=place, fresh=True) as run:
            for _ in run.steps(steps=steps):
                pass
    assert [onward.open_run(f"{place}/{name}").checkpoints for name in ("run", "run.old-1")] == [
        [1],
        [3],
    ]


def test_a_mirror_slower_than_the_rotation_still_gets_whole_checkpoints(monkeypatch):
    upload, taken = Location.upload, []

    def slowly(self, file):
        before = len(taken)
        wait_for(lambda: len(taken) > before + 3 or "end" in taken)
        upload(self, file)

    monkeypatch.setattr(Location, "upload", slowly)
    with onward.start(dir="run", mirror="copies", checkpoint_every=1, keep=1) as run:
        run.track(a={}, b={})
        for step in run.steps(steps=2000):
            taken.append(step.index)
            if list(Path("copies").glob("run/checkpoints/*/manifest.json")):
                break
        taken.append("end")
    assert len(taken) < 2000


def on_a_machine(name, mirror):
    import socket

    socket.gethostname = lambda: name
    with onward.start(dir="run", mirror=mirror, checkpoint_every=1) as run:
        for step in run.steps(steps=4):
            run.log(host=name)
            while (name, step.index) == ("first", 2) and not Path("../go").exists():
                time.sleep(0.01)


def test_of_two_jobs_with_their_own_disks_the_later_has_the_mirror():
    def start(name):
        Path(name).mkdir()
        return launch(on_a_machine, 1, "none", cwd=Path(name).absolute(), name=name, mirror="../m")

    def hosts(run):
        return [row["host"] for row in onward.open_run(run).metrics]

    first = start("first")
    wait_for(Path("m/run/checkpoints/step-00000002/manifest.json").exists)
    wait_for(lambda: '"step": 2' in Path("m/run/run.json").read_text())
    start("second").succeed()
    Path("go").touch()
    assert "not up to date: a job that started on second at" in first.wait().output
    assert hosts(Path("m/run").absolute().as_uri()) == ["first", "first", "second", "second"]
    assert (hosts("first/run"), first.statuses) == (["first"] * 4, [1])


def test_a_launch_that_is_refused_leaves_the_mirror_alone():
    def script(name):
        with onward.start(dir="run", mirror="copies") as run:
            run.track(**{name: {}})
            for _ in run.steps(steps=1):
                pass

    script("a")
    before = Path("copies/run/run.json").read_text()
    with pytest.raises(OnwardError, match="`b` is tracked"):
        script("b")
    assert Path("copies/run/run.json").read_text() == before
