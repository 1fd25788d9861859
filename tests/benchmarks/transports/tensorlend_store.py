from __future__ import annotations

import contextlib

import numpy as np

import tensorlend as tl

from .interface import DTYPE, Fill, Pipe, Transport, answer, start_consumer


def _consume(address: str, pipe: Pipe) -> None:
    client = tl.connect(address)
    while True:
        pipe.write_number(answer(client.take(pipe.read().decode()).numpy()))


class PutAndTake(Transport):
    """`put`, the ref through a pipe, `take`, and the reply through a pipe."""

    def __init__(self, stack: contextlib.ExitStack, max_bytes: int) -> None:
        daemon = stack.enter_context(tl.serve())
        self._client = stack.enter_context(tl.connect(daemon.address))
        self._pipe, theirs = Pipe.pair()
        start_consumer(stack, _consume, daemon.address, theirs)

    def send(self, array: np.ndarray | tl.Tensor) -> int:
        self._pipe.write(self._client.put(array).encode())
        return self._pipe.read_number()

    def produce(self, private: np.ndarray, fill: Fill) -> int:
        buffer = self._client.empty(private.shape, DTYPE)
        fill(buffer.numpy())
        return self.send(buffer)
