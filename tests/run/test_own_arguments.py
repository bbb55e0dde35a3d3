"""Scripts that parse their own arguments, and start their ranks themselves."""

import argparse
import contextlib
import difflib
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import onward
from onward.cli.run_settings import split_off

from processes import Job, clean_environment, command

EXAMPLE = Path(__file__).absolute().parents[2] / "examples" / "imagenet"


def test_the_settings_before_the_script_become_variables():
    words = shlex.split("--stop-at 5 -n 2 --best='max a' --slurm --resume train.py --keep 1")
    assert split_off(words) == (
        {"ONWARD_STOP_AT": "5", "ONWARD_BEST": "max a", "ONWARD_RESUME": "true"},
        ["-n", "2", "--slurm", "train.py", "--keep", "1"],
    )
    with pytest.raises(onward.ConfigError, match="--keep needs a value"):
        split_off(["--keep", "train.py"])


def test_onward_run_gives_settings_to_a_script_with_its_own_argparse(write):
    script = write(
        "train.py",
        "import argparse, onward\n"
        "(parser := argparse.ArgumentParser()).add_argument('--dir')\n"
        "with onward.start(parser.parse_args()) as run:\n"
        "    for _ in run.epochs(4): pass\n",
    )
    assert command("run", "--dir", "run", "--stop-at", 2, script, "--dir", "own").returncode == 75
    assert (onward.open_run("run").checkpoints, onward.open_run("run").config) == (
        [2],
        {"dir": "own"},
    )


def test_a_run_that_differs_only_in_a_path_is_pointed_out(capsys):
    def script(output_dir, lr=0.1, **settings):
        arguments = argparse.Namespace(output_dir=output_dir, lr=lr)
        with contextlib.suppress(SystemExit), onward.start(arguments, stop_at=1, **settings) as run:
            for _ in run.epochs(2):
                pass
        return run.resumed, "`ignore=['output_dir']`" in capsys.readouterr().err

    assert script("out/0901") == script("out/0901", lr=0.2) == (False, False)
    assert script("out/0902") == (False, True)
    assert script("out/0903", ignore=["output_dir"]) == (True, False)


SPAWNING = """
import hashlib, pathlib, sys, torch, onward
import torch.distributed as dist

def main(rank):
    store = pathlib.Path(sys.argv[1]).absolute().as_uri()
    dist.init_process_group("gloo", store, rank=rank, world_size=2)
    with onward.start() as run:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
        run.track(model=model)
        loader = torch.utils.data.DataLoader(torch.ones(3, 2) * rank)
        for _ in run.epochs(2):
            for _, x in run.batches(loader):
                model(x + torch.rand(2)).sum().backward()
        run.log(gradient=model.module.weight.grad.sum())
        dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
"""


def test_a_script_may_spawn_its_ranks_and_make_and_end_the_group(write):
    def spawn(store, **variables):
        words = [sys.executable, write("train.py", SPAWNING), store]
        return subprocess.run(words, env=clean_environment(**variables), capture_output=True)

    assert b"Paused at step 4" in spawn("first", ONWARD_STOP_AT=4).stderr
    done = spawn("second")
    assert done.returncode == 0, done.stderr.decode()
    stored = onward.open_run(*Path("runs").iterdir())
    attempts = [(x["from_step"], x["ranks"], x["command"]) for x in stored.journal()["attempts"]]
    assert (stored.status, attempts[1]) == ("finished", (4, 2, ["python", "train.py", "second"]))


def test_the_imagenet_example_differs_from_its_original_in_four_lines():
    before, after = (
        [line.strip() for line in (EXAMPLE / name).read_text().splitlines() if line]
        for name in ("before.py", "train.py")
    )
    new = [line[2:] for line in difflib.ndiff(before, after) if line[0] == "+"]
    only_passing = [line for line in new if line.replace(", run)", ")") in before]
    holding_best = [line for line in new if line.startswith("best")]
    assert len(set(new) - {"import onward", *only_passing, *holding_best}) == 4


# It runs the example, with the process killed in the nth call of the model.
KILLING = """
import itertools, os, runpy, signal, sys, time, torch

calls, kill_at = itertools.count(1), int(os.environ.get("KILL_AT", 0))

def count(layer, _):
    if isinstance(layer, torch.nn.Flatten) and next(calls) == kill_at:
        print("killed while", "training" if layer.training else "validating", flush=True)
        time.sleep(0.3)  # Let the last write end.
        os.kill(os.getpid(), signal.SIGKILL)

torch.nn.modules.module.register_module_forward_pre_hook(count)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_imagenet_example_is_killed_in_an_epoch_and_in_validation(write, ranks):
    def train(folder, **variables):
        words = [write("killing.py", KILLING), EXAMPLE / "train.py", "--epochs=3"]
        words.append(f"--batch-size={288 // ranks}")  # Five batches to an epoch.
        return Job(words, ranks, ONWARD_DIR=folder, ONWARD_CHECKPOINT_EVERY=2, **variables).wait()

    assert "killed while training" in train("run", KILL_AT=12).output  # In step 9.
    output = train("run", KILL_AT=4).output
    assert ("Resuming run at step 8" in output, "killed while validating" in output) == (True, True)
    train("run").succeed(), train("unbroken").succeed()
    resumed, unbroken = (
        {path.name: path.read_bytes() for path in Path(name).glob("checkpoints/*15/*.safetensors")}
        for name in ("run", "unbroken")
    )
    assert resumed == unbroken
    assert {"model.safetensors", "best.safetensors"} <= resumed.keys()
