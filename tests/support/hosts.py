"""Two machines for a test: network namespaces, joined by a cable and to nothing else.

They are set up as Debian sets up a machine. Each has a name of its own, which resolves to loopback
on that machine and to the cable's address on the other. They share this machine's disks.
"""

import contextlib
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psutil

from processes import clean_environment, wait_for

NAMES = ("node0", "node1")
ADDRESSES = ("10.77.0.1", "10.77.0.2")
ONWARD_RUN = (sys.executable, "-m", "onward", "run")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
_SET_UP = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"'


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


class Command:
    """A command that was started on a host."""

    def __init__(self, process, output):
        self.process, self._output = process, output

    @property
    def output(self):
        return self._output.read_text(errors="replace")

    def wait(self):
        """The exit status."""
        try:
            wait_for(lambda: self.process.poll() is not None, "the command to end")
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.output}") from None
        return self.process.returncode


class Hosts:
    def __init__(self, namespaces, folder):
        self._namespaces, self._folder = namespaces, folder
        self._commands = []

    def prefix(self, number):
        """The words that make a command run on this host."""
        enter = ["ip", "netns", "exec", self._namespaces[number], "unshare", "--uts", "--mount"]
        return [*enter, "sh", "-c", _SET_UP, "sh", NAMES[number], self._folder / NAMES[number]]

    def start(self, number, *words, cwd=None, **variables):
        """Start a command on a host. No variable tells gloo which interface to use."""
        environment = clean_environment()
        del environment["GLOO_SOCKET_IFNAME"]
        environment |= {name: str(value) for name, value in variables.items()}
        path = self._folder / f"output-{len(self._commands)}"
        with path.open("w") as output:
            process = psutil.Popen(
                [str(word) for word in (*self.prefix(number), *words)],
                env=environment,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._commands.append(Command(process, path))
        return self._commands[-1]

    def onward_run(self, number, *words, **options):
        """Start this host's part of a job on both hosts."""
        nodes = ["--nnodes=2", f"--node-rank={number}", "--master-addr=node0"]
        return self.start(number, *ONWARD_RUN, *nodes, *words, **options)

    def set_cable(self, state):
        """`state` is "up" or "down"."""
        _ip("-n", self._namespaces[1], "link", "set", "cable", state)

    def end_all(self):
        """Kill the commands that still run, with all that they have started."""
        for process in (command.process for command in self._commands):
            if process.poll() is None:
                for each in (*process.children(recursive=True), process):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()
            process.wait()


@contextlib.contextmanager
def two_hosts():
    """Gives `Hosts`. It skips the test where namespaces cannot be made."""
    namespaces = [f"onward-{uuid.uuid4().hex[:8]}" for _ in NAMES]
    with contextlib.ExitStack() as undo:
        try:
            for name in namespaces:
                _ip("netns", "add", name)
                undo.callback(_ip, "netns", "delete", name)
        except (OSError, subprocess.CalledProcessError):
            import pytest

            pytest.skip("this needs iproute2 and the right to make network namespaces")
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory()))
        ends = [("cable", "netns", name) for name in namespaces]
        _ip("link", "add", *ends[0], "type", "veth", "peer", *ends[1])
        for own, name in enumerate(namespaces):
            _ip("-n", name, "address", "add", f"{ADDRESSES[own]}/24", "dev", "cable")
            _ip("-n", name, "link", "set", "cable", "up")
            _ip("-n", name, "link", "set", "lo", "up")
            (folder / NAMES[own]).write_text(
                f"127.0.0.1 localhost\n127.0.1.1 {NAMES[own]}\n"
                f"{ADDRESSES[1 - own]} {NAMES[1 - own]}\n"
            )
        hosts = Hosts(namespaces, folder)
        undo.callback(hosts.end_all)
        yield hosts
