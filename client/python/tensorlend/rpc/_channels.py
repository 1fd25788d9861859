"""Channels by copy."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

import grpc

from tensorlend._errors import EndOfStreamError
from tensorlend.rpc._copying import download, inline, unpack, upload
from tensorlend.rpc._requests import put_request, seconds, translated_errors
from tensorlend.v1 import message_pb2, store_pb2, tensor_pb2
from tensorlend.v1.service_pb2_grpc import TensorServiceStub

_GIVE_BACK_SECONDS = 2


@contextlib.contextmanager
def open_session(stub: TensorServiceStub, name: str = "") -> Iterator[int]:
    """Gives the id of a session, which owns senders and receivers until the block ends."""
    stream = stub.OpenSession(store_pb2.OpenSessionRequest(client_name=name))
    try:
        with translated_errors():
            session = next(iter(stream)).session
        yield session
    finally:
        stream.cancel()


def send(
    stub: TensorServiceStub,
    session: int,
    endpoint: int,
    value: object,
    *,
    meta: Mapping[str, Any] | None = None,
    timeout: float | None = None,
) -> None:
    """Sends a copy of an array, or of a dict of them, from a sender that OpenSender gave.

    Above 4 MB the value is uploaded first, and `timeout` applies to that and to the send in turn.
    """
    put, sources = put_request(value, None, meta, ..., False, timeout)
    put.session, put.scoped = session, True
    parts = [source.raw() for source in sources]
    with translated_errors():
        if inline(put, parts):
            content = tensor_pb2.Value(tensors=put.tensors, bundle=put.bundle, meta=put.meta)
        else:
            content = tensor_pb2.Value(ref=upload(stub, put, parts))
        try:
            stub.Send(
                message_pb2.SendRequest(
                    session=session, endpoint=endpoint, value=content, timeout=put.timeout
                )
            )
        finally:
            if content.ref:
                with contextlib.suppress(grpc.RpcError):  # It goes with the session anyway.
                    stub.Delete(store_pb2.DeleteRequest(key=content.ref))


def receive(
    stub: TensorServiceStub,
    session: int,
    endpoint: int,
    *,
    timeout: float | None = None,
    senders: int = 1,
) -> tuple[Any, message_pb2.Delivery]:
    """Acknowledges a receiver's earlier messages, and returns the next, with its Delivery.

    The value is a private, writable Tensor or Bundle. Raises EOFError at the end of the stream.
    """
    request = message_pb2.ReceiveRequest(
        session=session, endpoint=endpoint, timeout=seconds(timeout), senders=senders
    )
    request.attempt = secrets.randbits(64)
    with translated_errors():
        try:
            for delivery in stub.Receive(request).messages:
                if not delivery.value.ref:
                    return unpack(delivery.value), delivery
                value = download(stub, store_pb2.GetRequest(key=delivery.value.ref))
                value.ref = None
                return value, delivery
        except BaseException:
            # Or the next call would acknowledge a message that nobody has seen.
            lost = message_pb2.Settlement(lost=[request.attempt])
            with contextlib.suppress(grpc.RpcError):
                stub.Acknowledge(
                    message_pb2.AcknowledgeRequest(
                        session=session, endpoint=endpoint, settlement=lost
                    ),
                    timeout=_GIVE_BACK_SECONDS,
                )
            raise
    raise EndOfStreamError("The stream has ended.")
