"""Helpers for tests that span processes."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np

MIB = 1 << 20
ROOT = Path(__file__).parents[2]

_PRELUDE = """
import os, signal, sys
import numpy as np
import tensorlend as tl
def say(*words): print(*words, flush=True)
"""


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)


def wait_for_stats(client, **expected):
    def current():
        stats = client.stats()
        return {key: stats[key] for key in expected}

    with contextlib.suppress(AssertionError):
        wait_until(lambda: current() == expected)
    assert current() == expected


def churn(client, nbytes, count=20):
    """Overwrites whatever freed blocks of that size the pool has."""
    refs = [client.put(np.full(nbytes, 0xEE, np.uint8)) for _ in range(count)]
    for ref in refs:
        client.delete(ref)


def process_state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "gone"


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: process_state(pid) == "T")
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def serving(*flags, **options):
    command = ["tensorlend", "serve", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            assert "serving unix:///" in process.stdout.readline()
            yield process
        finally:
            process.kill()


def _command(code, args):
    ignore = "ignore:This process:DeprecationWarning"
    return [sys.executable, "-W", ignore, "-c", _PRELUDE + textwrap.dedent(code), *map(str, args)]


def run(code, *args, check=True, **options):
    """Runs code in a new interpreter, which has np, tl and say."""
    result = subprocess.run(
        _command(code, args), capture_output=True, text=True, timeout=150, **options
    )
    assert not check or result.returncode == 0, result.stderr
    return result


class Peer(subprocess.Popen):
    """Like run, in the background. The code calls input() to wait for tell()."""

    def __init__(self, code, *args, **options):
        pipe = subprocess.PIPE
        super().__init__(_command(code, args), stdin=pipe, stdout=pipe, text=True, **options)

    def hear(self):
        return self.stdout.readline().strip()

    def tell(self, line=""):
        print(line, file=self.stdin, flush=True)

    def ask(self, line=""):
        self.tell(line)
        return self.hear()

    def __exit__(self, *exc_info):
        self.kill()
        super().__exit__(*exc_info)
