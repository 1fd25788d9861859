"""Tensor files: their paths, their errors and the progress bar."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from types import EllipsisType
from typing import Any, TextIO

from tensorlend import _core, _meta
from tensorlend._errors import AccessDeniedError, Error, InvalidArgumentError, UnsupportedTypeError
from tensorlend._names import device_name

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]
# Told the bytes done, and the bytes in all.
Progress = Callable[[int, int], object]


class FileError(Error, OSError):
    """The system could not read or write a file. `errno` says why."""


class MissingFileError(FileError, FileNotFoundError):
    """A file or folder does not exist."""


class FileAccessError(FileError, AccessDeniedError):
    """This user may not read, or write, a file or folder."""


_CLASSES: dict[int, type[FileError]] = {
    errno.ENOENT: MissingFileError,
    errno.EACCES: FileAccessError,
    errno.EPERM: FileAccessError,
}


def from_errno(number: int, message: bytes) -> FileError:
    """Returns the exception for a file operation that failed in the native library."""
    return _CLASSES.get(number, FileError)(number, message.decode(errors="replace"))


def encode_path(path: Path) -> bytes:
    try:
        return os.fsencode(path)
    except TypeError:
        raise UnsupportedTypeError(
            f"The path must be a str, bytes or os.PathLike, not {type(path).__name__}."
        ) from None
    except UnicodeError:
        raise InvalidArgumentError(f"The path {path!r} cannot be encoded.") from None


def _amount(done: int, total: int) -> str:
    unit, name = (1 << 30, "GiB") if total >= 1 << 30 else (1 << 20, "MiB")
    whole = f"{total / unit:.1f}"
    return f"{done / unit:{len(whole)}.1f}/{whole} {name}"


class _Bar:
    """One line that is redrawn in place. A stream that fails does not stop the load."""

    _CELLS = 20

    def __init__(self, path: bytes, stream: TextIO) -> None:
        name = os.path.basename(path.rstrip(b"/")).decode(errors="replace")
        self._label = "".join(each if each.isprintable() else "?" for each in name)
        self._stream = stream
        self._line = ""

    def __call__(self, done: int, total: int) -> None:
        fraction = done / total if total else 1
        cells = "#" * int(fraction * self._CELLS)
        figures = f" [{cells:<{self._CELLS}}] {int(fraction * 100):3}% {_amount(done, total)}"
        # A line that wraps cannot be redrawn.
        room = self._columns() - 1
        line = (self._label[: max(room - len(figures), 0)] + figures)[-room:]
        if line != self._line:
            self._line = line
            self._write("\r" + line)

    def close(self) -> None:
        if self._line:
            self._write("\n")

    def _columns(self) -> int:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            return os.get_terminal_size(self._stream.fileno()).columns or 80
        return 80

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._stream.write(text)
            self._stream.flush()


def _stderr_is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):
        return False


@contextlib.contextmanager
def _reporter(progress: bool | Progress | None, path: bytes) -> Iterator[Progress | None]:
    if callable(progress):
        yield progress
    elif sys.stderr is not None and (_stderr_is_terminal() if progress is None else progress):
        with contextlib.closing(_Bar(path, sys.stderr)) as bar:
            yield bar
    else:
        yield None


def put_file(
    client: _core.Client,
    path: Path,
    name: str | None,
    device: object,
    meta: Mapping[str, Any] | None,
    ttl: float | EllipsisType | None,
    scoped: bool,
    mutable: bool,
    timeout: float | None,
    progress: bool | Progress | None,
) -> str:
    """Implements Client.put_file."""
    encoded = encode_path(path)
    text = _meta.encode(meta)
    target = None if device is None else device_name(device)
    with _reporter(progress, encoded) as report:
        return _core.put_file(
            client, encoded, name, target, text, ttl, bool(scoped), bool(mutable), timeout, report
        )
