"""Imports a framework once, then forks a real process for each script that it is asked to run.

A fresh interpreter takes seconds to import torch, and the tests start hundreds of processes.
"""

import contextlib
import fcntl
import gc
import importlib.machinery
import json
import os
import pathlib
import select
import signal
import socket
import struct
import sys
import types
import warnings


def bring_up_loopback():
    """In a new network namespace it starts out down."""
    set_flags, up_and_running = 0x8914, 0x41
    with socket.socket() as probe:
        fcntl.ioctl(probe, set_flags, struct.pack("16sH22x", b"lo", up_and_running))


def hide(*packages):
    """From now on it is as if they were not installed."""

    class Finder(importlib.machinery.PathFinder):
        @classmethod
        def find_spec(cls, name, path=None, target=None):
            return None if name in packages else super().find_spec(name, path, target)

    sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = Finder


def preload(framework):
    # Triton is only for GPUs, and after `gc.freeze` it reports its own objects as leaks at exit.
    hide("triton", *{"torch", "paddle"} - {framework})
    if framework == "torch":
        import torch._dynamo
        import torch.distributed.fsdp
        import torch.distributed.pipelining
        import torch.distributed.tensor.parallel  # noqa: F401
    elif framework == "paddle":
        with warnings.catch_warnings(action="ignore"):
            import paddle  # noqa: F401
    import onward.run.start  # noqa: F401

    gc.freeze()


def serve():
    """Returns only in a child, with its request."""
    folders = {}

    def reap():
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                path = pathlib.Path(folders.pop(ended[0]))
                path.with_suffix(".draft").write_text(str(os.waitstatus_to_exitcode(ended[1])))
                path.with_suffix(".draft").rename(path)

    while True:
        reap()
        if not select.select([0], [], [], 0.01)[0]:
            continue
        if not (line := sys.stdin.readline()):
            os._exit(0)
        request = json.loads(line)
        if not (pid := os.fork()):
            return request
        folders[pid] = request["status"]
        print(pid, flush=True)


def become(request):
    os.setsid()
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(request["output"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # As unpredictable as in a new process.
    sys.modules["numpy"].random.seed()
    if torch := sys.modules.get("torch"):
        torch.seed()
    if paddle := sys.modules.get("paddle"):
        paddle.seed(int.from_bytes(os.urandom(4)))
    sys.argv, sys.orig_argv = request["argv"], ["python", *request["argv"]]
    script = os.path.abspath(sys.argv[0])
    sys.path.insert(0, os.path.dirname(script))
    main = types.ModuleType("__main__")
    main.__file__, main.__spec__, main.zygote = script, None, sys.modules["__main__"]
    sys.modules["__main__"] = main
    exec(compile(pathlib.Path(script).read_bytes(), script, "exec"), vars(main))


if __name__ == "__main__":
    if "isolated" in sys.argv:
        bring_up_loopback()
    preload(sys.argv[1])
    become(serve())
