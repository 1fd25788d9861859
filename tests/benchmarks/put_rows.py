"""Rows for publishing a private array."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from harness import MIB, interleave, run_cpp, seconds_per_call
from report import Row, compare, faster

import tensorlend as tl

_FACTOR = 1.5

METHOD = (
    "A warm sample is one `put` of a private array under the same name, once the pool is warm, or "
    "one memcpy of that array to a private buffer that is already touched. Where streaming on one "
    "core is nearly as quick as `put`, the limit is the bandwidth that the cores share. A first "
    "`put` is to a new daemon, and includes reserving the pages; its floors create a memfd, and "
    "fill it through a mapping or with write(), and do not include freeing it. Nothing is pinned. "
    "Another client then checks every byte, and again after a `put` of new contents."
)


def _cpp(quick: bool) -> Iterator[Row]:
    result = run_cpp("Put", 9 if quick else 151)
    work = "C++ warm `put` of 64 MiB"
    yield faster(work, result["ours"], result["floor"], "memcpy", _FACTOR)
    yield faster(work, result["ours"], result["streamed"], "streaming on one core", None)


def _check(address: str, expected: np.ndarray) -> None:
    with tl.connect(address) as reader:
        if not np.array_equal(reader.get("array").numpy(), expected):
            raise AssertionError("The stored array differs from the one that was put.")


def _warm(source: np.ndarray, floor: Callable[[], object], rounds: int) -> list[float]:
    with tl.serve() as daemon, tl.connect(daemon.address) as client:
        times = interleave(
            rounds,
            lambda: seconds_per_call(1, lambda: client.put(source, "array")),
            lambda: seconds_per_call(1, floor),
        )
        _check(daemon.address, source)
        # A recycled block already holds the old contents, so try new ones too.
        source += 1
        client.put(source, "array")
        _check(daemon.address, source)
    return times


def _python(quick: bool) -> Iterator[Row]:
    for mebibytes, rounds in ((64, 151), (512, 31)):
        source = np.arange(mebibytes * MIB // 4, dtype=np.uint32)
        target = np.ones_like(source)
        copy = partial(ctypes.memmove, target.ctypes.data, source.ctypes.data, source.nbytes)
        ours, floor = _warm(source, copy, 9 if quick else rounds)
        yield faster(f"Python warm `put` of {mebibytes} MiB", ours, floor, "memcpy", _FACTOR)


def _views(quick: bool) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    for size, shape in {"1080p": (1080, 1920, 3), "224x224": (224, 224, 3)}.items():
        for dtype in ("uint8", "float32"):
            image = rng.integers(0, 256, shape).astype(dtype)
            views = {"HWC→CHW": image.transpose(2, 0, 1), "BGR→RGB": image[..., ::-1]}
            for name, view in views.items():
                ours, floor = _warm(view, partial(np.ascontiguousarray, view), 9 if quick else 151)
                work = f"Python `put` of {name}, {size} {dtype}"
                yield compare(work, ours, floor, "ascontiguousarray", 1)


def _first_put(source: np.ndarray) -> float:
    with tl.serve() as daemon, tl.connect(daemon.address) as client:
        seconds = seconds_per_call(1, lambda: client.put(source, "array"))
        _check(daemon.address, source)
    return seconds


def _new_memfd() -> int:
    # conda-forge's Python has no os.memfd_create.
    return ctypes.CDLL(None).memfd_create(b"floor", 0)


def _fill_mapping(source: np.ndarray) -> float:
    with open(_new_memfd(), "r+b") as file:
        file.truncate(source.nbytes)
        with mmap.mmap(file.fileno(), source.nbytes) as mapping:
            return seconds_per_call(1, lambda: mapping.write(source))


def _fill_by_writing(source: np.ndarray) -> float:
    with open(_new_memfd(), "wb") as file:
        return seconds_per_call(1, lambda: file.write(source))


def _first(quick: bool) -> Iterator[Row]:
    source = np.arange(1024 * MIB // 8, dtype=np.uint64)
    samplers = (partial(each, source) for each in (_first_put, _fill_mapping, _fill_by_writing))
    ours, mapped, written = interleave(3 if quick else 11, *samplers)
    work = "Python first `put` of 1 GiB"
    yield faster(work, ours, mapped, "memcpy to a fresh memfd", _FACTOR)
    yield faster(work, ours, written, "write() to a fresh memfd", None)


MEASUREMENTS = {"put/cpp": _cpp, "put/python": _python, "put/views": _views, "put/first": _first}
