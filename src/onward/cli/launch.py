"""`onward run`: start the ranks, pass signals on to them, and say how they ended."""

import concurrent.futures
import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from onward import backends, launcher
from onward.backends import torchrun
from onward.dist.signals import ENDING
from onward.errors import OnwardError
from onward.launcher import PAUSED

_KILL_SECONDS = 30  # How long a rank has to end after SIGTERM, before it is killed.


@dataclasses.dataclass(frozen=True)
class Job:
    ranks: int  # On this machine.
    command: Sequence[str]  # The script and its arguments.
    restarts: int = 0
    nodes: Sequence[str] = ()  # torchrun's options for several machines.


def run(job: Job) -> int:
    """Run a job. Return 0, 75 if the run is paused, or the status of the rank that failed."""
    if job.command[0] != "-m" and not Path(job.command[0]).is_file():
        raise OnwardError(
            f"There is no script {job.command[0]}. Write `onward run -n N SCRIPT ...`."
        )
    if job.nodes and not backends.installed("torch"):
        raise OnwardError(
            "A job on several machines needs torchrun, and torch is not installed. For Paddle, use "
            "`paddle.distributed.launch`."
        )
    os.environ[launcher.SUBMISSION] = uuid.uuid4().hex
    if job.ranks > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    for restart in range(job.restarts + 1):
        os.environ[launcher.RESTARTS] = str(restart)
        with tempfile.TemporaryDirectory(prefix="onward-run-") as folder:
            status, signalled = _attempt(job, Path(folder))
        if status in (0, PAUSED) or signalled or restart == job.restarts:
            break
        print(f"onward: restart {restart + 1} of {job.restarts}", file=sys.stderr)
    return status


def on_ending_signals(handle: Callable[[int, object], None]) -> None:
    """Call `handle` on each signal that ends a job. SIGHUP counts as SIGTERM, unless ignored."""
    for number in ENDING:
        signal.signal(number, handle)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda _, frame: handle(signal.SIGTERM, frame))


def wait_heeding_signals(futures: Sequence[concurrent.futures.Future[Any]]) -> None:
    """Wait for `futures`, waking every 0.1 s so that signal handlers can run.

    A signal may arrive on another thread, but Python runs its handler only on the main thread.
    """
    while concurrent.futures.wait(futures, 0.1).not_done:
        pass


def _attempt(job: Job, folder: Path) -> tuple[int, bool]:
    """Start the ranks once. Return the exit status, and whether a signal was received."""
    os.environ[launcher.FOLDER] = str(folder)
    options = [f"--nproc-per-node={job.ranks}", f"--log-dir={folder / 'agent'}", *job.nodes]
    if not job.nodes:  # torchrun's own stores would listen on all interfaces.
        os.environ.update(
            {launcher.STORE: str(folder / "store"), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        )
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[name] = "lo0" if sys.platform == "darwin" else "lo"
        options += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
        options.append(f"--rdzv-endpoint={folder / 'agent-store'}")
    wrapper = [
        sys.executable,
        "-I",
        "-S",
        str(Path(__file__).with_name("rank.py")),
        str(folder),
        str(os.getpid()),
    ]
    command = [*wrapper, sys.executable, "-u", *job.command]
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        again = number == signal.SIGINT and number in received
        received.append(number)
        pids = [int(path.name[4:]) for path in folder.glob("pid-*")]
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL if again else number)
        # Ranks that have not started yet cannot be signalled, but they end with this process.
        if again or len(pids) < job.ranks:
            os._exit(128 + number)

    on_ending_signals(pass_on)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        if backends.installed("torch"):
            agent = pool.submit(torchrun.launch, options, command)
        else:
            agent = pool.submit(_without_torch, job.ranks, command)
        wait_heeding_signals([agent])
    return _report_outcome(agent.result(), folder, received), bool(received)


def _report_outcome(failures: dict[int, int], folder: Path, received: list[int]) -> int:
    """Name the rank that caused the failure, if any failed, and return the job's exit status."""
    if not failures:
        return 0
    # Once a rank has failed, the others are ended with SIGTERM, so SIGTERM is not the cause.
    causes = {
        rank: status for rank, status in failures.items() if status not in (PAUSED, -signal.SIGTERM)
    }
    marker = folder / launcher.FAILURE
    if not causes and not marker.exists():
        if PAUSED in failures.values():
            return PAUSED
        causes = failures
    killed = {rank: status for rank, status in causes.items() if status < 0}
    rank = next(
        iter(killed), int(marker.read_text() or 0) if marker.exists() else next(iter(causes))
    )
    status = causes.get(rank, 1)
    how = (
        f"was ended by {signal.Signals(-status).name}"
        if status < 0
        else f"failed with status {status}"
    )
    if not received:
        print(f"onward: rank {rank} on {socket.gethostname()} {how}", file=sys.stderr)
    return 128 - status if status < 0 else status


def _without_torch(ranks: int, command: list[str]) -> dict[int, int]:
    """Do what torchrun does on one machine, and return the status of each rank that failed.

    Paddle's own launcher is not used, because it shows the output of only one rank.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {
        **os.environ,
        "WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    processes = [
        subprocess.Popen(
            command, env={**shared, "RANK": str(n), "LOCAL_RANK": str(n)}, start_new_session=True
        )
        for n in range(ranks)
    ]
    while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
        time.sleep(0.1)
    for process in processes:
        process.terminate()
    for process in processes:
        try:
            process.wait(_KILL_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
    return {rank: status for rank, status in enumerate(statuses) if status}
