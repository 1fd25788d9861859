from __future__ import annotations

import contextlib
import ctypes
import os
import tempfile
from pathlib import Path
from typing import Any

import iceoryx2 as iox2
import numpy as np

from .interface import DTYPE, Fill, LendingTransport, Pipe, answer, start_consumer

_ARRAYS = iox2.Slice[ctypes.c_uint8]
_REPLIES = ctypes.c_int64


def _array(sample: Any) -> np.ndarray:
    return np.frombuffer(sample.payload().as_memory_view(), DTYPE)


class _End:
    """A publisher and a subscriber and, unless it spins, an event each way."""

    def __init__(self, folder: str, spins: bool, max_bytes: int | None = None) -> None:
        """The producer is the end that has `max_bytes`."""
        iox2.set_log_level(iox2.LogLevel.Error)
        config = iox2.config.default()
        config.global_cfg.root_path = iox2.Path.new(folder)
        config.global_cfg.prefix = iox2.FileName.new(os.path.basename(folder))
        builder = iox2.NodeBuilder.new().config(config)
        builder = builder.signal_handling_mode(iox2.SignalHandlingMode.Disabled)
        self._node = builder.create(iox2.ServiceType.Ipc)

        arrays, replies = self._samples("arrays", _ARRAYS), self._samples("replies", _REPLIES)
        if max_bytes is None:
            self.publisher = replies.publisher_builder().create()
            self._subscriber = arrays.subscriber_builder().create()
            ours, theirs = "replies", "arrays"
        else:
            self.publisher = arrays.publisher_builder().initial_max_slice_len(max_bytes).create()
            self._subscriber = replies.subscriber_builder().create()
            ours, theirs = "arrays", "replies"
        self._notifier = None if spins else self._event(ours).notifier_builder().create()
        self._listener = None if spins else self._event(theirs).listener_builder().create()

    def _service(self, name: str) -> Any:
        return self._node.service_builder(iox2.ServiceName.new(name))

    def _samples(self, name: str, payload: Any) -> Any:
        service = self._service(name).publish_subscribe(payload)
        service = service.payload_alignment(iox2.Alignment.new(64))
        return service.max_publishers(1).max_subscribers(1).open_or_create()

    def _event(self, name: str) -> Any:
        return self._service(name).event().open_or_create()

    def notify(self) -> None:
        if self._notifier is not None:
            self._notifier.notify()

    def receive(self) -> Any:
        while True:
            if self._listener is not None:
                self._listener.blocking_wait()
            if (sample := self._subscriber.receive()) is not None:
                return sample


def _consume(folder: str, spins: bool, pipe: Pipe) -> None:
    end = _End(folder, spins)
    pipe.write(b"subscribed")
    while True:
        sample = end.receive()
        reply = answer(_array(sample))
        sample.delete()
        end.publisher.send_copy(_REPLIES(reply))
        end.notify()


def _remove_shared_memory(folder: str) -> None:
    """The consumer is killed, so it leaves its own."""
    for path in Path("/dev/shm").glob(f"{os.path.basename(folder)}*"):
        path.unlink(missing_ok=True)


class Blocking(LendingTransport):
    """A loaned slice by publish-subscribe, and the reply likewise, with an event for each."""

    _SPINS = False

    def __init__(self, stack: contextlib.ExitStack, max_bytes: int) -> None:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="iox2-bench-"))
        stack.callback(_remove_shared_memory, folder)
        self._end = _End(folder, self._SPINS, max_bytes)
        stack.callback(delattr, self, "_end")  # While its files are still there.
        pipe, theirs = Pipe.pair()
        start_consumer(stack, _consume, folder, self._SPINS, theirs)
        pipe.read()

    def produce(self, private: np.ndarray, fill: Fill) -> int:
        sample = self._end.publisher.loan_slice_uninit(private.nbytes)
        fill(_array(sample))
        sample.assume_init().send()
        self._end.notify()
        reply = self._end.receive()
        value = reply.payload().contents.value
        reply.delete()
        return value


class Spinning(Blocking):
    """The same with no events: both ends poll."""

    _SPINS = True
