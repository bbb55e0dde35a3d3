"""Starting ranks with torchrun's agent, in this process."""

import logging
import os
from collections.abc import Sequence


def launch(options: Sequence[str], command: Sequence[str]) -> dict[int, int]:
    """Run `command` as each rank, and wait for the ranks to end.

    Call this from a thread other than the main one. The agent then installs no signal handlers,
    and the caller keeps its own.

    Returns:
        The exit status of each rank that failed, by rank, in the order in which they failed.
    """
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # The agent's notices and its table of failures would bury the script's traceback.
    if "TORCH_LOGS" not in os.environ:
        for name in list(logging.root.manager.loggerDict):
            if name.startswith(("torch.distributed.elastic", "torch.distributed.run")):
                logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        run.run(run.parse_args([*options, "--no-python", *command]))
    except ChildFailedError as error:
        failures = sorted(error.failures.items(), key=lambda item: item[1].timestamp)
        return {rank: failure.exitcode for rank, failure in failures}
    return {}
