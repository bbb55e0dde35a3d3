"""Which rank this process is, and the process group, which is made when first needed."""

import atexit
import os
import re
from typing import NamedTuple

import numpy as np

from onward import backends, launcher
from onward.backends.protocol import Group
from onward.errors import OnwardError

# Each launcher's names for the rank, the number of ranks, and the rank on this machine.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    # Not SLURM_NTASKS: it is also set for the batch script, which runs as a single process.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)


class _Launch(NamedTuple):
    rank: int
    size: int
    local_rank: int | None


def _launched() -> _Launch:
    """What the launcher's environment variables say. Without any, this is the only rank."""
    for rank, size, local in _LAUNCHERS:
        if rank in os.environ and size in os.environ:
            if rank == "SLURM_PROCID" and _is_typed_at_slurm_prompt():
                break
            on_machine = int(os.environ[local]) if local in os.environ else None
            return _Launch(int(os.environ[rank]), int(os.environ[size]), on_machine)
    return _Launch(0, 1, None)


def _is_typed_at_slurm_prompt() -> bool:
    """Whether this process was started from the shell of `srun -n 8 --pty bash`.

    That shell has the variables of rank 0 of 8, but no other task runs what is typed into it. SLURM
    gives the terminal to that one task, and a shell with a prompt puts each command in a process
    group of its own. Neither holds for all tasks of `srun --pty python` or of a further `srun`.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        task = int(os.environ["SLURM_TASK_PID"])
        has_terminal = os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
        return has_terminal and os.getpgid(task) != os.getpgrp()
    except (KeyError, OSError):
        return False


def _existing() -> Group | None:
    return next((b.group for b in backends.imported() if b.group.position()), None)


def _position() -> tuple[int, int]:
    """The rank and the number of ranks: the process group's if there is one, or the launcher's."""
    return ((group := _existing()) and group.position()) or _launched()[:2]


def rank() -> int:
    """This process's number among all ranks, from 0.

    It is read from the process group or, if there is none yet, from the launcher's environment
    variables. No other rank needs to call.

    Examples:
        >>> rank()  # With one rank.
        0
    """
    return _position()[0]


def world_size() -> int:
    """The number of ranks, on all machines together.

    It is 1 for a script that was started without a launcher. No other rank needs to call.

    Examples:
        >>> world_size()  # With one rank.
        1
    """
    return _position()[1]


def local_rank() -> int:
    """This process's number among the ranks of its machine, from 0.

    If no launcher has set a local rank, it is the same as `rank()`. No other rank needs to call.

    Examples:
        >>> f"cuda:{local_rank()}"  # With one rank.
        'cuda:0'
    """
    launched = _launched()
    known = launched.local_rank is not None and launched[:2] == _position()
    return (launched.local_rank or 0) if known else rank()


def is_distributed() -> bool:
    """Whether there is more than one rank.

    No other rank needs to call.

    Examples:
        >>> is_distributed()  # With one rank.
        False
    """
    return world_size() > 1


def is_main() -> bool:
    """Whether this is rank 0.

    Use it for work that should happen once in the whole job. No other rank needs to call.

    Examples:
        >>> if is_main():
        ...     print("writing the report")
        writing the report
    """
    return rank() == 0


def is_node_main() -> bool:
    """Whether this is the first rank of its machine.

    Use it for work that should happen once on each machine. No other rank needs to call.

    Examples:
        >>> if is_node_main():
        ...     print("copying the data to this machine")
        copying the data to this machine
    """
    return local_rank() == 0


def group() -> Group:
    """The process group. If there is none yet, it is made now, and then all ranks must call."""
    if existing := _existing():
        return existing
    backend = backends.current()
    if backend is None:
        present = [name for name in backends.FRAMEWORKS if backends.installed(name)]
        backend = backends.named(present[0] if present else "torch")
    store_file = launcher.store_file()
    if is_distributed() and not store_file and "PADDLE_TRAINER_ENDPOINTS" not in os.environ:
        _find_master()
    backend.group.join(rank(), world_size(), local_rank(), store_file)
    launcher.show_only_first_failure(rank())
    owner = os.getpid()
    atexit.register(lambda: backend.group.leave() if os.getpid() == owner else None)
    return backend.group


def share_restart_count() -> None:
    """Tell all ranks if torchrun has restarted any of them, so that `--fresh` is not done again.

    torchrun counts a restart only on the machine that saw the failure, which may not be rank 0's.
    All ranks must call.
    """
    if is_distributed() and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        counts = np.array([int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))])
        group().all_reduce(counts)
        if counts[0]:
            os.environ[launcher.RESTARTS] = str(counts[0])


def _find_master() -> None:
    """Set MASTER_ADDR and MASTER_PORT under `srun`, which gives only the list of machines."""
    if nodes := os.environ.get("SLURM_STEP_NODELIST"):
        first = re.sub(r"\[(\w+)[^]]*\]", r"\1", nodes).split(",")[0]
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1" if first == nodes else first)
        job, step = (int(os.environ.get(f"SLURM_{name}_ID", 0)) for name in ("JOB", "STEP"))
        os.environ.setdefault("MASTER_PORT", str(20000 + (job * 16 + step) % 10000))
    if "MASTER_ADDR" not in os.environ or "MASTER_PORT" not in os.environ:
        raise OnwardError(
            f"This is rank {rank()} of {world_size()}, but it has no address at which to find the "
            "others. Set MASTER_ADDR and MASTER_PORT, or launch with `onward run -n N`."
        )
