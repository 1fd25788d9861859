"""Stands in for systemd or Kubernetes in the examples whose stages may be killed."""

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

import tensorlend as tl


def say(text: str) -> None:
    """Prints a line in one write, so that those of several processes do not mix."""
    os.write(sys.stdout.fileno(), f"{text}\n".encode())


@contextlib.contextmanager
def connected(*channels: str) -> Iterator[tl.Client]:
    """Connects to $TENSORLEND_ADDRESS, or else a private daemon, and starts `channels` afresh."""
    shared = "TENSORLEND_ADDRESS" in os.environ
    with contextlib.nullcontext() if shared else tl.serve(), tl.connect(name="main") as client:
        for channel in channels:
            with contextlib.suppress(KeyError):
                client.delete_channel(channel)
        say(f"Watch with: tensorlend top --address {client.address}")
        yield client


def supervise(stages: Mapping[str, Callable[[], None]]) -> None:
    """Forks a process for each stage, and another whenever one is killed, until all have ended."""
    running: dict[int, BaseProcess] = {}

    def start(name: str) -> None:
        process = multiprocessing.get_context("fork").Process(target=stages[name], name=name)
        process.start()
        running[process.sentinel] = process
        say(f"{name} has pid {process.pid}")

    try:
        for name in stages:
            start(name)
        while running:
            ended = wait(running)
            process = running.pop(next(each for each in running if each in ended))
            process.join()
            if process.exitcode and process.exitcode > 0:
                sys.exit(f"{process.name} failed")
            if process.exitcode:
                say(f"{process.name} was killed")
                start(process.name)
    finally:
        for process in running.values():
            process.kill()
            process.join()
