from __future__ import annotations

import contextlib
from multiprocessing.queues import SimpleQueue

import numpy as np
import torch
import torch.multiprocessing  # Makes queues pass tensors in shared memory.

from .interface import SPAWN, Fill, LendingTransport, Pipe, Transport, answer, start_consumer


def _consume(queue: SimpleQueue, pipe: Pipe) -> None:
    while True:
        # Held until the next one comes, so that a buffer that is sent again stays mapped.
        tensor = queue.get()
        pipe.write_number(answer(tensor.numpy()))


class TorchQueue(Transport):
    """A new tensor each time through a `SimpleQueue`, and the reply through a pipe."""

    def __init__(self, stack: contextlib.ExitStack, max_bytes: int) -> None:
        self._queue = SPAWN.SimpleQueue()
        self._pipe, theirs = Pipe.pair()
        start_consumer(stack, _consume, self._queue, theirs)

    def _send_tensor(self, tensor: torch.Tensor) -> int:
        self._queue.put(tensor)
        return self._pipe.read_number()

    def send(self, array: np.ndarray) -> int:
        return self._send_tensor(torch.from_numpy(array))


class TorchReusedBuffer(LendingTransport, TorchQueue):
    """One shared tensor, overwritten and sent again, as PyTorch's notes advise."""

    def __init__(self, stack: contextlib.ExitStack, max_bytes: int) -> None:
        TorchQueue.__init__(self, stack, max_bytes)
        self._buffer = torch.empty(max_bytes, dtype=torch.uint8).view(torch.int64).share_memory_()

    def produce(self, private: np.ndarray, fill: Fill) -> int:
        tensor = self._buffer[: private.size]
        fill(tensor.numpy())
        return self._send_tensor(tensor)
