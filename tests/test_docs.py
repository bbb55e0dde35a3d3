"""The examples in the docs, and those in `examples/`, run."""

import gzip
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import onward

from processes import Job, clean_environment, command, wait_for

ROOT = Path(__file__).absolute().parents[1]


def blocks_in(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


TUTORIAL, GUIDES = ROOT / "docs/tutorial.md", ROOT / "docs/guides"
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/**/*.md")) - {TUTORIAL})]


def typed(line, **variables):
    """Run a line of a page in a shell, in which `python` and `onward` are those of the tests."""
    path = f"{variables.pop('PATH', '')}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = clean_environment(**variables, PATH=path.lstrip(":"))
    return subprocess.run(["bash", "-c", line], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("page", [x for x in PAGES if blocks_in(x, "python")], ids=lambda x: x.name)
def test_a_pages_examples_run(page, write):
    script = write("train.py", "\n".join(blocks_in(page, "python")))
    Job([script]).succeed()
    if page.stem in ("meshes", "contrastive"):
        Job([script], ranks=2, ONWARD_FRESH=1).succeed()
    for line in blocks_in(page, "sh") if page.stem in ("lora", "searches") else ():
        assert (done := typed(line)).returncode == 0, done.stderr


def test_the_tutorial_from_its_first_script_to_its_fork(write):
    """It runs for fewer epochs than the page's, and forks at an earlier step."""
    plain, script = (x.replace("default=300", "default=45") for x in blocks_in(TUTORIAL, "python"))
    Job([write("plain.py", plain), "--epochs=1"]).succeed()
    killed = Job([write("train.py", script)], ONWARD_STOP_AT=1200)
    wait_for(lambda: list(Path("runs").glob("*/checkpoints/step-00000500")))
    killed.send(signal.SIGKILL)
    killed.wait()
    _, on_two_ranks, fork, compare = blocks_in(TUTORIAL, "sh")
    assert Job(["train.py"], ONWARD_STOP_AT=1260).wait().statuses == [75]
    for lines in (on_two_ranks, fork.replace("2000", "1200"), compare):
        assert (done := typed(f"set -e\n{lines}")).returncode == 0, done.stderr
    assert [
        each["ranks"]
        for each in onward.open_run(next(Path("runs").glob("train-*"))).journal()["attempts"]
    ] == [1, 1, 2]
    assert "The logged values part" in done.stdout


def test_the_guides_batch_script_requeues_a_run_that_has_paused(write):
    submit, batch_script = blocks_in(GUIDES / "slurm.md", "sh")
    write("bin/sbatch", '#!/bin/sh\necho "Submitted batch job 7"').chmod(0o755)
    write("bin/srun", "#!/bin/sh\n").chmod(0o755)
    write("bin/scontrol", '#!/bin/sh\necho "$@" > requeued').chmod(0o755)
    write(
        "train.py",
        "import onward\nwith onward.start(stop_at=1) as run:\n  for _ in run.steps(steps=2): pass",
    )
    variables = {"PATH": Path("bin").absolute(), "SLURM_GPUS_ON_NODE": 1, "SLURM_JOB_ID": 7}
    assert typed(batch_script, **variables).returncode == 75
    assert Path("requeued").read_text() == "requeue 7\n"
    assert typed(submit, **variables).returncode == 0


def test_every_setting_and_command_is_in_the_docs():
    from onward.config.settings import SETTINGS

    assert [
        name for name in SETTINGS if f"`{name}`" not in (ROOT / "docs/run.md").read_text()
    ] == []
    names = re.findall(
        r"^  (\w+) ", command("--help").stdout.partition("Commands:")[2], re.MULTILINE
    )
    assert sorted(names) == sorted(
        re.findall(r"^\| `(\w+)", (ROOT / "docs/command.md").read_text(), re.MULTILINE)
    )


@pytest.mark.parametrize(
    ("name", "words", "logged"),
    [
        ("fashion_mnist", ["data=.", "epochs=100", "batch_size=10"], "test/accuracy"),
        ("contrastive", ["batch_size=480"], "retrieval"),
        ("ppo", ["rollout=64", "passes=1"], "mean_return"),
        ("vit_paddle", ["epochs=1", "batch_size=400"], "test/top3"),
        ("detection", ["steps=4", "canvases.test=20"], "test/mAP"),
        ("metric_learning", ["iterations=4"], "unseen/auc"),
        ("gan", ["steps=4"], "distance"),
    ],
)
def test_an_example_takes_a_few_steps_and_resumes_exactly(name, words, logged, write):
    for split in ("train", "t10k"):
        write(
            f"{split}-images-idx3-ubyte.gz",
            gzip.compress(bytes(16) + np.random.default_rng(0).bytes(20 * 784)),
        )
        write(f"{split}-labels-idx1-ubyte.gz", gzip.compress(bytes(8) + bytes(range(10)) * 2))

    def train(folder, stop_at):
        argv = [
            ROOT / "examples" / name / "train.py",
            *words,
            f"--dir={folder}",
            f"--stop-at={stop_at}",
        ]
        job = Job(argv, framework="paddle" if "paddle" in name else "torch").wait()
        assert job.statuses == [75], job.output
        return onward.open_run(folder).metrics

    train("run", 2)
    rows = train("run", 4)
    assert rows == train("unbroken", 4)
    assert any(logged in row for row in rows)


def test_the_pretraining_example_sees_the_same_tokens_after_a_kill_and_on_two_ranks():
    words = [
        "width=8",
        "layers=1",
        "steps=60",
        "batch_size.ramp_steps=20",
        "code_share.from_step=30",
    ]
    argv = [ROOT / "examples/pretrain/train.py", *words, "--checkpoint-every=5"]

    def tokens(folder):
        return [(x["rows"], x["token_sum"]) for x in onward.open_run(folder).metrics if "rows" in x]

    Job([*argv, "--dir=unbroken"]).succeed()
    killed = Job([*argv, "--dir=run", "--stop-at=25"])
    wait_for(lambda: list(Path("run").glob("checkpoints/step-*")))
    killed.send(signal.SIGKILL)
    killed.wait()
    Job([*argv, "--dir=run", "num_workers=1"], ranks=2).succeed()
    assert tokens("run") == tokens("unbroken")
    assert [rows for rows, _ in tokens("run")[::20]] == [8, 32, 32]
