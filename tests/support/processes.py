"""Running scripts as real processes, on one rank or several."""

import contextlib
import functools
import inspect
import itertools
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil

SUPPORT = Path(__file__).parent
PATIENCE = int(os.environ.get("TEST_PATIENCE", 120))
_ports = itertools.count(21000)


def clean_environment(**more):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("ONWARD_", "PYTEST_"))}
    own = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(SUPPORT)}
    own |= {"CUDA_VISIBLE_DEVICES": ""}
    return {**inherited, **own, **{name: str(value) for name, value in more.items()}}


def environment_with_gpus():
    """For a new interpreter that is to see the GPUs which `conftest.py` hides from all others."""
    environment = clean_environment(CUDA_VISIBLE_DEVICES=os.environ["TEST_HIDDEN_GPUS"])
    if environment["CUDA_VISIBLE_DEVICES"] == "all":
        del environment["CUDA_VISIBLE_DEVICES"]
    return environment


def wait_for(condition, what="the condition"):
    until = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < until, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result


@functools.cache
def isolation():
    """The command that gives a network namespace, since Paddle listens on all interfaces."""
    for command in (["unshare", "-n"], ["unshare", "-rn"]):
        with contextlib.suppress(OSError):
            if subprocess.run([*command, "true"], capture_output=True).returncode == 0:
                return command
    return None


@functools.cache
def _zygote(framework, isolated):
    command = [sys.executable, "-u", str(SUPPORT / "zygote.py"), framework]
    if isolated:
        if isolation() is None:
            import pytest

            pytest.skip("several Paddle ranks are tested only in a network namespace")
        command = [*isolation(), *command, "isolated"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=clean_environment(), text=True, **pipes)


class Job:
    """The ranks of one launch. Nothing ends the others when one fails: they must do that."""

    started = []  # noqa: RUF012

    def __init__(self, argv, ranks=1, framework="torch", cwd=None, **variables):
        self._scratch = tempfile.TemporaryDirectory()
        self.folder, self.pids = Path(self._scratch.name), []
        port = next(_ports)
        zygote = _zygote(framework, framework == "paddle" and ranks > 1)
        for rank in range(ranks):
            env = clean_environment(**variables, TEST_JOB=self.folder)
            if ranks > 1:
                env |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
                env |= {"_ONWARD_STORE": str(self.folder / "store")}
                env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            request = {
                "argv": [str(word) for word in argv],
                "cwd": str((cwd[rank] if isinstance(cwd, list) else cwd) or Path.cwd()),
                "env": env,
                "output": str(self.folder / f"output-{rank}"),
                "status": str(self.folder / f"status-{rank}"),
            }
            print(json.dumps(request), file=zygote.stdin, flush=True)
            self.pids.append(int(zygote.stdout.readline()))
        Job.started.append(self)

    def _each(self, name):
        return [self.folder / f"{name}-{rank}" for rank in range(len(self.pids))]

    @property
    def outputs(self):
        return [p.read_text(errors="replace") if p.exists() else "" for p in self._each("output")]

    @property
    def output(self):
        return "".join(self.outputs)

    @property
    def statuses(self):
        return [int(path.read_text()) if path.exists() else None for path in self._each("status")]

    def wait(self):
        try:
            wait_for(lambda: None not in self.statuses, "the ranks to end")
        except AssertionError as error:
            raise AssertionError(f"{error}: {self.statuses}\n{self.output}") from None
        return self

    def succeed(self):
        assert set(self.wait().statuses) == {0}, f"{self.statuses}\n{self.output}"
        return self

    def results(self):
        return [pickle.loads(path.read_bytes()) for path in self.succeed()._each("result")]

    def see(self, text):
        wait_for(lambda: text in self.output or None not in self.statuses, repr(text))
        assert text in self.output, self.output
        return self

    def send(self, number, rank=None):
        """To the whole process group of one rank, or of each."""
        for pid in self.pids if rank is None else [self.pids[rank]]:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, number)

    def survivors(self):
        """The live processes of this job, workers included."""
        found = []
        for process in psutil.process_iter(["status"]):
            with contextlib.suppress(OSError):
                if process.info["status"] != "zombie" and os.getsid(process.pid) in self.pids:
                    found.append(process.pid)
        return found

    @classmethod
    def end_all(cls):
        while cls.started:
            job = cls.started.pop()
            for rank, status in enumerate(job.statuses):
                if status is None:
                    job.send(signal.SIGKILL, rank)
            job.wait()._scratch.cleanup()


_PRELUDE = """\
import logging, os, pickle, random, signal, sys, threading, time, warnings
from pathlib import Path
import numpy as np
import onward
from onward import dist
import toys
{imports}

{source}

if __name__ == "__main__":
    result = {name}(**pickle.loads(bytes.fromhex(os.environ["TEST_ARGUMENTS"])))
    Path(os.environ["TEST_JOB"], "result-" + os.environ.get("RANK",
    "0")).write_bytes(pickle.dumps(result))
"""


def launch(function, ranks=1, framework="torch", *, cwd=None, env=None, argv=(), **arguments):
    """Run a function as a script. It sees the names in `_PRELUDE`, not those of its module."""
    source = textwrap.dedent(inspect.getsource(function))
    imports = f"import {framework}" if framework != "none" else ""
    script = Path(f"{function.__name__}.py").absolute()
    text = _PRELUDE.format(imports=imports, source=source, name=function.__name__)
    if not script.exists() or script.read_text() != text:
        script.write_text(text)
    if "kit" in inspect.signature(function).parameters:
        import toys

        arguments["kit"] = toys.Kit(framework)
    packed = pickle.dumps(arguments).hex()
    return Job([script, *argv], ranks, framework, cwd, TEST_ARGUMENTS=packed, **(env or {}))


def command(*words, **variables):
    """The `onward` command, in a new interpreter."""
    return subprocess.run(
        [sys.executable, "-m", "onward", *map(str, words)],
        env=clean_environment(**variables),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
