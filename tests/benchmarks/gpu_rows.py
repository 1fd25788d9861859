"""Rows for GPU memory. They need a real GPU and a CUDA build of torch."""

from __future__ import annotations

import importlib.util
import multiprocessing
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from harness import interleave, seconds_per_call
from report import Row, compare

import tensorlend as tl

_DEVICE = "cuda:0"
_SMALL, _LARGE = 4 << 10, 1 << 30

METHOD = (
    "A hand-off lasts from publishing a finished tensor until another process has it as a torch "
    "tensor, has dropped it and has replied through a pipe. Ours is a `put` of a shared tensor and "
    "a waiting `take`, with streams named. The peer's is a CUDA tensor sent through a "
    "`torch.multiprocessing` pipe. Both reuse one warm allocation, and neither reads the data "
    "while timed; it is checked first. The row with a new buffer adds an `empty`, its export to "
    "torch, and the wait for its stream. `put` is of a private tensor, beside `Tensor.copy_` and a "
    "synchronise."
)


def _missing() -> str | None:
    if importlib.util.find_spec("torch") is None:
        return "torch is not installed"
    import torch

    return None if torch.cuda.is_available() else "torch finds no GPU"


def _card() -> str:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        return "unknown, as there is no nvidia-smi"


def _receive_ours(pipe: Connection) -> None:
    client = tl.connect()
    while True:
        view = client.take("frame", timeout=None)
        tensor = view.torch()
        last = int(tensor[-1]) if view.meta else None
        view.release_after(0)
        del view, tensor
        pipe.send(last)


def _receive_peers(pipe: Connection) -> None:
    import torch.multiprocessing  # noqa: F401  Registers its reductions.

    while True:
        tensor, check = pipe.recv()
        last = int(tensor[-1]) if check else None
        del tensor
        pipe.send(last)


def _timed(work: Callable[[], object]) -> Callable[[], float]:
    return partial(seconds_per_call, 1, work)


def _hand_offs(client: tl.Client, rounds: int) -> Iterator[Row]:
    import torch.multiprocessing

    context = multiprocessing.get_context("spawn")
    pipes, processes = [], []
    for receive in (_receive_ours, _receive_peers):
        near, far = context.Pipe()
        pipes.append(near)
        processes.append(context.Process(target=receive, args=(far,), daemon=True))
        processes[-1].start()
        far.close()

    def ours(tensor: tl.Tensor, check: bool = False) -> Any:
        client.put(tensor, "frame", meta={"check": True} if check else None, stream=0)
        return pipes[0].recv()

    def peers(tensor: torch.Tensor, check: bool = False) -> Any:
        pipes[1].send((tensor, check))
        return pipes[1].recv()

    def fresh() -> None:
        buffer = client.empty(_SMALL, "uint8", _DEVICE)
        buffer.torch()
        buffer.release_after(0)
        ours(buffer)

    def samplers(size: int) -> list[Callable[[], float]]:
        shared = client.empty(size, "uint8", _DEVICE)
        shared.torch().fill_(7)
        private = torch.full((size,), 7, dtype=torch.uint8, device=_DEVICE)
        if (ours(shared, True), peers(private, True)) != (7, 7):
            raise AssertionError("The receiver saw other data than was sent.")
        return [_timed(lambda: ours(shared)), _timed(lambda: peers(private))]

    try:
        small, small_peer, large, large_peer, new = interleave(
            rounds, *samplers(_SMALL), *samplers(_LARGE), _timed(fresh)
        )
    finally:
        for process in processes:
            process.kill()
            process.join()
    yield compare("GPU hand-off of 1 GiB", large, small, "of 4 KiB", 1.2)
    yield compare("GPU hand-off of 4 KiB", small, small_peer, "torch.multiprocessing", 0.1)
    yield compare("The same, with a new buffer", new, small_peer, "torch.multiprocessing", 0.1)
    yield compare("GPU hand-off of 1 GiB", large, large_peer, "torch.multiprocessing", 0.1)


def _put(client: tl.Client, rounds: int) -> Row:
    import torch

    source = torch.randint(0, 255, (_LARGE,), dtype=torch.uint8, device=_DEVICE)
    target = torch.empty_like(source)

    def copy() -> None:
        target.copy_(source)
        torch.cuda.synchronize()

    ours, floor = interleave(rounds, _timed(lambda: client.put(source, "large")), _timed(copy))
    if not torch.equal(client.get("large").torch(), source):
        raise AssertionError("The stored tensor differs from the one that was put.")
    return compare("GPU `put` of 1 GiB", ours, floor, "device copy", 1.2)


def _measure(quick: bool) -> Iterator[Row]:
    if reason := _missing():
        yield Row(work="GPU hand-off and `put`", ours=f"not run: {reason}")
        return
    rounds = 20 if quick else 200
    yield Row(work="GPU and driver", ours=_card())
    with tl.serve(), tl.connect() as client:
        yield from _hand_offs(client, rounds)
        yield _put(client, rounds)


MEASUREMENTS = {"gpu": _measure}
