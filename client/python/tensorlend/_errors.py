"""The exceptions. Each derives from Error and from the builtin that one expects."""

from __future__ import annotations


class Error(Exception):
    """The base of tensorlend's exceptions."""


class InvalidArgumentError(Error, ValueError):
    """An argument is wrong, or asks for something that is not available."""


class UnsupportedTypeError(InvalidArgumentError, TypeError):
    """An object is not of a kind that can be shared."""


class NotFoundError(Error, KeyError):
    """No value has that name or ref."""

    def __str__(self) -> str:
        # KeyError would show the message's repr.
        return Exception.__str__(self)


class OutOfMemoryError(Error, MemoryError):
    """The daemon, or this process, is at one of its limits."""


class TimedOutError(Error, TimeoutError):
    """A wait ran out."""


class DisconnectedError(Error, ConnectionError):
    """There is no daemon, it has gone, or the client is closed."""


class AccessDeniedError(Error, PermissionError):
    """The socket is another user's, credentials are refused, or the value is not mutable."""


class ExportError(Error, BufferError):
    """A tensor cannot be exported as asked."""


# By gRPC status code.
_CLASSES: dict[int, type[Error]] = {
    3: InvalidArgumentError,
    4: TimedOutError,
    5: NotFoundError,
    7: AccessDeniedError,
    8: OutOfMemoryError,
    9: InvalidArgumentError,
    14: DisconnectedError,
}


def from_status(code: int, message: bytes) -> Error:
    """Returns the exception for a status from the native library."""
    return _CLASSES.get(code, Error)(message.decode(errors="replace"))
