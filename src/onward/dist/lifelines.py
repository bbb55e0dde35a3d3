"""Learning that another process of the job has died, without waiting for a collective to fail.

Under NCCL a collective with a dead peer does not fail: it hangs. Silence proves nothing either,
since a live process may be stopped in a debugger, or hold the interpreter's lock for minutes. So
the processes keep idle TCP connections to each other. The kernel closes those of a process that
dies, and keeps up those of a process that is only frozen.

The connections form a binary tree, so no process has more than three.
"""

import contextlib
import functools
import json
import os
import socket
import uuid

from onward.backends.network import Gather

# A machine whose kernel has answered no probe for five minutes counts as dead.
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 30, "TCP_KEEPCNT": 8}
_CONNECT_SECONDS = 10.0
_GOODBYE = b"."


class Lifelines:
    """Connections to this process's neighbours. All processes must make one together.

    Two processes that cannot connect go on without a connection.
    """

    def __init__(self, rank: int, address: str, gather: Gather) -> None:
        """`address` is where the others reach this process. It listens only during this call."""
        self._lines: dict[int, socket.socket] = {}  # By the rank at the other end.
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.create_server((address, 0), family=family) as server:
            token = uuid.uuid4().hex  # It tells a neighbour from any other program that connects.
            offers = gather(json.dumps([address, server.getsockname()[1], token]))
            has_called = rank > 0 and self._call(rank, *json.loads(offers[_parent(rank)]))
            callers = [each for each, text in enumerate(gather("1" * has_called)) if text]
            with contextlib.suppress(TimeoutError):  # A caller has reached some other program.
                self._accept(server, token, {each for each in callers if _parent(each) == rank})
        for line in self._lines.values():
            _keep_alive(line)
            line.setblocking(False)
        # A forked worker would hold the connections open after this process has died.
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=functools.partial(_close_all, self._lines))

    def _call(self, rank: int, address: str, port: int, token: str) -> bool:
        with contextlib.suppress(OSError):
            line = socket.create_connection((address, port), _CONNECT_SECONDS)
            line.sendall(_greeting(token, rank))
            self._lines[_parent(rank)] = line
        return _parent(rank) in self._lines

    def _accept(self, server: socket.socket, token: str, callers: set[int]) -> None:
        expected = {_greeting(token, rank): rank for rank in callers}
        server.settimeout(_CONNECT_SECONDS)
        while expected:
            line, greeting = server.accept()[0], b""
            with contextlib.suppress(OSError):
                line.settimeout(_CONNECT_SECONDS)
                greeting = line.recv(len(_greeting(token, 0)), socket.MSG_WAITALL)
            if greeting in expected:
                self._lines[expected.pop(greeting)] = line
            else:
                line.close()

    def dead_neighbour(self) -> int | None:
        """The rank of a neighbour that has ended without a goodbye, if any. It does not wait."""
        for rank, line in list(self._lines.items()):
            try:
                if not line.recv(1, socket.MSG_PEEK):
                    return rank
            except BlockingIOError:
                continue
            except OSError:  # The connection was reset, or its probes went unanswered.
                return rank
        return None

    def close(self, *, goodbye: bool) -> None:
        """End the connections. Without a goodbye, the neighbours take this process for dead."""
        for line in self._lines.values():
            with contextlib.suppress(OSError):
                if goodbye:
                    line.send(_GOODBYE)
                line.recv(1)  # Closing with an unread goodbye would reset the connection.
        _close_all(self._lines)


def _parent(rank: int) -> int:
    return (rank - 1) // 2


def _greeting(token: str, rank: int) -> bytes:
    return token.encode() + rank.to_bytes(4)


def _keep_alive(line: socket.socket) -> None:
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            line.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _close_all(lines: dict[int, socket.socket]) -> None:
    while lines:
        lines.popitem()[1].close()
