"""What `onward run` and its ranks tell each other, through a scratch folder."""

import os
import sys
from types import TracebackType

PAUSED = 75  # The exit status of a run that can be continued: EX_TEMPFAIL.
FOLDER = "_ONWARD_LAUNCH"
STORE = "_ONWARD_STORE"  # Set when all ranks are on one machine, and can meet in a file.
SUBMISSION = "_ONWARD_SUBMISSION"
RESTARTS = "_ONWARD_RESTARTS"
PROBE = "_ONWARD_PROBE"  # What `onward check` or `onward replay` wants to know, as JSON.
FAILURE = "first-failure"


def store_file() -> str | None:
    return os.environ.get(STORE)


def first_to_fail() -> bool | None:
    """Whether no other rank of this launch has failed yet. None without such a launch.

    The first failure is the cause. The others follow from it, or repeat it.
    """
    if FOLDER not in os.environ:
        return None
    path, own = os.path.join(os.environ[FOLDER], FAILURE), os.environ.get("RANK", "0")
    try:
        with open(path, "x") as file:
            file.write(own)
    except FileExistsError:
        with open(path) as file:
            return file.read() == own
    except OSError:
        return None
    return True


def show_only_first_failure(rank: int) -> None:
    """Keep the errors of ranks that lost their peer from burying that peer's traceback."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if first_to_fail() is not False:
            error.add_note(f"on rank {rank}")
            previous(kind, error, trace)

    if FOLDER in os.environ:
        sys.excepthook = hook


def submission() -> tuple[str | None, bool]:
    """What names this job through all its automatic restarts, and whether this is one of those."""
    names = [
        ("SLURM_JOB_ID", "SLURM_RESTART_COUNT"),
        (SUBMISSION, RESTARTS),
        ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    ]
    identity = next((os.environ[name] for name, _ in names if name in os.environ), None)
    return identity, any(os.environ.get(count, "0") not in ("", "0") for _, count in names)
