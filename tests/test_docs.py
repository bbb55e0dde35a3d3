"""The examples in the docs, and those in `examples/`, run."""

import gzip
import re
import signal
from pathlib import Path

import numpy as np
import pytest

import onward

from processes import Job, command, wait_for

ROOT = Path(__file__).absolute().parents[1]


def code_in(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if code_in(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run(page, write):
    code = code_in(page)
    Job(
        [write("page.py", code)], framework="both" if "import paddle" in code else "torch"
    ).succeed()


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
