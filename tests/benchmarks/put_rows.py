"""Rows for publishing a private array in place of an earlier one."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator

import numpy as np
from harness import interleave, run_cpp, seconds_per_call
from report import Row, compare

import tensorlend as tl

# The same as in put_benchmark.cc.
_BYTES = 64 << 20
_LIMIT = 1.2

METHOD = (
    "A sample is one `put` of a private array under the same name, once the pool is warm, or one "
    "memcpy of that array to a private buffer that is already touched. Nothing is pinned. Another "
    "client then checks every byte, and again after a `put` of new contents."
)


def _rounds(quick: bool) -> int:
    return 9 if quick else 151


def _cpp(quick: bool) -> Iterator[Row]:
    result = run_cpp("Put", _rounds(quick))
    yield compare("C++ warm `put` of 64 MiB", result["ours"], result["floor"], "memcpy", _LIMIT)


def _check(address: str, expected: np.ndarray) -> None:
    with tl.connect(address) as reader:
        if not np.array_equal(reader.get("array").numpy(), expected):
            raise AssertionError("The stored array differs from the one that was put.")


def _python(quick: bool) -> Iterator[Row]:
    source = np.arange(_BYTES // 4, dtype=np.uint32)
    target = np.ones_like(source)
    copy = (target.ctypes.data, source.ctypes.data, _BYTES)
    with tl.serve() as daemon, tl.connect(daemon.address) as client:
        ours, floor = interleave(
            _rounds(quick),
            lambda: seconds_per_call(1, lambda: client.put(source, "array")),
            lambda: seconds_per_call(1, lambda: ctypes.memmove(*copy)),
        )
        _check(daemon.address, source)
        # A recycled block already holds the old contents, so try new ones too.
        source += 1
        client.put(source, "array")
        _check(daemon.address, source)
    yield compare("Python warm `put` of 64 MiB", ours, floor, "memcpy", _LIMIT)


MEASUREMENTS = {"put/cpp": _cpp, "put/python": _python}
