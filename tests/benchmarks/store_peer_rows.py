"""Rows for `put` and `get` by name, beside the other object stores."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable, Iterator

import numpy as np
from harness import in_new_process, interleave, seconds_per_call
from peer_servers import connect_to_vineyard, local_ray, local_vineyard, not_installed
from report import Row, faster

import tensorlend as tl

_CALLS_PER_SAMPLE = 200
_FACTOR = 5
_NAME = "array"

METHOD = (
    f"A sample is the mean of {_CALLS_PER_SAMPLE} calls on an array of 4 KiB. A `put` replaces the "
    "last one and frees it; a `get` ends in a NumPy array, which is dropped. Vineyard has its "
    "metadata in its own process and its memory reserved; naming a value there takes `persist`, "
    "and freeing one a `delete`. Ray has no names, so an actor keeps them. Its other rows spare "
    "it that: they are `ray.put`, and `ray.get` of one ref again and again by its owner, which no "
    "other process could look up. Nothing is pinned."
)

# Puts an array in place of the last, and gets it.
Store = tuple[Callable[[np.ndarray], object], Callable[[], np.ndarray]]


def _ours(stack: contextlib.ExitStack) -> Store:
    client = stack.enter_context(tl.connect(stack.enter_context(tl.serve()).address))
    return lambda array: client.put(array, _NAME), lambda: client.get(_NAME).numpy()


def _vineyard(stack: contextlib.ExitStack) -> Store:
    client = connect_to_vineyard(stack.enter_context(local_vineyard()))
    last = None

    def put(array: np.ndarray) -> None:
        nonlocal last
        if last is not None:
            client.delete(last)
        last = client.put(array, name=_NAME, persist=True)

    return put, lambda: client.get(name=_NAME)


def _ray_by_name(stack: contextlib.ExitStack) -> Store:
    class Names:
        def __init__(self) -> None:
            self._arrays: dict[str, np.ndarray] = {}

        def put(self, name: str, array: np.ndarray) -> None:
            self._arrays[name] = array

        def get(self, name: str) -> np.ndarray:
            return self._arrays[name]

    ray = stack.enter_context(local_ray())
    names = ray.remote(enable_task_events=False)(Names).remote()
    return (
        lambda array: ray.get(names.put.remote(_NAME, array)),
        lambda: ray.get(names.get.remote(_NAME)),
    )


def _ray_by_ref(stack: contextlib.ExitStack) -> Store:
    ray = stack.enter_context(local_ray())
    last = None

    def put(array: np.ndarray) -> None:
        nonlocal last
        last = ray.put(array)

    return put, lambda: ray.get(last)


def _measure(peer: Callable[[contextlib.ExitStack], Store], rounds: int) -> list[float]:
    array = np.arange(1024, dtype=np.float32)
    with contextlib.ExitStack() as stack:
        stores = (our_put, our_get), (their_put, their_get) = _ours(stack), peer(stack)
        times = interleave(
            rounds,
            lambda: seconds_per_call(_CALLS_PER_SAMPLE, lambda: our_put(array)),
            lambda: seconds_per_call(_CALLS_PER_SAMPLE, lambda: their_put(array)),
            lambda: seconds_per_call(_CALLS_PER_SAMPLE, our_get),
            lambda: seconds_per_call(_CALLS_PER_SAMPLE, their_get),
        )
        for put, get in stores:
            put(array + 1)
            np.testing.assert_array_equal(get(), array + 1)
    return times


def _by_name(quick: bool) -> Iterator[Row]:
    for name, package, peer in (
        ("Vineyard", "vineyard", _vineyard),
        ("Ray", "ray", _ray_by_name),
        ("Ray by ref", "ray", _ray_by_ref),
    ):
        works = [f"Python `{call}` by name, beside {name}" for call in ("put", "get")]
        if importlib.util.find_spec(package) is None:
            yield from (Row(work=work, ours="-", floor=not_installed(package)) for work in works)
            continue
        times = in_new_process(_measure, peer, 5 if quick else 41)
        for work, ours, theirs in zip(works, times[::2], times[1::2], strict=True):
            yield faster(work, ours, theirs, name, _FACTOR)


MEASUREMENTS = {"peers/by-name": _by_name}
