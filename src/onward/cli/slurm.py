"""`--slurm`: runs as SLURM jobs, through submitit."""

import inspect
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onward.config.scalars import scalar
from onward.errors import OnwardError
from onward.launcher import PAUSED

LOGS = Path("runs", ".slurm")
_WARNING_SECONDS = 120  # Between SLURM's signal and the time limit.


class Task:
    """One node's share of a job. submitit pickles it, and calls `checkpoint` before it requeues."""

    def __init__(
        self, words: Sequence[str], ranks: int, restarts: int, seconds_to_save: float
    ) -> None:
        self._words = list(words)
        self._ranks = ranks
        self._restarts = restarts
        self._seconds_to_save = seconds_to_save
        self._process: subprocess.Popen[bytes] | None = None

    def __call__(self) -> int:
        import submitit

        job, options = submitit.JobEnvironment(), [f"--ranks={self._ranks}"]
        options.append(f"--restarts={self._restarts}")
        if job.num_nodes > 1:
            port = 20000 + int(os.environ["SLURM_JOB_ID"]) % 10000
            options += [f"--nnodes={job.num_nodes}", f"--node-rank={job.node}"]
            options += [f"--master-addr={job.hostnames[0]}", f"--master-port={port}"]
        # Hide SLURM's end time from the run. It would pause by itself before SLURM's signal came,
        # and then submitit would not requeue the job.
        environment = {k: v for k, v in os.environ.items() if k != "SLURM_JOB_END_TIME"}
        command = [sys.executable, "-m", "onward", "run", *options, *self._words]
        process = self._process = subprocess.Popen(command, env=environment)
        # Cancelling and pre-empting both send SIGTERM. SLURM itself requeues a pre-empted job.
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        while not _has_ended(process):
            time.sleep(0.2)
        status = process.wait()
        # The first node requeues the job, and gives it its status. Any other node that failed here
        # could make SLURM end the first one before it has done so.
        if status and not (status == PAUSED and job.node > 0):
            sys.exit(status)
        return 0

    def checkpoint(self) -> Any:
        """Make the run save and pause, and return the task to requeue.

        submitit calls this in a signal handler when the time is nearly up.
        """
        import submitit

        if self._process is not None:
            self._process.terminate()
            until = time.monotonic() + self._seconds_to_save
            while not _has_ended(self._process) and time.monotonic() < until:
                time.sleep(0.2)
        again = Task(self._words, self._ranks, self._restarts, self._seconds_to_save)
        return submitit.helpers.DelayedSubmission(again)


def _has_ended(process: "subprocess.Popen[bytes]") -> bool:
    """Unlike `poll`, this takes no lock, so a signal handler may interrupt it and call it too."""
    flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
    return process.returncode is not None or os.waitid(os.P_PID, process.pid, flags) is not None


def submit(
    commands: Sequence[Sequence[str]], ranks: int, restarts: int, options: Sequence[str]
) -> None:
    """Submit a job for each command. Each option is `name=value`, with a name of `sbatch`."""
    try:
        import submitit
        from submitit.slurm import slurm
    except ImportError:
        raise OnwardError("--slurm needs submitit. Install onward's `slurm` extra.") from None
    if not Path(commands[0][0]).is_file():
        raise OnwardError(f"There is no script {commands[0][0]}.")
    if not submitit.SlurmExecutor.affinity() > 0:
        raise OnwardError("There is no `srun` here. Submit from a login node of the cluster.")
    # submitit has no public list of the options that it takes by name.
    known = inspect.signature(slurm._make_sbatch_string).parameters  # noqa: SLF001
    chosen: dict[str, Any] = {
        "job_name": Path(commands[0][0]).stem,
        "time": 240,
        "ntasks_per_node": 1,
    }
    chosen |= {"signal_delay_s": _WARNING_SECONDS, "stderr_to_stdout": True}
    others: dict[str, Any] = {"requeue": True}
    for option in options:
        name, equals, value = option.lstrip("-").partition("=")
        name = name.replace("-", "_")
        (chosen if name in known else others)[name] = scalar(value) if equals else True
    chosen["time"] = _minutes(str(chosen["time"]))
    if "cpus_per_gpu" not in chosen:  # SLURM refuses the two together.
        chosen.setdefault("cpus_per_task", ranks)
    chosen["srun_args"] = _srun_options(chosen)
    executor = submitit.SlurmExecutor(LOGS, max_num_timeout=10**6)
    executor.update_parameters(**chosen, additional_parameters=others)
    tasks = [Task(words, ranks, restarts, chosen["signal_delay_s"] * 0.75) for words in commands]
    try:
        with executor.batch():
            jobs = [executor.submit(task) for task in tasks]
    except submitit.core.utils.FailedJobError as error:
        raise OnwardError(f"SLURM refused the job: {str(error).strip()}") from None
    for job in jobs:
        print(f"Submitted job {job.job_id}. Its output goes to {job.paths.stdout}.")


def _srun_options(chosen: Mapping[str, Any]) -> list[str]:
    """The options of the `srun` that starts each node's task. The user's own come last."""
    # A cluster may be set up to end all tasks when one has ended, and then none requeues the job.
    # The launchers end each other's ranks themselves.
    options = ["--kill-on-bad-exit=0", "--wait=0"]
    if "cpus_per_task" in chosen:  # From 22.05 until 23.11, `srun` does not take this from the job.
        options.append(f"--cpus-per-task={chosen['cpus_per_task']}")
    return [*options, *shlex.split(str(chosen.get("srun_args", "")))]


def _minutes(text: str) -> int:
    """Convert a time limit in any of SLURM's forms to whole minutes, rounding up.

    Examples:
        >>> [_minutes(text) for text in ("90", "1:30:00", "2-0", "1-2:30", "5:30")]
        [90, 90, 2880, 1590, 6]
    """
    days, dash, rest = text.rpartition("-")
    parts = rest.split(":")
    if not all(part.isdecimal() for part in (days or "0", *parts)) or len(parts) > 3:
        raise OnwardError(f"`time={text}` is not minutes, H:M:S or D-H:M.")
    units = (3600, 60, 1) if dash or len(parts) == 3 else (60, 1)
    seconds = int(days or 0) * 86400 + sum(
        int(n) * unit for n, unit in zip(parts, units, strict=False)
    )
    return -(-seconds // 60)
