"""Kills and stops a pipeline's processes at random: chaos.py SEED KILLS. Prints what it counted.

It is a program of its own so that it can fork, which makes a restart take milliseconds.
"""

import collections
import contextlib
import ctypes
import json
import mmap
import os
import random
import signal
import sys
import time
import traceback

import numpy as np
from support import wait_until

import tensorlend as tl

SENDERS = 2
PR_SET_PDEATHSIG = 1


def shared(shape, dtype):
    memory = mmap.mmap(-1, int(np.prod(shape)) * np.dtype(dtype).itemsize)
    return np.frombuffer(memory, dtype).reshape(shape)


# A message's stamp is its sender's index and a number that goes on through restarts.
begun = shared(SENDERS, np.int64)
sent = shared((SENDERS, 1 << 26), bool)  # Its send returned.
seen = shared((SENDERS, 1 << 26), bool)  # The blocking group has had it.
draining = shared(1, bool)
progress = {role: shared(1, np.int64) for role in ("0", "1", "group", "lossy", "requests")}


def contents(stamp):
    return np.arange(stamp, stamp + (1, 7, 500, 3000, 20000)[stamp // SENDERS % 5])


def verify(message):
    """Returns the stamp."""
    parts = list(message.numpy().values()) if isinstance(message, tl.Bundle) else [message.numpy()]
    stamp = int(parts[0][0])
    assert all(np.array_equal(part, contents(stamp)) for part in parts), "a message is torn"
    return stamp


class Views(collections.deque):
    """Keeps the latest few, and checks each when it is opened and when it is dropped."""

    def open(self, message):
        self.append((message, verify(message)))
        if len(self) > 4:
            old, stamp = self.popleft()
            assert verify(old) == stamp, "a block was reused while it was held"
        return self[-1][1]


def send(client, index):
    tx = client.sender("frames")
    while not draining[0]:
        number = int(begun[index])
        begun[index] += 1
        value = data = contents(number * SENDERS + index)
        if number % 3:
            value = tx.empty(data.shape, data.dtype)
            value.numpy()[:] = data
        tx.send({"a": value, "b": data} if number % 7 == 0 else value)
        sent[index, number] = True
        progress[str(index)] += 1
    signal.pause()


def work(client, poll):
    rx, views = client.receiver("frames", group="workers", capacity=4), Views()
    other = client.receiver("quiet")
    while True:
        if poll:  # On eventfds, not a futex.
            tl.wait([rx, other])
        with contextlib.suppress(TimeoutError):
            message = rx.recv(0 if poll else None)
            number, index = divmod(views.open(message), SENDERS)
            assert message.redelivered or not seen[index, number], "a message came twice"
            seen[index, number] = True
            if number % 50 == 0:  # Moves the hold to the daemon.
                views.open(client.take(client.put(message, scoped=True)))
            if poll:
                message.ack()
            progress["group"] += 1


def record(client):
    views, expected = Views(), {}
    for message in client.receiver("frames", capacity=1, overflow="drop_oldest"):
        views.open(message)
        first = message.seq - message.skipped
        assert expected.get(message.sender, first) == first, "skipped is wrong"
        expected[message.sender] = message.seq + 1
        progress["lossy"] += 1


def ask(client):
    tx, views = client.sender("requests"), Views()
    while not draining[0]:
        stamp = random.randrange(1 << 40)
        try:
            reply = tx.request(contents(stamp))
        except ConnectionError as error:  # It was given up on.
            if "will have no reply" not in str(error):
                raise
            continue
        assert views.open(reply) == stamp + 1, "a reply went to another request"
        progress["requests"] += 1
    signal.pause()


def answer(client):
    for message in client.receiver("requests", group="servers"):
        message.reply(contents(verify(message) + 1))


ROLES = [(send, 0), (send, 1), (work, False), (work, True), (record,), (ask,), (answer,), (answer,)]


def start(role):
    if pid := os.fork():
        return pid
    try:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        role[0](tl.connect(name=f"{role[0].__name__} {os.getpid()}"), *role[1:])
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    assert os.waitpid(pid, 0)[1] == signal.SIGKILL, "a process failed by itself"


def wait_for_progress():
    # More than the queues hold, so that each must have been woken.
    goals = {role: count[0] + 10 for role, count in progress.items()}
    try:
        wait_until(lambda: all(progress[role][0] >= goal for role, goal in goals.items()))
    except AssertionError:
        sys.exit(f"stuck: {[role for role, goal in goals.items() if progress[role][0] < goal]}")


def main(seed, kills):
    rng, stops = random.Random(seed), 0
    # A group is owed only what is sent once it exists, and the recorder might come first.
    with tl.connect() as client:
        client.receiver("frames", group="workers").close()
    pids = [start(role) for role in ROLES]
    for _ in range(kills):
        victim, paused = rng.sample(range(len(ROLES)), 2)
        stopping = rng.random() < 0.5
        if stopping:
            os.kill(pids[paused], signal.SIGSTOP)
            stops += 1
        time.sleep(rng.random() * 0.01)
        kill(pids[victim])
        pids[victim] = start(ROLES[victim])
        if stopping:
            time.sleep(rng.random() * 0.02)
            os.kill(pids[paused], signal.SIGCONT)
        if rng.random() < 0.6:  # Or else the next may die while it starts.
            wait_for_progress()
    wait_for_progress()
    draining[0] = True

    def lost():
        return int((sent[:, : begun.max()] > seen[:, : begun.max()]).sum())

    with tl.connect() as client:

        def given_up():
            groups = client.stats()["channels"]["frames"]["groups"]
            return next(group["dropped"] for group in groups if group["name"] == "workers")

        def settled():
            counts.update(lost=lost(), given_up=given_up(), received=int(progress["group"][0]))
            return counts["lost"] <= counts["given_up"]

        counts = {}
        with contextlib.suppress(AssertionError):
            wait_until(settled)
    for pid in pids:
        kill(pid)
    print(json.dumps({"kills": kills, "stops": stops, **counts}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
