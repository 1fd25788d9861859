from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import vineyard
from peer_servers import connect_to_vineyard, local_vineyard

from .interface import DTYPE, Fill, Pipe, Transport, answer, start_consumer


def _consume(socket: str, pipe: Pipe) -> None:
    client = connect_to_vineyard(socket)
    while True:
        blob = client.get_blob(vineyard.ObjectID(pipe.read_number()))
        pipe.write_number(answer(np.frombuffer(blob, DTYPE)))


class VineyardBlob(Transport):
    """A bare blob, which is quicker than `put`, with its id and the reply through pipes."""

    def __init__(self, stack: contextlib.ExitStack, max_bytes: int) -> None:
        socket = stack.enter_context(local_vineyard())
        self._client = connect_to_vineyard(socket)
        self._pipe, theirs = Pipe.pair()
        start_consumer(stack, _consume, socket, theirs)

    def _send_blob(self, nbytes: int, write: Callable[[Any], object]) -> int:
        builder = self._client.create_blob(nbytes)
        write(builder)
        blob = builder.seal(self._client).id
        self._pipe.write_number(int(blob))
        reply = self._pipe.read_number()
        self._client.delete(blob)
        return reply

    def send(self, array: np.ndarray) -> int:
        # Its own copy, which takes threads when it is large.
        return self._send_blob(array.nbytes, lambda to: to.copy(0, array.ctypes.data, array.nbytes))

    def produce(self, private: np.ndarray, fill: Fill) -> int:
        return self._send_blob(private.nbytes, lambda to: fill(np.frombuffer(to, DTYPE)))
