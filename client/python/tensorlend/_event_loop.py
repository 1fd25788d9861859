"""Drives the library's blocking calls from an asyncio event loop, with no thread."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable

from tensorlend import _core

# A task whose calls never have to wait lets the others run after this many.
_FAIR_SHARE = 32


def _wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)


class _Driver:
    """One loop's operations. It does not refer to the loop, so that it can go with it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.reactor = _core.Reactor()
        self.waiters: dict[int, asyncio.Future[None]] = {}
        self.unbroken = 0
        loop.add_reader(self.reactor.fileno(), self._on_ready)

    def _on_ready(self) -> None:
        for key in self.reactor.poll():
            _wake(self.waiters.get(key))


# The loop's reader keeps its driver, until the loop is closed.
_drivers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, weakref.ref[_Driver]]
_drivers = weakref.WeakKeyDictionary()


def _driver_of(loop: asyncio.AbstractEventLoop) -> _Driver:
    known = _drivers.get(loop)
    driver = None if known is None else known()
    if driver is None:
        driver = _Driver(loop)
        _drivers[loop] = weakref.ref(driver)
    return driver


async def perform[T](call: Callable[[], T]) -> T:
    """Awaits `call`, which must end by returning the result of one native call that can wait.

    That call only makes progress while this task runs, and its result is returned in the same
    step. So a cancelled task never has a result that it drops.
    """
    loop = asyncio.get_running_loop()
    driver = _driver_of(loop)
    driver.unbroken += 1
    if driver.unbroken > _FAIR_SHARE:
        driver.unbroken = 0
        await asyncio.sleep(0)
    operation = driver.reactor.defer(call)
    try:
        while not operation.resume():
            driver.unbroken = 0
            waiter = driver.waiters[operation.id] = loop.create_future()
            timeout = operation.timeout
            timer = None if timeout is None else loop.call_later(timeout, _wake, waiter)
            try:
                await waiter
            finally:
                del driver.waiters[operation.id]
                if timer is not None:
                    timer.cancel()
    except BaseException:
        operation.cancel()
        raise
    return operation.finish()
