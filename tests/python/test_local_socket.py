"""The daemon trusts nothing that a client sends."""

import contextlib
import os
import resource
import socket
import struct
from pathlib import Path

import numpy as np
import pytest
from raw_client import RawClient
from stubs import tensor, uint8
from support import churn, wait_for_stats, wait_until

import tensorlend as tl


@pytest.fixture
def raw(daemon):
    with RawClient(daemon) as raw:
        yield raw


def allocate(raw, size=256):
    return raw.call(allocate={"tensors": [uint8(size)]}).allocate.blocks[0]


def test_versions_are_negotiated_first(daemon):
    with RawClient(daemon, name=None) as raw:
        assert "must be a hello" in raw.call(stats={}).error.message
        assert (
            "versions 2 to 3" in raw.call(hello={"min_version": 2, "max_version": 3}).error.message
        )
        assert raw.call(hello={"min_version": 1, "max_version": 9}).hello.version == 1
        assert "does not know this request" in raw.call().error.message


def test_a_tensor_must_lie_inside_a_block_that_the_session_holds(raw, daemon):
    block = allocate(raw)
    floats = {"dtype": tensor.DATA_TYPE_FLOAT32, "shape": [1], "block": block}
    for bad in (
        uint8(257, block=block),
        uint8(1, block=block, byte_offset=256),
        uint8(2, block=block, byte_offset=2**64 - 1),
        tensor.Tensor(byte_offset=1, **floats),
    ):
        assert "does not fit" in raw.call(put={"tensors": [bad]}).error.message
    with RawClient(daemon) as other:
        reply = other.call(put={"tensors": [uint8(1, block=block)]})
        assert "does not hold block" in reply.error.message


def test_a_published_block_cannot_become_mutable(raw):
    tensors = [uint8(1, block=allocate(raw))]
    assert raw.call(put={"tensors": tensors}).put.ref
    assert "immutable" in raw.call(put={"tensors": tensors, "writable": True}).error.message


def test_releasing_twice_does_not_free_anothers_view(raw, client):
    view = client.get(client.put(np.full(256, 7, np.uint8), "x"))
    block = raw.call(get={"key": "x", "take": True}).get.value.tensors[0].block
    assert raw.call(release=[block.id] * 3, confirm=[1], stats={}).stats.leases == 1
    churn(client, 256)
    assert (view.numpy() == 7).all()


def test_a_segment_cannot_be_resized(raw):
    raw.call(open_segment={"segment_id": allocate(raw).segment_id})
    with pytest.raises(PermissionError):
        os.ftruncate(raw.fds[0], 0)
    assert "no segment" in raw.call(open_segment={"segment_id": 0}).error.message


def test_a_cancelled_take_yields_to_a_newer_value(raw, client):
    client.put(np.ones(1), "x")
    raw.socket.sendall(raw.frame(id=5, get={"key": "x", "take": True}))
    raw.receive()
    newer = client.put(np.ones(1), "x")
    assert raw.call(cancel=[5], get={"key": "x"}).get.value.ref == newer


@pytest.mark.parametrize("fault", ["garbage", "oversized", "descriptor", "fork with a pipe"])
def test_after_a_hang_up_blocks_are_kept_until_the_client_closes(raw, client, fault):
    allocate(raw)
    if fault == "garbage":
        raw.socket.sendall(struct.pack("<I", 3) + b"\xff\xff\xff")
    elif fault == "oversized":
        raw.socket.sendall(struct.pack("<I", 2**32 - 1))
    else:
        raw.fds += os.pipe()
        frame = raw.frame(fork={}) if "fork" in fault else raw.frame()
        socket.send_fds(raw.socket, [frame], raw.fds[:1])
    assert raw.receive().error.message
    with pytest.raises(EOFError):
        raw.receive()
    assert client.stats()["used_bytes"] == 256
    raw.socket.close()
    wait_for_stats(client, used_bytes=0)


def test_clients_that_stall_do_not_hold_up_the_others(raw, daemon, client):
    client.put(np.ones(1), "x", meta={"padding": "x" * 100_000})
    raw.socket.settimeout(0.2)
    with RawClient(daemon) as halfway, pytest.raises(TimeoutError):  # noqa: PT012
        halfway.socket.sendall(halfway.frame(id=1, stats={})[:-1])
        raw.socket.sendall(raw.frame(id=1, get={"key": "x"}) * 1_000_000)
    assert client.get("x").numpy() == 1
    assert client.stats()["leases"] < 100
    raw.socket.close()
    wait_for_stats(client, leases=0)


def test_the_daemon_recovers_from_running_out_of_descriptors(daemon, client):
    in_use = len(os.listdir(f"/proc/{daemon.pid}/fd"))
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (in_use + 5, in_use + 5))
    with contextlib.ExitStack() as crowd:
        for _ in range(20):
            crowd.enter_context(RawClient(daemon, name=None))
        wait_until(lambda: len(os.listdir(f"/proc/{daemon.pid}/fd")) >= in_use + 5)
        with pytest.raises(MemoryError, match="Too many open files"):
            client.put(np.ones(1))
    with tl.connect() as late:
        assert late.get(late.put(np.ones(1))).numpy() == 1


def test_many_undeliverable_takes_lose_nothing(raw, client):
    wait = {"key": "x", "take": True, "timeout": float("inf")}
    raw.socket.sendall(b"".join(raw.frame(id=i, get=wait) for i in range(1, 40_001)))
    wait_for_stats(client, waiters=40_000)
    raw.socket.shutdown(socket.SHUT_RD)
    assert client.put(np.ones(1), "x") == client.get("x").ref


def test_a_frame_of_millions_of_empty_tensors_is_refused_unparsed(raw, daemon):
    tensors = b"\x12\x00" * 15_000_000
    body = b"\x08\x01\x4a\x80\x87\xa7\x0e" + tensors
    raw.socket.sendall(struct.pack("<I", len(body)) + body)
    assert "more than 262144 tensors" in raw.receive().error.message
    peak_kib = Path(f"/proc/{daemon.pid}/status").read_text().split("VmHWM:")[1].split()[0]
    assert int(peak_kib) < 200 * 1024


def test_the_largest_bundle_is_accepted(client):
    member = client.get(client.put(np.ones(1)))
    assert len(client.get(client.put([member] * 262_144))) == 262_144
    with pytest.raises(ValueError, match="limit is 262144"):
        client.put([member] * 262_145)
