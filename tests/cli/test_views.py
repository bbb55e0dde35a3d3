"""The commands that read runs."""

import contextlib
import csv
import io
import json
import logging
import math
import os
import pty
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onward
from onward.cli.views.curves import thinned

from processes import Job, clean_environment, command, launch, wait_for

HOSTILE = "=1+1 <img src=x onerror=alert(1)></script>[red]\x1b[2J"


def make(name, lr, seed=0, steps=5, note="plain", **settings):
    config = {"lr": lr, "note": note, "same": 1}
    options = {"dir": f"runs/{name}", "seed": seed, "best": "min loss", "framework": "none"}
    with contextlib.suppress(SystemExit), onward.start(config, **options, **settings) as run:
        for step in run.steps(steps=steps):
            run.log(loss=(lr if step.index > 1 else 1) * abs(3 - step.index) + seed)
            run.log_image(note, np.random.rand(2, 3, 4, 5))


@pytest.fixture
def runs():
    make("a", 0.5), make("b", 0.5, seed=2), make("c", 0.25, note=HOSTILE, stop_at=3)


def as_json(*words):
    done = command(*words, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout, parse_constant=pytest.fail)


def test_ls_shows_what_differs_sorts_filters_and_survives_a_damaged_folder(runs, write):
    write("runs/broken/run.json", "{")
    done = command("ls", "--sort", "-loss")
    header, *rows = (line.split() for line in done.stdout.splitlines())
    assert header == ["run", "status", "step", "age", "lr", "note", "seed", "best", "loss", "loss"]
    assert [row[:3] + row[-2:] for row in rows] == [
        ["b", "finished", "5/5", "2", "2.5"],
        ["a", "finished", "5/5", "0", "0.5"],
        ["c", "paused", "3/5", "0.25", "0.25"],
    ]
    assert ("broken" in done.stderr, "\x1b" in done.stdout) == (True, False)
    assert [run["name"] for run in as_json("ls", "-w", "lr>0.3", "-w", "run!=b*")] == ["a"]
    assert "Did you mean `loss`" in command("ls", "--sort", "los").stderr
    table = list(csv.DictReader(io.StringIO(command("ls", "--csv", "--sort", "run").stdout)))
    as_text = HOSTILE.replace("\x1b", r"\x1b")
    assert (table[2]["note"], table[1]["loss"]) == (f"'{as_text}", "2.5")
    group, _ = as_json("ls", "--seeds", "--sort", "run")
    assert (group["runs"], group["metrics"]["loss"]) == (2, {"mean": 1.5, "std": math.sqrt(2)})
    assert "1.5 ± 1.4" in command("ls", "--seeds").stdout


def on_a_terminal(*words, **variables):
    ours, theirs = pty.openpty()
    environment = clean_environment(**{"TERM": "xterm", "COLUMNS": 50, "LINES": 30, **variables})
    with subprocess.Popen([sys.executable, *words], env=environment, stdout=theirs, stderr=theirs):
        os.close(theirs)
        text = b""
        with contextlib.suppress(OSError):
            while part := os.read(ours, 65536):
                text += part
    os.close(ours)
    return text.decode()


@pytest.mark.parametrize("view", ["ls", "plot"])
def test_a_narrow_terminal_and_no_color_are_respected(runs, view):
    assert "\x1b[" in on_a_terminal("-m", "onward", view)
    plain = on_a_terminal("-m", "onward", view, NO_COLOR=1)
    assert "\x1b" not in plain
    assert max(len(line) for line in plain.splitlines() if not line.startswith("No room")) <= 50


def test_a_terminal_gets_a_live_bar_and_the_log_plain_lines(write):
    script = """
import onward, time
with onward.start(dir="run", log_every=2) as run:
    for step in run.steps(onward.Loader(range(4), 1), steps=6):
        time.sleep(0.11), run.log(loss=0.5), print("said", step.index)
"""
    text = on_a_terminal(str(write("a.py", script)), COLUMNS=100, NO_COLOR=1)
    bars = [part for part in text.split("\r\x1b[K") if part.startswith("step 4/6")]
    assert all(word in bars[0] for word in ("━", "/s", "left", "data", "loss 0.5"))
    assert ("\r\x1b[Ksaid 4\r\n" in text, "INFO step 4/6" in text) == (True, False)
    assert "step 4/6  loss 0.5" in Path("run/log.txt").read_text()


def test_reading_commands_import_no_framework(runs):
    for words in (
        ["ls"],
        ["show", "runs/a"],
        ["logs", "runs/a"],
        ["diff", "runs/a", "runs/b"],
        ["plot"],
        ["report"],
    ):
        done = command(*words, PYTHONPROFILEIMPORTTIME=1)
        imported = {line.rpartition("| ")[2].strip() for line in done.stderr.splitlines()}
        assert (done.returncode, imported & {"typer", "torch", "paddle"}) == (0, {"typer"})


def paused():
    with onward.start(onward.parse_args({"tag": "a"})) as run:
        for step in run.steps(steps=3):
            logging.info("step %d\nsecond line", step.index)
            time.sleep(0.02 * (1 + onward.dist.rank()))
            onward.dist.barrier()


def test_show_gives_a_command_that_continues_the_run():
    launch(paused, 1, "none", argv=["tag=$(touch made); x", "--fresh", "--stop-at", "1"]).wait()
    [folder] = Path("runs").iterdir()
    shown = as_json("show", folder)
    assert (shown["status"], shown["reason"], shown["checkpoints"]) == (
        "paused",
        "`stop_at` is 1",
        [1],
    )
    assert shown["continue"] in command("show", folder).stdout
    variables = {
        "PATH": Path(sys.executable).parent,
        "TEST_JOB": ".",
        "TEST_ARGUMENTS": "80047d942e",
    }
    subprocess.run(
        ["/bin/sh", "-c", shown["continue"]], env=clean_environment(**variables), check=True
    )
    assert [attempt["from_step"] for attempt in as_json("show", folder)["attempts"]] == [0, 1]
    assert not Path("made").exists()


def test_logs_merges_the_ranks_by_time():
    launch(paused, 2, argv=["--dir=run"]).succeed()
    records = [json.loads(line) for line in command("logs", "run", "--json").stdout.splitlines()]
    own = [record for record in records if record["text"].endswith("\nsecond line")]
    assert [record["text"].split()[2] for record in own] == list("001122")
    assert {record["rank"] for record in own} == {0, 1}
    assert "[rank 0]" not in command("logs", "run", "--rank", 1).stdout


def live():
    with onward.start(dir="run", log_every=1) as run:
        for step in run.steps(steps=3):
            run.log(loss=100 * step.index)
            while step.index == 1 and not Path("go").exists():
                time.sleep(0.01)


def test_a_live_run_can_be_listed_and_followed_to_its_end():
    job = launch(live, 1, "none").see("step 1/3")
    assert [(run["status"], run["step"]) for run in as_json("ls", "run")] == [("running", 1)]
    with contextlib.ExitStack() as stack:
        for view in ("logs", "plot"):
            words, output = (
                [sys.executable, "-m", "onward", view, "run", "-f"],
                stack.enter_context(open(view, "w")),
            )
            stack.enter_context(subprocess.Popen(words, stdout=output))
            wait_for(Path(view).read_text)
        Path("go").touch()
    job.succeed()
    assert (
        Path("logs").read_text().count("Starting")
        == Path("logs").read_text().count("Finished")
        == 1
    )
    assert "200" in Path("plot").read_text()


def test_diff_finds_the_first_step_that_parts(runs):
    found = as_json("diff", "runs/a", "runs/c")
    assert (found["config"]["lr"], found["metrics"]) == (
        [0.5, 0.25],
        {"step": 3, "name": "loss", "a": 0.5, "b": 0.25},
    )
    assert "part at step 3: loss is 0.5 and 0.25" in command("diff", "runs/a", "runs/c").stdout
    assert "same, up to step 5" in command("diff", "runs/a", "runs/a").stdout


def test_runs_at_a_url_read_the_same(bucket):
    make("a", 0.5, mirror=bucket.url), make("b", 0.25, mirror=bucket.url)
    assert [run["latest"] for run in as_json("ls", bucket.url)] == [
        run["latest"] for run in as_json("ls")
    ]
    assert as_json("plot", bucket.url) == as_json("plot")
    assert "Starting" in command("logs", f"{bucket.url}/a").stdout


@given(st.lists(st.floats(-9, 9) | st.just(math.nan), min_size=1, max_size=300), st.integers(1, 40))
def test_thinning_keeps_the_spikes(values, count):
    steps, kept = thinned((np.arange(len(values)), np.array(values)), count)
    finite = [value for value in values if not math.isnan(value)]
    assert len(kept) <= 2 * count + 2
    assert (min(kept, default=0), max(kept, default=0)) == (
        min(finite, default=0),
        max(finite, default=0),
    )
    assert [values[step] for step in steps] == kept.tolist()


@pytest.mark.skipif(not shutil.which("chromium"), reason="this needs Chromium")
def test_the_report_works_offline_in_a_browser(runs):
    from playwright.sync_api import expect, sync_playwright

    with onward.start(dir="runs/long") as run:
        for step in run.steps(steps=9000):
            run.log({"loss": 500.0 if step.index == 4321 else 1.0, HOSTILE: math.nan})
    assert command("report", "-o", "a.html").returncode == 0
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--no-first-run"]
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=flags
        ).new_page(offline=True)
        surprises = []
        page.on("pageerror", surprises.append), page.on("dialog", surprises.append)
        page.on(
            "request",
            lambda request: request.url[:4] in ("file", "data") or surprises.append(request),
        )
        page.goto(Path("a.html").absolute().as_uri())
        chart = page.locator(".chart").first
        lines = chart.locator(".scatterlayer .trace")
        expect(lines).to_have_count(4)
        assert chart.evaluate("c => [Math.max(...c.data[3].y), c.data[3].y.length < 2100]") == [
            500,
            True,
        ]
        page.locator("input.run").last.uncheck()
        expect(lines).to_have_count(3)
        chart.hover(), chart.hover(position={"x": 200, "y": 100})
        expect(chart.locator(".hoverlayer")).to_contain_text("lr=0.5 seed=2")
        page.locator("#smoothing").fill("0.5")
        expect(lines).to_have_count(6)
        assert chart.evaluate("c => c.data[1].y[1]") == pytest.approx((3 * 0.5 + 2) / 1.5)
        page.locator("#log").check()
        assert chart.evaluate("c => c.layout.yaxis.type") == "log"
        assert {HOSTILE, "speed/step_seconds"} < {*page.locator("#charts h2").all_text_contents()}
        assert page.locator("img").evaluate_all("all => all.map(i => i.naturalWidth)") == [12] * 13
        assert (
            command("report", "-o", "b.html", "--seeds", "--x", "time", "--smooth", 0.5).returncode
            == 0
        )
        page.goto(Path("b.html").absolute().as_uri())
        expect(chart.locator(".legendtext").first).to_contain_text("seed")
        expect(chart.locator(".xtitle")).to_have_text("time (s)")
        assert "tonexty" in chart.evaluate("c => c.data.map(line => line.fill)")
    assert surprises == []


def test_ls_tells_all_different_runs_apart_and_counts_each_seed_once():
    def script(name, lr, **settings):
        with onward.start({"lr": lr}, dir=f"runs/{name}", framework="none", **settings) as run:
            for _ in run.steps(onward.Loader(range(1), 1, micro_batch_size=1), steps=1):
                run.log(lr=0.0)

    script("a", 0.1), script("a", 0.1, fresh=True), script("b", 0.1, seed=1)
    script("c", 0.1, exact=True), script("d", 0.001)
    assert [group["runs"] for group in as_json("ls", "--seeds", "--sort", "run")] == [2, 1, 1]
    assert [run["name"] for run in as_json("ls", "-w", "lr<0.01")] == ["d"]
    assert command("ls", "--csv").stdout.splitlines()[0].count(",lr,") == 1
    assert len(as_json("ls", "-w", "last lr=0")) == 5


def test_a_constant_curve_and_a_damaged_line_spoil_no_plot(runs):
    path = Path("runs/a/metrics.jsonl")
    path.write_text('{"step":1,"lr":0.001}\n{"step":\n{"step":2,"lr":0.001}\n')
    done = command("plot", "--log")
    assert (done.returncode, f"{path} is damaged" in done.stderr) == (0, True), done.stderr
    assert as_json("plot", "-m", "lr") == {"lr": {"a": [[1, 2], [0.001, 0.001]]}}


def test_the_command_that_show_gives_holds_after_the_config_file_was_edited(write):
    write("c.yaml", "lr: 1\nlayers: [1, 2, 3]")
    script = """
import onward
with onward.start(onward.parse_args("c.yaml")) as run:
    for step in run.steps(steps=2):
        run.log(config=str(run.config.to_dict()))
"""
    Job([write("a.py", script), "~layers.0", "--stop-at=1"], framework="none").wait()
    write("c.yaml", "lr: 2\nlayers: [1, 2, 3]")
    [folder] = Path("runs").iterdir()
    environment = clean_environment(PATH=Path(sys.executable).parent)
    subprocess.run(["/bin/sh", "-c", as_json("show", folder)["continue"]], env=environment)
    logged = [row["config"] for row in onward.open_run(folder).metrics]
    assert logged == [str({"lr": 1, "layers": [2, 3]})] * 2
