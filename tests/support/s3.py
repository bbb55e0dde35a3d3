"""An S3 server on loopback, behind a relay that can be cut and that counts what is sent."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import urllib.request
import uuid

from processes import wait_for

NO_ACCOUNT = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _answers(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@contextlib.contextmanager
def server():
    port = free_port()
    words = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(words, env=os.environ | NO_ACCOUNT, **quiet) as process:
        try:
            wait_for(lambda: _answers(port), "the S3 server")
            yield port
        finally:
            process.kill()


class Bucket:
    def __init__(self, port):
        self.sent, self.down, self.refused = 0, False, 0
        self.cut_after = None  # Bytes, after which it goes down in the middle of a request.
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        name = f"bucket-{uuid.uuid4().hex[:8]}"
        urllib.request.urlopen(
            urllib.request.Request(f"http://127.0.0.1:{port}/{name}", method="PUT")
        )
        self.url = f"s3://{name}"
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                upstream = socket.create_connection(("127.0.0.1", self._port))
                for ends in ((client, upstream, True), (upstream, client, False)):
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, target, counted):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                self.sent += counted * len(data)
                if self.cut_after is not None and self.sent > self.cut_after:
                    self.down, self.cut_after = True, None
                if self.down:
                    self.refused += 1
                    break
                target.sendall(data)
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
