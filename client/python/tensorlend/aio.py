"""The client for asyncio: the same names and arguments, and whatever can wait is awaited.

async with tensorlend.aio.connect() as client:
    async for message in await client.receiver("frames"):
        ...

Waiting takes no thread. Cancelling a task undoes its call: no message or taken value is lost, and
no memory stays held. Copies, and waits for a GPU, happen on the loop's thread.
"""

from __future__ import annotations

import abc
import asyncio
import contextlib
import functools
import os
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from typing import Any, Concatenate, Self

from tensorlend import _api, _channels, _client, _core
from tensorlend._bundle import Bundle
from tensorlend._errors import EndOfStreamError, Error
from tensorlend._event_loop import perform

__all__ = ["Client", "Receiver", "Sender", "connect", "wait"]

type _Method[**P, T] = Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]


def _like[F](blocking: Callable[..., Any], method: F) -> F:
    """Gives a method the name, signature and documentation of its blocking twin."""
    functools.update_wrapper(method, blocking, ("__name__", "__doc__"), ())  # type: ignore[arg-type]
    return method


def _awaited[**P, T](blocking: Callable[Concatenate[Any, P], T]) -> _Method[P, T]:
    async def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await perform(lambda: blocking(self.blocking, *args, **kwargs))

    return _like(blocking, method)


def _in_thread[**P](publish: Callable[Concatenate[Any, P], str]) -> _Method[P, str]:
    """For the calls that are work, not waiting. If cancelled, they delete what they publish."""

    async def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> str:
        named = (args[1] if len(args) > 1 else kwargs.get("name")) is not None
        work = asyncio.ensure_future(asyncio.to_thread(publish, self.blocking, *args, **kwargs))

        def undo(_: object) -> None:
            with contextlib.suppress(Error):
                if not work.cancelled() and work.exception() is None and not named:
                    self.blocking.delete(work.result())

        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            work.add_done_callback(undo)
            raise

    return _like(publish, method)


class _Closing(abc.ABC):
    async def __aenter__(self) -> Self:
        return self

    @abc.abstractmethod
    async def __aexit__(self, kind: object, *exc_info: object) -> None: ...


class _Opening[T: _Closing](Coroutine[Any, Any, T]):
    """A coroutine that can also be entered with `async with`."""

    def __init__(self, opening: Coroutine[Any, Any, T]) -> None:
        self._opening = opening

    def send(self, value: Any) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    def __await__(self) -> Generator[Any, None, T]:
        return self._opening.__await__()

    async def __aenter__(self) -> T:
        self._opened = await self._opening
        return self._opened

    def __aexit__(self, *exc_info: object) -> Awaitable[None]:
        return self._opened.__aexit__(*exc_info)


class Sender(_Closing):
    """As tensorlend.Sender. Any number of tasks may have requests in progress."""

    def __init__(self, blocking: _channels.Sender) -> None:
        self.blocking = blocking
        self.channel = blocking.channel

    empty = _awaited(_channels.Sender.empty)
    send = _awaited(_channels.Sender.send)
    request = _awaited(_channels.Sender.request)
    finish = _awaited(_channels.Sender.finish)
    close = _awaited(_channels.Sender.close)

    async def __aexit__(self, kind: object, *exc_info: object) -> None:
        await self.close()


class Receiver(_Closing):
    """As tensorlend.Receiver, with `async for`. A message's reply is awaited too."""

    def __init__(self, blocking: _channels.Receiver) -> None:
        self.blocking = blocking
        self.channel = blocking.channel

    recv = _awaited(_channels.Receiver.recv)
    recv_many = _awaited(_channels.Receiver.recv_many)
    close = _awaited(_channels.Receiver.close)
    abandon = _awaited(_channels.Receiver.abandon)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await perform(self.blocking.recv)
        except EndOfStreamError:
            raise StopAsyncIteration from None

    async def __aexit__(self, kind: object, *exc_info: object) -> None:
        await (self.close() if kind is None else self.abandon())


class Client(_Closing):
    """As tensorlend.Client. `blocking` is that view of the same connection.

    put_file, put_model, session and a run of the caller's own session work in a thread.
    """

    def __init__(self, blocking: _client.Client) -> None:
        self.blocking = blocking

    @property
    def address(self) -> str:
        return self.blocking.address

    @property
    def copied_bytes(self) -> int:
        return self.blocking.copied_bytes

    put = _awaited(_client.Client.put)
    get = _awaited(_client.Client.get)
    take = _awaited(_client.Client.take)
    empty = _awaited(_client.Client.empty)
    delete = _awaited(_client.Client.delete)
    list = _awaited(_client.Client.list)
    stats = _awaited(_client.Client.stats)
    delete_channel = _awaited(_client.Client.delete_channel)
    close = _awaited(_client.Client.close)
    put_file = _in_thread(_client.Client.put_file)
    put_model = _in_thread(_client.Client.put_model)

    async def session(self, model: str, sess_options: Any = None, providers: Any = None) -> Any:
        return await asyncio.to_thread(self.blocking.session, model, sess_options, providers)

    async def run(
        self,
        model: Any,
        inputs: object,
        outputs: str | Iterable[str] | None = None,
        device: object = None,
        timeout: float | None = None,
    ) -> Bundle:
        call = functools.partial(self.blocking.run, model, inputs, outputs, device, timeout)
        own_session = hasattr(model, "run_with_iobinding")
        return await (asyncio.to_thread(call) if own_session else perform(call))

    def sender(
        self, name: str, device: object = None, backlog: int = 8, spin: float | None = None
    ) -> _Opening[Sender]:
        async def opening() -> Sender:
            client = self.blocking
            native = await perform(lambda: client._open_sender(name, device, backlog, spin))
            return Sender(_channels.Sender(client, name, native))

        return _Opening(opening())

    def receiver(
        self,
        name: str,
        group: str | None = None,
        capacity: int = 8,
        overflow: _channels.Overflow = "block",
        senders: int = 1,
        auto_ack: bool = True,
        spin: float | None = None,
    ) -> _Opening[Receiver]:
        async def opening() -> Receiver:
            client = self.blocking
            options = group, capacity, overflow, senders, bool(auto_ack), spin
            native = await perform(lambda: _core.open_receiver(client._native, name, *options))
            return Receiver(_channels.Receiver(client, name, native))

        return _Opening(opening())

    async def __aexit__(self, kind: object, *exc_info: object) -> None:
        for receiver in [*self.blocking._receivers] if kind is not None else ():
            await perform(receiver.abandon)
        await self.close()


def connect(
    address: str | os.PathLike[str] | None = None,
    name: str | None = None,
    timeout: float | None = 10,
    **options: Any,
) -> _Opening[Client]:
    """As tensorlend.connect. Await it, or use it with `async with`."""

    async def opening() -> Client:
        clients: list[_client.Client] = []

        def dial() -> _core.Client:
            clients.append(_api.Client(address, name, timeout, **options))
            return clients[0]._native

        native = await perform(dial)
        clients[0]._native = native  # It had the operation in its place.
        return Client(clients[0])

    return _Opening(opening())


async def wait(receivers: Iterable[Receiver], timeout: float | None = None) -> list[Receiver]:
    """As tensorlend.wait."""
    listed = list(receivers)
    natives = _channels.natives_of(getattr(each, "blocking", each) for each in listed)
    return [listed[i] for i in await perform(lambda: _core.wait(natives, timeout))]
