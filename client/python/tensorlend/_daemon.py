"""A private daemon, for scripts and tests."""

from __future__ import annotations

import importlib.util
import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from tensorlend import _transit
from tensorlend._errors import DisconnectedError, InvalidArgumentError

_VARIABLE = "TENSORLEND_ADDRESS"
_PROGRAM = Path(__file__).parent / "bin" / "tensorlend-daemon"
_START_SECONDS = 60
_STOP_SECONDS = 10

# Oldest first. A daemon runs until it is stopped, even if nobody keeps its object.
_running: list[Daemon] = []


def _socket_directory() -> str:
    # A socket's path has about 100 bytes at most, and $TMPDIR may be longer.
    short = len(os.fsencode(tempfile.gettempdir())) <= 60
    return tempfile.mkdtemp(prefix="tensorlend-", dir=None if short else "/tmp")


def _onnxruntime_folder() -> str | None:
    spec = importlib.util.find_spec("onnxruntime")
    return os.path.dirname(spec.origin) if spec is not None and spec.origin else None


class Daemon:
    """A running daemon, from serve().

    It stops on stop(), or once this process and any that it forked have ended, however they end.
    """

    __module__ = "tensorlend"

    def __init__(self, flags: list[str], *, shared: bool = False) -> None:
        self._owner = os.getpid()
        self._directory = _socket_directory()
        if shared:
            os.chmod(self._directory, 0o711)  # The sockets' own modes then decide.
        self._lifeline, theirs = socket.socketpair()
        command = [
            str(_PROGRAM),
            f"--address={self._directory}/tensorlend.sock",
            f"--remove-directory={self._directory}",
            f"--parent-fd={theirs.fileno()}",
            *flags,
        ]
        try:
            with theirs:
                # In a session of its own, so that Ctrl-C reaches only its clients.
                self._process = subprocess.Popen(
                    command,
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    start_new_session=True,
                )
            self._address = self._await_address()
        except BaseException:
            self._clean_up()
            raise
        self._previous_address = os.environ.get(_VARIABLE)
        os.environ[_VARIABLE] = self._address
        _running.append(self)

    def _await_address(self) -> str:
        self._lifeline.settimeout(_START_SECONDS)
        text = b""
        while not text.endswith(b"\n") and (more := self._lifeline.recv(1 << 16)):
            text += more
        if text.endswith(b"\n"):
            address, *others = text.decode().splitlines()
            self._endpoints = dict(line.split() for line in others)
            return address
        status = self._process.wait()
        if text:
            raise InvalidArgumentError(text.decode(errors="replace"))
        raise DisconnectedError(f"The daemon exited with status {status} while starting.")

    @property
    def address(self) -> str:
        return self._address

    @property
    def tcp_address(self) -> str | None:
        """The "host:port" for remote clients, if serve() was given `listen`."""
        return self._endpoints.get("tcp")

    @property
    def metrics_address(self) -> str | None:
        """The "host:port" of the metrics, if serve() was given `metrics`."""
        return self._endpoints.get("metrics")

    @property
    def pid(self) -> int:
        return self._process.pid

    def stop(self) -> None:
        """Stops the daemon and waits for it. Views stay valid. Does nothing in a forked child."""
        if os.getpid() != self._owner or self not in _running:
            return
        _running.remove(self)
        for other in _running:
            if other._previous_address == self._address:
                other._previous_address = self._previous_address
        if os.environ.get(_VARIABLE) == self._address:
            del os.environ[_VARIABLE]
            if self._previous_address is not None:
                os.environ[_VARIABLE] = self._previous_address
        _transit.forget(self._address)
        self._process.terminate()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._clean_up()

    def _clean_up(self) -> None:
        self._lifeline.close()
        shutil.rmtree(self._directory, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return f"<tensorlend.Daemon at {self._address}, pid {self.pid}>"


def serve(
    memory_limit: int | str | None = None,
    *,
    gpu_memory_limit: int | str | None = None,
    pinned_memory_limit: int | str | None = None,
    npu_memory_limit: int | str | None = None,
    cuda_legacy_ipc: bool = False,
    npu: str | None = None,
    onnxruntime: str | os.PathLike[str] | None = None,
    concurrent_runs: int | None = None,
    prepack: bool = False,
    group: int | str | None = None,
    listen: int | str | None = None,
    tls_cert: str | os.PathLike[str] | None = None,
    tls_key: str | os.PathLike[str] | None = None,
    tls_client_ca: str | os.PathLike[str] | None = None,
    token_file: str | os.PathLike[str] | None = None,
    insecure: bool = False,
    quota: int | str | None = None,
    metrics: int | str | None = None,
    log_level: str | None = None,
    advertise: str | None = None,
    peer: str | Sequence[str] | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
    tls_server_name: str | None = None,
    peer_timeout: float | None = None,
    replica_seconds: float | None = None,
) -> Daemon:
    """Starts a private daemon, and sets $TENSORLEND_ADDRESS for this process and its children.

    Args:
        memory_limit: Bytes, or a size such as "2GiB". By default, half of the machine's memory
            or the cgroup's.

    The other arguments are the flags of `tensorlend serve` with the same names.
    """
    values = {
        "memory-limit": memory_limit,
        "gpu-memory-limit": gpu_memory_limit,
        "pinned-memory-limit": pinned_memory_limit,
        "npu-memory-limit": npu_memory_limit,
        "cuda-legacy-ipc": cuda_legacy_ipc or None,
        "npu": npu,
        "onnxruntime": onnxruntime,
        "python-onnxruntime": _onnxruntime_folder(),
        "concurrent-runs": concurrent_runs,
        "prepack": prepack or None,
        "group": group,
        "listen": listen,
        "tls-cert": tls_cert,
        "tls-key": tls_key,
        "tls-client-ca": tls_client_ca,
        "token-file": token_file,
        "insecure": insecure or None,
        "quota": quota,
        "metrics": metrics,
        "log-level": log_level,
        "advertise": advertise,
        "peer": peer if isinstance(peer, str) else ",".join(peer or ()) or None,
        "tls-ca": tls_ca,
        "tls-server-name": tls_server_name,
        "peer-timeout": peer_timeout,
        "replica-seconds": replica_seconds,
    }
    for flag, value in values.items():
        if value == "":
            raise InvalidArgumentError(f"The value for --{flag} is empty. Give one, or None.")
    flags = [f"--{flag}={value}" for flag, value in values.items() if value is not None]
    return Daemon(flags, shared=group is not None)
