"""Rows for what the daemon itself costs: CPU when idle, and memory per value."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

import numpy as np
from harness import cpu_clock, run_cpp, threads
from report import Row, format_seconds

import tensorlend as tl

# Long enough for the daemon to have given its spare memory back.
_SETTLE_SECONDS = 11

METHOD = (
    "Each figure is from one run. Idle time is the CPU clock of the whole process, with a client "
    f"connected and a value stored, from {_SETTLE_SECONDS} s after the last call; a wake-up is a "
    "voluntary context switch. Memory is the growth in the daemon's anonymous memory and in its "
    "pooled bytes, less the values' own bytes."
)


def _wake_ups(pid: int) -> dict[tuple[str, int], int]:
    """Returns the count so far for each thread, by its name and id."""
    counts = {}
    for thread in threads(pid):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            lines = (thread / "status").read_text().splitlines()
            fields = dict(line.split(":", 1) for line in lines)
            key = fields["Name"].strip(), int(thread.name)
            counts[key] = int(fields["voluntary_ctxt_switches"])
    return counts


def _idle(quick: bool) -> Iterator[Row]:
    seconds = 2 if quick else 10
    with tl.serve() as daemon, tl.connect(daemon.address) as client:
        client.put(np.ones(4096, np.uint8), "small")
        clock = cpu_clock(daemon.pid)
        time.sleep(_SETTLE_SECONDS)
        before = _wake_ups(daemon.pid)
        start = time.clock_gettime_ns(clock)
        time.sleep(seconds)
        used = (time.clock_gettime_ns(clock) - start) / 1e9
        woken = {key: n - before.get(key, 0) for key, n in _wake_ups(daemon.pid).items()}
    by_thread = ", ".join(f"`{name}` {n}" for (name, _), n in woken.items())
    yield Row(
        work=f"Idle daemon's CPU time in {seconds} s",
        ours=f"{format_seconds(used)} ({used / seconds:.4%} of a core)",
        target="0",
        met=used == 0,
        note=f"The idle daemon woke {sum(woken.values())} times. By thread: {by_thread}.",
    )


def _footprint(quick: bool) -> Iterator[Row]:
    count = 50_000 if quick else 1_000_000
    each = run_cpp("Footprint", count)
    overhead = each["private_bytes"] + each["pooled_bytes"] - each["own_bytes"]
    yield Row(
        work=f"Overhead of each of {count:,} named values",
        ours=f"{overhead:.0f} B",
        target="< 1 KiB",
        met=overhead < 1024,
        note=f"A value of {each['own_bytes']:.0f} B with a name of {each['name_bytes']:.0f} B took "
        f"{each['private_bytes']:.0f} B of private memory and {each['pooled_bytes']:.0f} B of the "
        "pool.",
    )


MEASUREMENTS = {"daemon/idle": _idle, "daemon/footprint": _footprint}
