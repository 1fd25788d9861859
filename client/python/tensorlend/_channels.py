"""Sender and Receiver: the ends of a channel."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self

from tensorlend import _core
from tensorlend._errors import EndOfStreamError, UnsupportedTypeError
from tensorlend._meta import Meta
from tensorlend._names import Shape
from tensorlend._sources import prepare
from tensorlend._tensor import Tensor

if TYPE_CHECKING:
    from tensorlend._client import Client

Overflow = Literal["block", "drop_oldest"]
ReadMode = Literal["r", "c"]


class _End:
    __slots__ = ("__weakref__", "_channel", "_client")

    def __init__(self, client: Client, channel: str) -> None:
        self._client = client  # Which would close this end if it were collected.
        self._channel = channel

    @property
    def channel(self) -> str:
        return self._channel

    def __enter__(self) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise UnsupportedTypeError(
            f"A {type(self).__name__} cannot be pickled. Open the channel by name in the other "
            "process."
        )

    def __repr__(self) -> str:
        return f"<tensorlend.{type(self).__name__} on {self._channel!r}>"


class Sender(_End):
    """The sending end of a channel, from Client.sender(). Thread-safe.

    After the daemon restarts, or in a forked child, the next call opens a new sender.
    """

    __slots__ = ("_native",)
    __module__ = "tensorlend"

    def __init__(self, client: Client, channel: str, native: _core.Sender) -> None:
        super().__init__(client, channel)
        self._native = native

    def empty(self, shape: Shape, dtype: object = "float32", timeout: float | None = 10) -> Tensor:
        """Returns a writable buffer, with unspecified contents, that send will not copy.

        Raises MemoryError if there is no memory within `timeout`.
        """
        return self._native.empty(shape, dtype, timeout)

    def send(
        self,
        value: object,
        meta: Meta = None,
        timeout: float | None = None,
        *,
        stream: object = None,
    ) -> None:
        """Gives a value, of any kind that put takes, to every receiver and group.

        A private array is copied once. A buffer, a message or a view of a value is not.

        Raises:
            TimeoutError: The channel had no room in time. Nothing was sent.
            MemoryError: There was no memory in time.
        """
        if type(value) is Tensor and meta is None and stream is None:
            return self._native.send(value, None, timeout, None)
        tensors, text, queue = prepare(value, meta, stream, self._client._count_copy)
        return self._native.send(tensors, text, timeout, queue)

    # The result is Any, not `Tensor | Bundle`: the caller knows which is replied.
    def request(
        self,
        value: object,
        timeout: float | None = None,
        *,
        meta: Meta = None,
        stream: object = None,
    ) -> Any:
        """Sends a value, and returns the first reply.

        Raises:
            RemoteError: The receiver replied with an exception. It is also an instance of that
                exception's builtin type.
            ConnectionError: Every receiver is done with the request, and none replied.
            TimeoutError: There was no room, or no reply, in time.
        """
        if type(value) is Tensor and meta is None and stream is None:
            return self._native.request(value, None, timeout, None)
        tensors, text, queue = prepare(value, meta, stream, self._client._count_copy)
        return self._native.request(tensors, text, timeout, queue)

    def finish(self) -> None:
        """Closes this sender, and counts towards the end of the stream."""
        return self._native.finish()

    def close(self) -> None:
        """Closes without finishing. What has been sent is still delivered."""
        return self._native.close()

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class Receiver(_End):
    """The receiving end of a channel, from Client.receiver(). Thread-safe.

    Iterating yields messages until the stream ends. After the daemon restarts, or in a forked
    child, the next call opens a new receiver.
    """

    __slots__ = ("_native",)
    __module__ = "tensorlend"

    def __init__(self, client: Client, channel: str, native: _core.Receiver) -> None:
        super().__init__(client, channel)
        self._native = native
        client._receivers.add(self)

    def recv(self, timeout: float | None = None, mode: ReadMode = "r") -> Any:
        """Returns the next Tensor or Bundle, with its sender, seq, skipped and redelivered.

        Raises:
            TimeoutError: No message came in time.
            EOFError: The stream has ended.
        """
        return self._native.recv(timeout, mode)

    def recv_many(
        self, n: int, timeout: float | None = None, linger: float | None = 0, mode: ReadMode = "r"
    ) -> list[Any]:
        """Waits for one message as recv does, then up to `linger` for there to be `n` of them."""
        return self._native.recv_many(n, timeout, linger, mode)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        try:
            return self._native.recv(None, "r")
        except EndOfStreamError:
            raise StopIteration from None

    def close(self) -> None:
        """Closes. With auto_ack, that acknowledges what has been received."""
        return self._native.close(True)

    def abandon(self) -> None:
        """Closes, and has the group offered again whatever is not yet acknowledged."""
        return self._native.close(False)

    def __exit__(self, kind: object, *exc_info: object) -> None:
        self.close() if kind is None else self.abandon()


def natives_of(receivers: Iterable[object]) -> list[_core.Receiver]:
    natives = []
    for receiver in receivers:
        if not isinstance(receiver, Receiver):
            raise UnsupportedTypeError(f"Only receivers can be waited for, not {receiver!r}.")
        natives.append(receiver._native)
    return natives


def wait(receivers: Iterable[Receiver], timeout: float | None = None) -> list[Receiver]:
    """Returns those that have a message or are at the end of their stream; none on timeout.

    Another member of a group may take the message first, so receive with timeout=0.
    """
    listed = list(receivers)
    return [listed[i] for i in _core.wait(natives_of(listed), timeout)]
