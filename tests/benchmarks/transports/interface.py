"""What a transport does, and what its consumer does with an array."""

from __future__ import annotations

import abc
import contextlib
import enum
import multiprocessing
import os
import signal
import threading
import zlib
from collections.abc import Callable
from multiprocessing.connection import Connection, wait

import numpy as np

# Every array is a vector of these.
DTYPE = np.dtype(np.int64)
SPAWN = multiprocessing.get_context("spawn")

Fill = Callable[[np.ndarray], object]


class Reading(enum.IntEnum):
    """How much of an array the consumer reads. Its first element, modulo 3, says which."""

    ENDS = 0
    SUM = 1
    CHECKSUM = 2


def answer(array: np.ndarray) -> int:
    """Returns the consumer's reply, which fits an int64."""
    first = array.item(0)
    reading = first % 3
    if not reading:
        return first + array.item(-1)
    return int(array.sum()) if reading == Reading.SUM else zlib.crc32(array)


class Transport(abc.ABC):
    """The producer's end. A subclass's docstring is printed as its configuration."""

    @abc.abstractmethod
    def __init__(self, stack: contextlib.ExitStack, max_bytes: int) -> None:
        """Starts a consumer and any server, and leaves it to `stack` to stop them."""

    @abc.abstractmethod
    def send(self, array: np.ndarray) -> int:
        """Returns what `answer` makes of a private array, in the consumer's process."""

    def produce(self, private: np.ndarray, fill: Fill) -> int:
        """Sends what `fill` writes. Override to have it write shared memory of the same size."""
        fill(private)
        return self.send(private)


class LendingTransport(Transport):
    """One that lends a buffer, so that sending a private array is copying it there."""

    def send(self, array: np.ndarray) -> int:
        return self.produce(array, lambda buffer: np.copyto(buffer, array))

    @abc.abstractmethod
    def produce(self, private: np.ndarray, fill: Fill) -> int: ...


def start_consumer(
    stack: contextlib.ExitStack, consume: Callable[..., None], *arguments: object
) -> None:
    """Runs `consume` in a new process, until `stack` unwinds. Its failure interrupts us."""
    process = SPAWN.Process(target=consume, args=arguments)
    process.start()
    stopping = threading.Event()

    def watch() -> None:
        wait([process.sentinel])
        if not stopping.is_set():
            os.kill(os.getpid(), signal.SIGINT)

    def stop() -> None:
        stopping.set()
        process.kill()
        process.join()

    threading.Thread(target=watch, daemon=True).start()
    stack.callback(stop)


class Pipe:
    """One end of the cheapest way to pass a few bytes: a system call each, and no pickling."""

    def __init__(self, incoming: Connection, outgoing: Connection) -> None:
        self._incoming, self._outgoing = incoming, outgoing

    @classmethod
    def pair(cls) -> tuple[Pipe, Pipe]:
        (read_a, write_a), (read_b, write_b) = SPAWN.Pipe(False), SPAWN.Pipe(False)
        return cls(read_a, write_b), cls(read_b, write_a)

    def write(self, message: bytes) -> None:
        os.write(self._outgoing.fileno(), message)

    def read(self) -> bytes:
        """Returns one message, as the ends take turns."""
        if message := os.read(self._incoming.fileno(), 256):
            return message
        raise EOFError("The other end of the pipe has closed.")

    def write_number(self, number: int) -> None:
        self.write(number.to_bytes(8))

    def read_number(self) -> int:
        return int.from_bytes(self.read())
