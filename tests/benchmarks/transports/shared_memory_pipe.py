from __future__ import annotations

import contextlib
from multiprocessing.shared_memory import SharedMemory

import numpy as np

from .interface import DTYPE, Fill, LendingTransport, Pipe, answer, start_consumer


def _consume(memory: SharedMemory, pipe: Pipe) -> None:
    buffer = np.frombuffer(memory.buf, DTYPE)
    while True:
        pipe.write_number(answer(buffer[: pipe.read_number()]))


class SharedMemoryPipe(LendingTransport):
    """One buffer, mapped once and overwritten, with the length and the reply through pipes."""

    def __init__(self, stack: contextlib.ExitStack, max_bytes: int) -> None:
        self._memory = SharedMemory(create=True, size=max_bytes)
        stack.callback(self._memory.unlink)
        self._pipe, theirs = Pipe.pair()
        start_consumer(stack, _consume, self._memory, theirs)

    def produce(self, private: np.ndarray, fill: Fill) -> int:
        fill(np.frombuffer(self._memory.buf, DTYPE, private.size))
        self._pipe.write_number(private.size)
        return self._pipe.read_number()
