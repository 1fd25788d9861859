from __future__ import annotations

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np

from .interface import DTYPE, Pipe, Transport, answer, start_consumer

_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


def _consume(address: str, pipe: Pipe) -> None:
    handler = grpc.unary_unary_rpc_method_handler(
        lambda request, _: answer(np.frombuffer(request, DTYPE)).to_bytes(8)
    )
    server = grpc.server(ThreadPoolExecutor(1), options=_OPTIONS)
    server.add_registered_method_handlers("Consumer", {"Answer": handler})
    server.add_insecure_port(address)
    server.start()
    pipe.write(b"listening")
    server.wait_for_termination()


class GrpcUnary(Transport):
    """A unary call on a Unix socket. The message is the bare bytes, with no Protobuf."""

    def __init__(self, stack: contextlib.ExitStack, max_bytes: int) -> None:
        address = f"unix://{stack.enter_context(tempfile.TemporaryDirectory())}/grpc.sock"
        pipe, theirs = Pipe.pair()
        start_consumer(stack, _consume, address, theirs)
        pipe.read()
        channel = stack.enter_context(grpc.insecure_channel(address, _OPTIONS))
        self._call = channel.unary_unary("/Consumer/Answer", _registered_method=True)

    def send(self, array: np.ndarray) -> int:
        return int.from_bytes(self._call(array.tobytes()))
