"""The first moment of a rank: `python rank.py FOLDER LAUNCHER COMMAND...` becomes that command.

It is run by its path and imports nothing of `onward`, so that it costs a rank no time.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def main(folder: str, launcher: str, *command: str) -> None:
    with open(os.path.join(folder, f"pid-{os.getpid()}"), "x"):
        pass
    if (
        sys.platform == "linux"
    ):  # Ranks have sessions of their own, and would outlive a killed launcher.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != int(launcher):
            sys.exit(1)
    os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
