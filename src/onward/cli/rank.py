"""The start of each rank: `python rank.py FOLDER LAUNCHER_PID COMMAND...`.

It records its process id in FOLDER, ties its life to the launcher's, and then becomes COMMAND. It
is run by its path and imports nothing of `onward`, so that it adds little to a rank's start.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def main(folder: str, launcher_pid: str, *command: str) -> None:
    with open(os.path.join(folder, f"pid-{os.getpid()}"), "x"):
        pass
    # Each rank is in a process group of its own, so it would outlive a killed launcher.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != int(launcher_pid):
            sys.exit(1)
    os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
