"""What a Tensor and a Bundle both have: a ref, metadata, and the attributes of a message."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Mapping
from typing import Any

from tensorlend import _core, _meta


class Value:
    """Unless it came from a channel, all but `ref` and `meta` raise AttributeError."""

    __slots__ = ()
    _envelope: _core.Envelope
    _count_copy: Callable[[int], None]
    _ref: str
    _meta: str

    @property
    def ref(self) -> str | None:
        """The ref of the value that this came from. None for a buffer or a bundle's member."""
        return self._ref or None

    @property
    def meta(self) -> dict[str, Any]:
        """A new copy of the value's metadata; empty if it has none."""
        return _meta.decode(self._meta)

    def _opened(self) -> _core.Envelope:
        try:
            return self._envelope
        except AttributeError:
            raise AttributeError(f"{self!r} is not a message from a channel.") from None

    @property
    def sender(self) -> str:
        """The name of the sender's client, with "#2" and so on if senders share one."""
        return self._opened().sender

    @property
    def seq(self) -> int:
        """Counts that sender's messages from 0."""
        return self._opened().seq

    @property
    def skipped(self) -> int:
        """How many of that sender's messages were dropped just before this one."""
        return self._opened().skipped

    @property
    def redelivered(self) -> bool:
        """Whether a member of the group had it before, and did not acknowledge it."""
        return self._opened().redelivered

    @property
    def wants_reply(self) -> bool:
        """Whether it is a request that has no reply yet."""
        return self._opened().wants_reply

    def ack(self) -> None:
        """Says that the group is done with this message. Its bytes stay valid."""
        self._opened().ack()

    def reply(
        self,
        value: object,
        meta: Mapping[str, Any] | None = None,
        timeout: float | None = 10,
        *,
        stream: object = None,
    ) -> Any:
        """Answers a request, once, with a value as send takes it or an exception to raise there.

        Await it if the message came from tensorlend.aio. A reply that nobody waits for any more
        is discarded. `timeout` is for memory, which waiting requests may have filled.
        """
        envelope = self._opened()

        def answer() -> None:
            if isinstance(value, BaseException):
                text = str(value).encode(errors="replace")
                return envelope.reply_error(_type_names(value), text)
            if isinstance(value, _core.Tensor) and meta is None and stream is None:
                return envelope.reply(value, None, timeout, None)
            from tensorlend._sources import prepare

            tensors, text_meta, queue = prepare(value, meta, stream, self._count_copy)
            return envelope.reply(tensors, text_meta, timeout, queue)

        if not envelope.awaited:
            return answer()
        from tensorlend._event_loop import perform

        return perform(answer)


def mix_into(native: type) -> None:
    """Stands in for inheritance, as a subclass of a native class can have no second base."""
    for name, member in vars(Value).items():
        if not name.startswith("__"):
            setattr(native, name, member)


def _type_names(error: BaseException) -> str:
    """Returns the exception's type, and the nearest of its bases that every process has."""
    kind = type(error)
    base = next(c for c in kind.__mro__ if getattr(builtins, c.__name__, None) is c)
    return f"{base.__name__} {kind.__name__}"
