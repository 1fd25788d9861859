from __future__ import annotations

import contextlib

import numpy as np
from peer_servers import local_ray

from .interface import Transport, answer


class _Consumer:
    def answer(self, array: np.ndarray) -> int:
        return answer(array)


class RayActor(Transport):
    """An actor call. Ray inlines a small array, and puts a large one in its object store."""

    def __init__(self, stack: contextlib.ExitStack, max_bytes: int) -> None:
        self._ray = stack.enter_context(local_ray())
        self._actor = self._ray.remote(enable_task_events=False)(_Consumer).remote()

    def send(self, array: np.ndarray) -> int:
        return self._ray.get(self._actor.answer.remote(array))
