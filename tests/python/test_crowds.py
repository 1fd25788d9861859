"""The budgets for calls in progress spare clients that behave, even on the smallest daemon."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from daemon_probe import serve_cramped
from support import MIB, wait_for_stats

import tensorlend as tl

IMAGE = np.ones((3, 224, 224), np.float32)  # Small enough to go inside a gRPC message.
FRAME = np.ones((1080, 1920, 3), np.uint8)


@pytest.fixture
def daemon():
    with serve_cramped(listen=0) as daemon:
        yield daemon


@pytest.fixture
def connect(daemon):
    with contextlib.ExitStack() as stack:
        yield lambda address=daemon.tcp_address: stack.enter_context(tl.connect(address))


@pytest.fixture
def threads():
    with ThreadPoolExecutor(100) as pool:
        yield pool


def start_waiting(threads, client, calls):
    futures = []
    for call in calls:
        futures.append(threads.submit(call))
        wait_for_stats(client, waiters=len(futures))
    return futures


def test_waiting_requests_leave_room_for_their_replies(threads, connect, client):
    rx, tx = connect().receiver("c", capacity=1), connect().sender("c")
    requests = start_waiting(threads, client, [lambda: tx.request(IMAGE, timeout=100)] * 80)
    with pytest.raises(TimeoutError):
        client.get("nothing", timeout=0.01)
    for _ in requests:
        rx.recv(30).reply(IMAGE)
    assert all(request.result().nbytes == IMAGE.nbytes for request in requests)


def test_a_burst_of_uploads_ends_nobodys_session(threads, connect):
    bystander = connect()
    bystander.put(np.ones(1), "mine", scoped=True)
    uploaders = [connect() for _ in range(64)]
    assert all(threads.map(lambda uploader: uploader.put(FRAME, "frame"), uploaders))
    assert bystander.list() == ["frame", "mine"]


def test_a_burst_of_downloads_is_slowed_and_not_refused(threads, connect, client):
    reader = connect()
    gets = start_waiting(threads, client, [lambda: reader.get("x", timeout=100)] * 48)
    data = np.arange(2 * MIB // 8)
    client.put(data, "x")
    assert all(np.array_equal(get.result(), data) for get in gets)


def test_readers_of_one_large_bundle_are_all_answered(threads, connect, daemon, client):
    readers = [connect(daemon.address) for _ in range(8)]
    calls = [lambda reader=reader: len(reader.get("x", timeout=100)) for reader in readers]
    gets = start_waiting(threads, client, calls)
    client.put({f"{i:0>1000}": np.ones(0) for i in range(4000)}, "x")
    assert [get.result() for get in gets] == [4000] * 8
