"""Session: calls over gRPC, and tensors in shared memory."""

from __future__ import annotations

import os
import time
import urllib.parse
import weakref
from collections.abc import Mapping, Sequence
from types import EllipsisType
from typing import Any, Literal, Self

import grpc
import numpy as np

from tensorlend._errors import (
    AccessDeniedError,
    DisconnectedError,
    InvalidArgumentError,
    NotFoundError,
)
from tensorlend._names import Shape, dims, dtype_name
from tensorlend.rpc import _dtypes
from tensorlend.rpc._link import Link
from tensorlend.rpc._requests import put_request, seconds, translated_errors
from tensorlend.rpc._values import Tensor, assemble, bytes_at, size_of
from tensorlend.v1 import store_pb2, tensor_pb2
from tensorlend.v1.service_pb2_grpc import TensorServiceStub

Mode = Literal["r", "r+"]


def _socket_path(address: str | None) -> str:
    address = address or os.environ.get("TENSORLEND_ADDRESS")
    if not address:
        raise InvalidArgumentError("Pass the daemon's address, or set TENSORLEND_ADDRESS.")
    if address.startswith("unix:"):
        quoted = address.removeprefix("unix:").removeprefix("//")
        address = os.fsdecode(urllib.parse.unquote_to_bytes(quoted))
    elif ":" in address.partition("/")[0]:
        raise InvalidArgumentError(
            f"Memory is shared only over a Unix socket, and {address!r} is not one. "
            "rpc.put and rpc.get work anywhere, by copy."
        )
    return os.path.abspath(address)


def _is_writable(mode: Mode) -> bool:
    if mode not in ("r", "r+"):
        raise InvalidArgumentError(f'The mode is {mode!r}, and must be "r" or "r+".')
    return mode == "r+"


class Session:
    """Turns descriptors from gRPC into tensors over the daemon's CPU memory. Thread-safe.

    The tensors outlive close(), the daemon and fork(). The session itself does not.
    """

    __module__ = "tensorlend.rpc"

    def __init__(
        self, address: str | None = None, name: str | None = None, timeout: float | None = 10
    ) -> None:
        """Waits for the daemon at `address`, else $TENSORLEND_ADDRESS."""
        path = _socket_path(address)
        self._link = Link(path, name or f"python[{os.getpid()}]", seconds(timeout))
        weakref.finalize(self, self._link.end_soon).atexit = False
        self._id = self._link.session()
        self._owner = os.getpid()
        self._closed = False
        # Not on a shared connection, which may be backing off from a daemon that has gone.
        self._channel = grpc.insecure_channel(
            f"unix://{urllib.parse.quote(os.fsencode(path))}",
            [("grpc.use_local_subchannel_pool", 1)],
        )
        self._stub = TensorServiceStub(self._channel)

    def _check_open(self) -> None:
        if os.getpid() != self._owner:
            raise DisconnectedError("The session is the parent process's. Make one after the fork.")
        if self._closed:
            raise DisconnectedError("The session is closed.")

    @property
    def id(self) -> int:
        """For the `session` field of a request, whose response then has descriptors."""
        self._check_open()
        return self._id

    @property
    def stub(self) -> TensorServiceStub:
        """A stub for the same daemon. Any other will do as well."""
        self._check_open()
        return self._stub

    def view(self, value: tensor_pb2.Value, *, mode: Mode = "r") -> Any:
        """Returns a Tensor or Bundle over the blocks of a value that was lent to this session.

        The result owns the holds, so the blocks are cleared from `value`. With mode "r+", the
        value must be mutable.
        """
        self._check_open()
        writable = _is_writable(mode)
        if writable and not value.writable:
            raise AccessDeniedError('Mode "r+" needs a value that was put as mutable.')
        if not value.bundle and not value.tensors:
            raise InvalidArgumentError("The value has no tensors. Get it by its ref.")
        return assemble(value, self._adopt(value.tensors, writable))

    def get(
        self,
        key: str,
        *,
        mode: Mode = "r",
        take: bool = False,
        newer_than: str | None = None,
        timeout: float | None = 0,
    ) -> Any:
        """Calls Get, and returns a view of the value. `take` also deletes it."""
        request = store_pb2.GetRequest(
            session=self.id,
            key=key,
            newer_than=newer_than or "",
            timeout=seconds(timeout),
            for_writing=_is_writable(mode),
        )
        deadline = time.monotonic() + request.timeout
        while True:
            with translated_errors():
                value = self.stub.Get(request).value
            result = self.view(value, mode=mode)
            if not take:
                return result
            # Only now, so that a value that cannot be mapped is not lost. One deleter wins.
            try:
                with translated_errors():
                    self.stub.Delete(store_pb2.DeleteRequest(key=value.ref))
                return result
            except NotFoundError:
                del result
                if request.timeout > 0:
                    request.timeout = max(deadline - time.monotonic(), 1e-6)

    def empty(self, shape: Shape, dtype: object = "float32", timeout: float | None = 0) -> Tensor:
        """Calls Allocate, and returns a writable tensor to fill and then put."""
        number = _dtypes.number(dtype_name(dtype))
        spec = tensor_pb2.Tensor(dtype=number, shape=dims(shape))
        return self._allocate([spec], seconds(timeout))[0]

    def put(
        self,
        value: object,
        name: str | None = None,
        *,
        meta: Mapping[str, Any] | None = None,
        ttl: float | EllipsisType | None = ...,
        scoped: bool = False,
        mutable: bool = False,
        timeout: float | None = 0,
    ) -> str:
        """Calls Put, and returns the ref. The arguments are those of Client.put.

        A Tensor from a Session is not copied, and becomes read-only unless `mutable`. Any other
        array is copied once.
        """
        request, sources = put_request(value, name, meta, ttl, mutable, timeout)
        request.session, request.scoped = self.id, scoped
        tensors = {
            index: source.original
            for index, source in enumerate(sources)
            if isinstance(source.original, Tensor) and source.original._lease
        }
        private = [index for index in range(len(sources)) if index not in tensors]
        buffers = self._allocate([request.tensors[index] for index in private], request.timeout)
        for index, buffer in zip(private, buffers, strict=True):
            sources[index].copy_to(buffer.raw())
            tensors[index] = buffer
        for index, tensor in tensors.items():
            if lease := tensor._lease:
                spec = request.tensors[index]
                spec.block.id = lease.block_id
                spec.byte_offset = tensor._byte_offset
                spec.holder = lease.link.session()
        with translated_errors():
            ref = self.stub.Put(request).ref
        if not mutable:
            for tensor in tensors.values():
                tensor._data.flags.writeable = False
        return ref

    def close(self) -> None:
        """Ends the session's calls and scoped values. Its tensors stay valid."""
        if os.getpid() == self._owner and not self._closed:
            self._closed = True
            self._channel.close()
            self._link.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _allocate(self, specs: list[tensor_pb2.Tensor], timeout: float) -> list[Tensor]:
        if not specs:
            return []
        request = store_pb2.AllocateRequest(session=self.id, tensors=specs, timeout=timeout)
        self._link.flush()
        with translated_errors():
            blocks = self.stub.Allocate(request).blocks
        for spec, block in zip(request.tensors, blocks, strict=True):
            spec.block.CopyFrom(block)
        return self._adopt(request.tensors, writable=True)

    def _adopt(self, specs: Sequence[tensor_pb2.Tensor], writable: bool) -> list[Tensor]:
        # Every hold gets its owner before anything can fail.
        leases = [self._link.lease(spec.block.id) if spec.block.id else None for spec in specs]
        places = [(spec.block.segment_id, spec.block.offset + spec.byte_offset) for spec in specs]
        for spec in specs:
            spec.ClearField("block")
        tensors = []
        for spec, lease, (segment_id, offset) in zip(specs, leases, places, strict=True):
            size = size_of(spec)
            if lease is not None:
                lease.mapping = self._link.mapping(segment_id, writable)
                address = np.frombuffer(lease.mapping, np.uint8, size, offset).ctypes.data
                data = bytes_at(lease, address, size, readonly=not writable)
            elif size == 0:
                data = np.empty(0, np.uint8)
                data.flags.writeable = writable
            else:
                raise InvalidArgumentError(
                    "The tensor has no block. Either the request named no session, "
                    "or the response has been viewed already."
                )
            tensors.append(Tensor(spec, data, lease))
        return tensors
