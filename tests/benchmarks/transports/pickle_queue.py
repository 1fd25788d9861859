from __future__ import annotations

import contextlib
from multiprocessing.queues import SimpleQueue

import numpy as np

from .interface import SPAWN, Pipe, Transport, answer, start_consumer


def _consume(queue: SimpleQueue, pipe: Pipe) -> None:
    while True:
        pipe.write_number(answer(queue.get()))


class PickleQueue(Transport):
    """A `SimpleQueue`, which has no feeder thread, and the reply through a pipe."""

    def __init__(self, stack: contextlib.ExitStack, max_bytes: int) -> None:
        self._queue = SPAWN.SimpleQueue()
        self._pipe, theirs = Pipe.pair()
        start_consumer(stack, _consume, self._queue, theirs)

    def send(self, array: np.ndarray) -> int:
        self._queue.put(array)
        return self._pipe.read_number()
