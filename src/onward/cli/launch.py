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
from typing import TYPE_CHECKING, Any

from onward import backends, launcher
from onward.backends import network
from onward.backends.protocol import KeyValueStore
from onward.cli.machines import Machines, Report
from onward.dist.signals import ENDING
from onward.errors import OnwardError
from onward.launcher import PAUSED

if TYPE_CHECKING:
    from onward.backends.torchrun import Torchrun

_FOLLOW_SECONDS = 8  # How long the ranks have to end by themselves after another machine's have.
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
    with (
        tempfile.TemporaryDirectory(prefix="onward-run-") as folder,
        contextlib.closing(_Launcher(job, Path(folder))) as machine,
    ):
        restart = 0
        while (report := machine.attempt(restart)).is_failure and report.may_restart:
            restart += 1
            print(f"onward: restart {restart} of {job.restarts}", file=sys.stderr)
    return report.status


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


class _Launcher:
    """Starts this machine's ranks for each attempt, and ends them. It takes over the signals."""

    def __init__(self, job: Job, scratch: Path) -> None:
        self._job, self._scratch = job, scratch
        self._folder = scratch  # The current attempt's.
        self._received: list[int] = []
        self._machines: Machines | None = None
        self._has_started_ranks = False
        self._torchrun: Torchrun | None = None
        on_ending_signals(self._pass_on)
        if not job.nodes:
            for name in (network.GLOO_INTERFACE, "NCCL_SOCKET_IFNAME"):
                os.environ[name] = network.LOOPBACK_INTERFACE
        if backends.installed("torch"):
            from onward.backends import torchrun

            options = [f"--nproc-per-node={job.ranks}", *(job.nodes or _local_options(scratch))]
            self._torchrun = torchrun.Torchrun(options, self._connect if job.nodes else None)

    def attempt(self, restart: int) -> Report:
        """Start the ranks once, and return how the job ended on all machines together."""
        (folder := self._scratch / f"attempt-{restart}").mkdir()
        self._folder = folder
        os.environ.update({launcher.FOLDER: str(folder), launcher.RESTARTS: str(restart)})
        if not self._job.nodes:
            os.environ[launcher.STORE] = str(folder / "store")
        status, cause = _outcome(self._run_ranks(), folder)
        report = Report(status, restart < self._job.restarts and not self._received, cause)
        if self._machines is not None:
            report = self._agree(self._machines, report)
        if report.cause and not self._received:
            print(f"onward: {report.cause}", file=sys.stderr)
        return report._replace(may_restart=report.may_restart and not self._received)

    def _run_ranks(self) -> dict[int, int]:
        """Return the status of each rank that failed by itself."""
        wrapper = ["-I", "-S", str(Path(__file__).with_name("rank.py")), str(self._folder)]
        command = [sys.executable, *wrapper, str(os.getpid()), sys.executable, "-u"]
        command += self._job.command
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            if self._torchrun is not None:
                agent = pool.submit(self._torchrun.run, command, str(self._folder / "agent"))
            else:
                agent = pool.submit(_without_torch, self._job.ranks, command)
            were_ended = self._wait_for_ranks(agent)
        has_ended_elsewhere = self._machines is not None and self._machines.has_attempt_ended()
        # The agent fails if the store goes away, as it does when its host has ended the job.
        return {} if were_ended or (has_ended_elsewhere and agent.exception()) else agent.result()

    def _wait_for_ranks(self, agent: concurrent.futures.Future[Any]) -> bool:
        """Return whether the ranks had to be ended, since the job had ended on another machine."""

        def end_within(seconds: float) -> bool:  # Short waits let the signal handlers run.
            until = time.monotonic() + seconds
            while not agent.done() and time.monotonic() < until:
                concurrent.futures.wait([agent], 0.1)
            return agent.done()

        while not ((machines := self._machines) and machines.has_attempt_ended()):
            if end_within(0.1):
                return False
        if end_within(_FOLLOW_SECONDS):
            return False
        self._signal_ranks(signal.SIGTERM)
        while not end_within(_KILL_SECONDS):
            self._signal_ranks(signal.SIGKILL)
        return True

    def _connect(self, store: KeyValueStore, node: int, nodes: int, master: str) -> None:
        """The launchers have met. With `--nnodes MIN:MAX`, they meet again when a machine joins."""
        self._disconnect()
        machines = Machines(store, node, nodes, master)
        # The ranks would find the interface too, but not if the script makes its own group.
        network.choose_gloo_interface(machines.address)
        # To the ranks, a new meeting within the first attempt is a restart too.
        if self._has_started_ranks and os.environ[launcher.RESTARTS] == "0":
            os.environ[launcher.RESTARTS] = "1"
        self._machines, self._has_started_ranks = machines, True

    def _agree(self, machines: Machines, own: Report) -> Report:
        machines.post(own)
        while (verdict := machines.verdict(own)) is None and not self._received:
            time.sleep(0.1)
        self._disconnect()
        if machines.store_is_gone() and self._torchrun is not None:
            self._torchrun.reconnect()
        return verdict or own

    def _disconnect(self) -> None:
        machines, self._machines = self._machines, None
        if machines is not None:
            machines.close()

    def _pass_on(self, number: int, _: object) -> None:
        again = number == signal.SIGINT and number in self._received
        self._received.append(number)
        signalled = self._signal_ranks(signal.SIGKILL if again else number)
        # Ranks that have not started yet cannot be signalled, but they end with this process.
        if again or signalled < self._job.ranks:
            os._exit(128 + number)

    def _signal_ranks(self, number: int) -> int:
        """Return how many ranks this attempt has started."""
        pids = [int(path.name[4:]) for path in self._folder.glob("pid-*")]
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        return len(pids)

    def close(self) -> None:
        if self._torchrun is not None:
            self._torchrun.close()


def _local_options(scratch: Path) -> list[str]:
    """torchrun's options for one machine. By default its stores would listen on all interfaces."""
    options = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    return [*options, f"--rdzv-endpoint={scratch / 'agent-store'}"]


def _outcome(failures: dict[int, int], folder: Path) -> tuple[int, str]:
    """This machine's exit status, and a sentence on the rank that caused a failure, if any."""
    if not failures:
        return 0, ""
    # Once a rank has failed, the others are ended with SIGTERM, so SIGTERM is not the cause.
    causes = {
        rank: status for rank, status in failures.items() if status not in (PAUSED, -signal.SIGTERM)
    }
    marker = folder / launcher.FAILURE
    if not causes and not marker.exists():
        if PAUSED in failures.values():
            return PAUSED, ""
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
    return 128 - status if status < 0 else status, f"rank {rank} on {socket.gethostname()} {how}"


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
