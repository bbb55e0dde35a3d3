"""What a launcher and its ranks tell each other, through variables and a scratch folder."""

import os
import socket
import sys
from types import TracebackType

PAUSED = 75  # The exit status of a run that can be continued: EX_TEMPFAIL.
FOLDER = "_ONWARD_LAUNCH"
STORE = "_ONWARD_STORE"  # The file for the ranks' key-value store, if they share a machine.
SUBMISSION = "_ONWARD_SUBMISSION"
RESTARTS = "_ONWARD_RESTARTS"
PROBE = "_ONWARD_PROBE"  # What `onward check` or `onward replay` wants to know, as JSON.
FAILURE = "first-failure"


def store_file() -> str | None:
    return os.environ.get(STORE)


def master_host() -> str:
    """The machine at which the ranks meet. It is this one if no launcher names another."""
    for name in ("PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS"):
        if os.environ.get(name) and "MASTER_ADDR" not in os.environ:
            return os.environ[name].split(",")[0].rpartition(":")[0]
    return os.environ.get("MASTER_ADDR") or socket.gethostname()


def first_to_fail() -> bool | None:
    """Record that this rank is failing, and return whether it is the first of its launch to fail.

    The first failure is the cause. Later ones follow from it, or repeat it. The result is None if
    the script was not started by `onward run`.
    """
    if FOLDER not in os.environ:
        return None
    path, rank = os.path.join(os.environ[FOLDER], FAILURE), os.environ.get("RANK", "0")
    try:
        with open(path, "x") as file:
            file.write(rank)
    except FileExistsError:
        with open(path) as file:
            return file.read() == rank
    except OSError:
        return None
    return True


def show_only_first_failure(rank: int) -> None:
    """Print a traceback only on the first rank to fail, so that the others do not bury it."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if first_to_fail() is not False:
            error.add_note(f"on rank {rank}")
            previous(kind, error, trace)

    if FOLDER in os.environ:
        sys.excepthook = hook


def submission() -> tuple[str | None, bool]:
    """Return an id that the job keeps through automatic restarts, and whether this is a restart."""
    names = [
        ("SLURM_JOB_ID", "SLURM_RESTART_COUNT"),
        (SUBMISSION, RESTARTS),
        ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    ]
    identity = next((os.environ[name] for name, _ in names if name in os.environ), None)
    return identity, any(os.environ.get(count, "0") not in ("", "0") for _, count in names)
