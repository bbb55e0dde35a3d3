"""Starting ranks with torchrun's agent, in this process."""

import logging
import os
from collections.abc import Sequence


def launch(options: Sequence[str], command: Sequence[str]) -> dict[int, int]:
    """Run `command` as each rank, and give the exit status of each that failed, the first first.

    Call it off the main thread, where the agent leaves signals to the caller.
    """
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    if "TORCH_LOGS" not in os.environ:  # Its notices and its table of failures bury the traceback.
        for name in list(logging.root.manager.loggerDict):
            if name.startswith(("torch.distributed.elastic", "torch.distributed.run")):
                logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        run.run(run.parse_args([*options, "--no-python", *command]))
    except ChildFailedError as error:
        failures = sorted(error.failures.items(), key=lambda item: item[1].timestamp)
        return {rank: failure.exitcode for rank, failure in failures}
    return {}
