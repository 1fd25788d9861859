"""A connection to the local socket, which opens segments and owns the holds on blocks.

The daemon ends the holds at end-of-file, so the socket stays open until the last lease dies.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import mmap
import os
import select
import socket
import threading
import weakref

from tensorlend._errors import (
    DisconnectedError,
    InvalidArgumentError,
    OutOfMemoryError,
    TimedOutError,
    from_status,
)
from tensorlend.rpc._frames import FrameSocket
from tensorlend.v1 import local_pb2, store_pb2, tensor_pb2
from tensorlend.v1.local_pb2 import ClientFrame, DaemonFrame

_VERSION = 1
_RELEASES_PER_FRAME = 4096

_links: weakref.WeakSet[Link] = weakref.WeakSet()
# Guards _links. A fork holds it, and each link's own lock.
_registry = threading.Lock()
_forking: list[tuple[Link, socket.socket | None]] = []


class Lease:
    """One hold on a block, given up when this dies."""

    def __init__(self, link: Link, block_id: int) -> None:
        self.link = link
        self.block_id = block_id
        self.mapping: mmap.mmap | None = None
        weakref.finalize(self, link._drop, block_id).atexit = False


class Link:
    """Thread-safe. A thread of its own sends releases, and unmaps retired segments."""

    def __init__(self, path: str, name: str, timeout: float) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._ids = itertools.count(1)
        self._mappings: dict[tuple[int, bool], mmap.mmap] = {}
        self._leases = 0
        self._dropped: collections.deque[int] = collections.deque()
        self._unacknowledged = False  # Whether releases have been sent since the last response.
        self._ending = False
        self._said_goodbye = False
        self._gone = False
        self._shared = False  # With another process, whose views a release would free.
        self._session = 0
        self._wake = os.eventfd(0)
        weakref.finalize(self, os.close, self._wake).atexit = False
        self._frames = FrameSocket.connect(path, timeout)
        with _registry:
            _links.add(self)
        try:
            self.session()
            self._start_thread()
        except BaseException:
            self._frames.close()
            raise

    def session(self) -> int:
        """Returns the id of the session that has this link's holds."""
        with self._lock:
            if not self._session:
                hello = local_pb2.HelloRequest(
                    min_version=_VERSION, max_version=_VERSION, client_name=self._name
                )
                self._session = self._call(ClientFrame(hello=hello)).hello.session
            return self._session

    def lease(self, block_id: int) -> Lease:
        """Takes charge of one hold that the session has been given."""
        # Under the lock, so that a forked child has no lease that its copy of the holds lacks.
        with self._lock:
            if self._ending:
                raise DisconnectedError("The session is closed.")
            self._leases += 1
            return Lease(self, block_id)

    def mapping(self, segment_id: int, writable: bool) -> mmap.mmap:
        with self._lock:
            key = segment_id, writable
            if key not in self._mappings:
                self._mappings[key] = self._map(segment_id, writable)
            return self._mappings[key]

    def flush(self) -> None:
        """Returns once the daemon has seen every release so far, since gRPC could overtake them."""
        with self._lock:
            self._send_releases()
            if self._unacknowledged:
                self._call(ClientFrame(list=store_pb2.ListRequest(page_size=1)))

    def end_soon(self) -> None:
        """Like end, but takes no lock and does not wait: for a finalizer."""
        self._ending = True
        os.eventfd_write(self._wake, 1)

    def end(self) -> None:
        """Ends the session's scoped values. Its leases stay."""
        with self._lock:
            self.end_soon()
            self._tidy()

    def _drop(self, block_id: int) -> None:
        # The collector may run this on any thread, even one that has the lock.
        self._dropped.append(block_id)
        os.eventfd_write(self._wake, 1)

    def _start_thread(self) -> None:
        threading.Thread(target=self._serve, name="tensorlend.rpc", daemon=True).start()

    def _serve(self) -> None:
        while True:
            poll = select.poll()
            poll.register(self._wake, select.POLLIN)
            with self._lock:
                if self._tidy():
                    return
                if not self._gone:
                    poll.register(self._frames.socket, select.POLLIN)
            if self._wake in dict(poll.poll()):
                os.eventfd_read(self._wake)

    # The methods from here on need the lock.

    def _tidy(self) -> bool:
        """Does what is pending. Returns whether the link is finished."""
        with contextlib.suppress(DisconnectedError, TimedOutError):
            self._send_releases()
            if self._ending and not self._said_goodbye:
                self._said_goodbye = True
                self._mappings.clear()
                self._call(ClientFrame(goodbye=local_pb2.Goodbye()))
            while self._receive(wait=False):
                pass
        finished = self._said_goodbye and self._leases == 0
        if finished:
            self._let_go()
            self._frames.close()
        return finished

    def _send_releases(self) -> None:
        while count := min(len(self._dropped), _RELEASES_PER_FRAME):
            blocks = [self._dropped.popleft() for _ in range(count)]
            self._leases -= count
            if not self._shared and not self._gone:
                self._unacknowledged = True
                with contextlib.suppress(DisconnectedError):
                    self._frames.send(ClientFrame(release=blocks))
                    while self._receive(wait=False):  # A daemon that cannot write does not read.
                        pass

    def _let_go(self) -> None:
        """Stops using the socket, but leaves it open."""
        self._gone = True
        self._mappings.clear()

    def _receive(self, *, wait: bool) -> DaemonFrame | None:
        if self._gone:
            return None
        try:
            frame = self._frames.receive(wait=wait)
        except DisconnectedError:
            self._let_go()
            raise
        for segment_id in frame.retired_segments if frame else ():
            self._mappings.pop((segment_id, False), None)
            self._mappings.pop((segment_id, True), None)
        return frame

    def _call(self, request: ClientFrame) -> DaemonFrame:
        if not self._gone:
            request.id = next(self._ids)
            self._frames.send(request)
        while response := self._receive(wait=True):
            if response.id == request.id:
                self._unacknowledged = False
                os.eventfd_write(self._wake, 1)  # A notice may have been read along with it.
                if response.HasField("error"):
                    raise from_status(response.error.code, response.error.message.encode())
                return response
        raise DisconnectedError("The session has ended. Make a new one.")

    def _map(self, segment_id: int, writable: bool) -> mmap.mmap:
        request = local_pb2.OpenSegmentRequest(segment_id=segment_id)
        opened = self._call(ClientFrame(open_segment=request)).open_segment
        with contextlib.ExitStack() as stack:
            if not opened.cuda_ipc_handle:
                stack.callback(os.close, fd := self._frames.take_fd())
            if opened.device.type > tensor_pb2.DEVICE_TYPE_CPU:
                raise InvalidArgumentError(
                    f"The tensor is in {tensor_pb2.DeviceType.Name(opened.device.type)} memory, "
                    "and a Session maps only the CPU's. Use rpc.get, or tensorlend.connect."
                )
            access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
            try:
                mapping = mmap.mmap(fd, opened.size, access=access)
            except OSError as error:
                raise OutOfMemoryError(f"Cannot map {opened.size} bytes: {error}.") from None
        mapping.madvise(mmap.MADV_DONTDUMP)  # Dumping core would fault in every page.
        return mapping

    def _before_fork(self) -> socket.socket | None:
        """Returns a connection with a copy of the holds, if the child needs one and can have it."""
        self._send_releases()
        if self._leases == 0 or self._shared:
            return None
        if not self._gone:
            with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
                ours, theirs = socket.socketpair()
                on_failure.enter_context(ours)
                with theirs:
                    self._frames.send(ClientFrame(fork=local_pb2.Fork()), theirs.fileno())
                on_failure.pop_all()
                return ours
        self._shared = True
        return None

    def _become_childs(self, connection: socket.socket | None) -> None:
        self._ending = self._said_goodbye = True
        if connection is None:
            self._let_go()
            if self._leases == 0:
                self._frames.close()
            return
        self._mappings.clear()
        self._frames.close()
        self._frames = FrameSocket(connection)
        self._session = 0
        wake = os.eventfd(0)
        os.dup2(wake, self._wake, inheritable=False)
        os.close(wake)


def _before_fork() -> None:
    _registry.acquire()
    for link in list(_links):
        link._lock.acquire()
        _forking.append((link, None))
        _forking[-1] = link, link._before_fork()


def _after_fork() -> list[tuple[Link, socket.socket | None]]:
    links = _forking.copy()
    _forking.clear()
    for link, _ in links:
        link._lock.release()
    _registry.release()
    return links


def _in_parent() -> None:
    for _, connection in _after_fork():
        if connection is not None:
            connection.close()


def _in_child() -> None:
    links = _after_fork()
    for link, connection in links:
        link._become_childs(connection)
    for link, connection in links:
        if connection is not None:
            link._start_thread()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
