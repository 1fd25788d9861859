"""A bare round trip with Python at both ends, like that of echo_process.h."""

from __future__ import annotations

import socket
import subprocess
import sys

# The same sizes as in echo_process.cc.
_REQUEST = bytes(20)
_REPLY = bytes(56)


class EchoProcess:
    """A process that answers each message on a Unix stream socket, until close()."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen([sys.executable, __file__], stdin=theirs.fileno())
        self.pid = self._process.pid

    def round_trip(self) -> None:
        self._socket.send(_REQUEST)
        if not self._socket.recv(len(_REPLY), socket.MSG_WAITALL):
            raise ConnectionError("The echo process has ended.")

    def close(self) -> None:
        self._socket.close()
        self._process.wait()


def _answer() -> None:
    with socket.socket(fileno=sys.stdin.fileno()) as peer:
        while peer.recv(len(_REQUEST), socket.MSG_WAITALL):
            peer.send(_REPLY)


if __name__ == "__main__":
    _answer()
