"""Refs of one daemon, used on another. They talk over loopback, through a proxy."""

import asyncio
import contextlib
import json
import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import grpc
import models
import numpy as np
import pytest
from proxy import Proxy
from stubs import service, store
from support import MIB, Peer, churn, wait_for_stats, wait_until

import tensorlend as tl
import tensorlend.aio


def noise(size):
    return np.random.default_rng(size).integers(0, 256, size, np.uint8)


@pytest.fixture
def link():
    with Proxy() as link:
        yield link


@pytest.fixture
def owner_daemon(link):
    with tl.serve("256MiB", listen=0, advertise=link.address) as daemon:
        link.target = daemon.tcp_address
        yield daemon


@pytest.fixture
def owner(owner_daemon):
    with tl.connect(owner_daemon.address) as owner:
        yield owner


@pytest.fixture
def node(link, owner):
    """Starts a daemon that may pull from the owner, and returns a client of it."""
    with contextlib.ExitStack() as stack:

        def start(memory_limit="128MiB", peer_timeout=60, **flags):
            daemon = tl.serve(memory_limit, peer=link.address, peer_timeout=peer_timeout, **flags)
            return stack.enter_context(tl.connect(stack.enter_context(daemon).address, "far"))

        yield start


@pytest.fixture
def far(node):
    return node()


@pytest.fixture
def pool(link):
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)


def test_only_a_daemon_that_advertises_puts_an_address_in_its_refs(client):
    assert re.fullmatch(r"tl:[0-9a-f]{16}:1", client.put(noise(1)))
    with tl.serve(listen=0, advertise="127.0.0.1") as daemon, tl.connect() as named:
        ref = named.put(noise(3), "x")
        bare, address = ref.split("@")
        assert address == daemon.tcp_address
        assert named.get(bare).ref == named.get(ref).ref == named.get("x").ref == ref
        with pytest.raises(TimeoutError):
            named.get("x", newer_than=ref)
        with pytest.raises(KeyError, match="stale"):
            named.get(f"tl:{'0' * 16}:1@{address}")
        with pytest.raises(KeyError, match="stale"):
            client.get(bare)


@pytest.mark.parametrize("size", [0, 5, MIB, 9 * MIB + 1])
def test_a_value_is_pulled_once_and_then_shared(owner, far, size):
    ref = owner.put(noise(size), meta={"n": 1})
    first, second = far.get(ref), far.get(ref)
    assert (first.ref, first.meta, first.readonly) == (ref, {"n": 1}, True)
    assert np.array_equal(first.numpy(), noise(size))
    assert size == 0 or first.data_ptr() == second.data_ptr()
    assert far.copied_bytes == size
    wait_for_stats(far, values=0, replicas=1, replica_bytes=size, pulls=1, pulled_bytes=size)
    with grpc.insecure_channel(far.address) as channel:
        stats = service.TensorServiceStub(channel).Stats(store.StatsRequest())
    assert stats.copied_bytes == size
    wait_for_stats(owner, leases=0)


def test_a_bundle_keeps_its_members(owner, far):
    members = {"a": noise(MIB + 3), "none": np.zeros((0, 6), np.int64), "flag": np.array(True)}
    members["b"] = np.arange(500_000.0).reshape(-1, 5)
    bundle = far.get(owner.put(members))
    assert list(bundle) == list(members)
    for name, array in members.items():
        np.testing.assert_array_equal(bundle[name].numpy(), array, strict=True)
    assert list(far.get(owner.put({}))) == []


def test_eight_readers_cause_one_transfer_which_outlives_the_first(owner, far, link, pool):
    array = noise(24 * MIB)
    ref = owner.put(array)
    link.allow(4 * MIB)
    with Peer("tl.connect(sys.argv[1]).get(sys.argv[2])", far.address, ref) as first:
        wait_until(lambda: far.stats()["pulled_bytes"] > 0)
        reads = [pool.submit(far.get, ref) for _ in range(8)]
        wait_for_stats(far, waiters=9)
        far.get(far.put(noise(5)))  # The daemon serves others meanwhile.
        first.kill()
    wait_for_stats(far, waiters=8)
    with pytest.raises(TimeoutError, match=r"had not all come within 0\.05 s"):
        far.get(ref, timeout=0.05)
    link.allow()
    views = [read.result() for read in reads]
    assert len({view.data_ptr() for view in views}) == 1
    assert np.array_equal(views[0].numpy(), array)
    wait_for_stats(far, pulls=1, pulled_bytes=array.nbytes, waiters=0)
    assert link.sent < 1.1 * array.nbytes
    assert far.copied_bytes == array.nbytes + 5


def test_a_pull_ends_with_its_last_reader(owner, far, link):
    ref = owner.put(noise(24 * MIB))

    async def give_up():
        async with await tl.aio.connect(far.address) as client:
            link.allow(4 * MIB)
            read = asyncio.ensure_future(client.get(ref))
            await asyncio.to_thread(link.await_stall)
            read.cancel()
            await asyncio.wait([read])

    asyncio.run(give_up())
    wait_for_stats(far, used_bytes=0, waiters=0, replicas=0)
    link.allow()
    wait_for_stats(owner, leases=0)
    assert np.array_equal(far.get(ref).numpy(), noise(24 * MIB))


@pytest.mark.parametrize("call", ["get", "take"])
@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_a_broken_link_is_an_error_and_loses_nothing(owner, node, link, pool, call, fault):
    far = node(peer_timeout=2 if fault == "stall" else 60)
    ref = owner.put(noise(24 * MIB))
    link.allow(4 * MIB)
    read = pool.submit(getattr(far, call), ref)
    link.await_stall()
    if fault == "cut":
        link.cut()
    why = "sent nothing for 2 s" if fault == "stall" else "cannot be reached"
    with pytest.raises(ConnectionError, match=f"daemon at {link.address}: .*{why}"):
        read.result()
    wait_for_stats(far, used_bytes=0, replicas=0, pulls=0, waiters=0)
    link.cut()
    wait_for_stats(owner, values=1, leases=0)
    assert np.array_equal(far.get(ref).numpy(), noise(24 * MIB))


def test_a_slow_transfer_outlasts_the_stall_limit_and_the_clients_patience(owner, node, link, pool):
    far = node(peer_timeout=4)
    ref = owner.put(noise(24 * MIB))
    link.allow(0)
    read, start = pool.submit(far.get, ref), time.monotonic()
    while not read.done():
        link.allow(MIB)
        time.sleep(0.5)  # The speed of the link.
    assert time.monotonic() - start > 10.5
    assert np.array_equal(read.result().numpy(), noise(24 * MIB))


def test_an_owner_that_is_killed_and_restarted(owner_daemon, owner, far, link, pool):
    kept, lost = owner.put(noise(9)), owner.put(noise(24 * MIB))
    far.get(kept)
    link.allow(2 * MIB)
    read = pool.submit(far.get, lost)
    link.await_stall()
    os.kill(owner_daemon.pid, signal.SIGKILL)
    link.allow()
    for attempt in (read.result, lambda: far.get(lost), lambda: far.delete(lost)):
        with pytest.raises(ConnectionError, match=f"daemon at {link.address}: It has stopped"):
            attempt()
    wait_for_stats(far, used_bytes=256, replicas=1)
    assert np.array_equal(far.get(kept).numpy(), noise(9))
    with tl.serve(listen=0, advertise=link.address) as again, tl.connect() as new_owner:
        link.target = again.tcp_address
        refs = [new_owner.put(noise(size)) for size in (3, 4)]
        with pytest.raises(KeyError, match="stale"):
            far.get(lost)
        assert far.get(refs[1]).shape == (4,)


def test_a_daemon_stops_in_the_middle_of_a_take(owner, link, pool):
    ref = owner.put(noise(24 * MIB))
    link.allow(2 * MIB)
    with tl.serve(peer=link.address) as daemon, tl.connect() as far:
        read = pool.submit(far.take, ref)
        link.await_stall()
        daemon.stop()
        assert daemon._process.returncode == 0
        assert isinstance(read.exception(), ConnectionError)
    link.allow()
    wait_for_stats(owner, values=1, leases=0)


def test_mutable_values_and_writing_are_refused(owner, far):
    ref = owner.put(noise(8), mutable=True)
    for call in (far.get, far.take):
        with pytest.raises(ValueError, match="mutable"):
            call(ref)
    wait_for_stats(owner, values=1)
    ref = owner.put(noise(8))
    with pytest.raises(PermissionError, match="another daemon's"):
        far.get(ref, mode="r+")
    far.get(ref, mode="c").numpy()[:] = 0
    assert np.array_equal(far.get(ref).numpy(), noise(8))


def test_of_takers_on_two_nodes_one_wins(owner, node, pool):
    nodes = [node(), node()]
    ref = owner.put(noise(3 * MIB), "job")
    for far in nodes:
        far.get(ref)
    takes = [pool.submit(far.take, ref) for far in nodes * 2]
    (won,) = [take.result() for take in takes if not isinstance(take.exception(), KeyError)]
    assert np.array_equal(won.numpy(), noise(3 * MIB))
    wait_for_stats(owner, values=0, used_bytes=0)
    del won, takes
    for far in nodes:
        wait_for_stats(far, replicas=0, used_bytes=0)


def test_a_take_that_cannot_be_delivered_goes_back_to_the_owner(owner, far):
    ref = owner.put(noise(5 * MIB), "job")
    with grpc.insecure_channel(far.address) as channel, pytest.raises(grpc.RpcError) as refused:
        service.TensorServiceStub(channel).Get(store.GetRequest(key=ref, take=True))
    assert refused.value.code() == grpc.StatusCode.OUT_OF_RANGE
    assert owner.get("job", timeout=30).ref == ref
    wait_for_stats(far, used_bytes=0, pulls=1)


def test_delete_goes_to_the_owner_and_other_replicas_stay(owner, node):
    deleter, holder, late = node(), node(), node()
    ref = owner.put(noise(MIB), "x")
    view = deleter.get(ref)
    holder.get(ref)
    deleter.delete(ref)
    assert owner.list() == []
    churn(deleter, MIB)
    assert np.array_equal(view.numpy(), noise(MIB))
    assert np.array_equal(holder.get(ref).numpy(), noise(MIB))
    for call in (deleter.get, late.get, holder.delete, holder.get):
        with pytest.raises(KeyError, match="unknown"):
            call(ref)


def test_replicas_are_evicted_oldest_first_and_never_while_viewed(owner, node, pool):
    far = node("32MiB")
    a, b, c = (owner.put(np.full(10 * MIB, n, np.uint8)) for n in range(3))
    view = far.get(a)
    for ref in (b, c, b):
        far.get(ref)
    far.put(noise(10 * MIB), "own")  # Evicts c alone.
    far.get(b)
    wait_for_stats(far, replicas=2, pulls=3)
    other = far.get(c)  # Evicts b.
    with pytest.raises(MemoryError, match=r'Cannot pull .* views held by "far"'):
        far.get(b)
    with pytest.raises(MemoryError, match="Cannot pull"):
        far.get(b, timeout=0.2)
    assert not view.numpy().any()
    read = pool.submit(far.get, b, timeout=30)
    wait_until(lambda: far.stats()["waiters"] > 1)
    del other
    assert (read.result().numpy() == 1).all()
    assert not view.numpy().any()
    assert far.list() == ["own"]
    with pytest.raises(MemoryError, match="alone is above the limit"):
        far.get(owner.put(noise(33 * MIB)), timeout=None)


def test_the_owner_sends_little_ahead_of_a_pull_that_waits_for_room(owner, node, link):
    far = node("100MiB")
    for _ in range(4):  # Left to itself, gRPC would widen its window meanwhile.
        far.take(owner.put(np.zeros(64 * MIB, np.uint8)))
    room, before = far.empty(64 * MIB, "uint8"), link.sent
    with pytest.raises(MemoryError):
        far.get(owner.put(np.zeros(64 * MIB, np.uint8)), timeout=1)
    assert link.sent - before < 6 * MIB
    del room


def test_a_call_that_waits_for_room_gets_that_of_a_pull_under_way(owner, node, link, pool):
    far = node("64MiB")
    ref = owner.put(noise(40 * MIB))
    link.allow(2 * MIB)
    read = pool.submit(lambda: far.get(ref).nbytes)
    wait_until(lambda: far.stats()["pulled_bytes"] > 0)
    room = pool.submit(far.empty, 40 * MIB, "uint8", timeout=None)
    wait_for_stats(far, waiters=2)
    link.allow()
    assert read.result() == room.result(timeout=30).nbytes


def test_many_pulls_take_turns(owner, far):
    refs = [owner.put(np.array(n)) for n in range(400)]

    async def read_all():
        async with await tl.aio.connect(far.address) as client:
            for call in (client.get, client.take):
                views = await asyncio.gather(*map(call, refs))
                assert [view.numpy().item() for view in views] == list(range(400))

    asyncio.run(read_all())


def test_a_silent_owner_has_sixteen_calls_and_fails_the_rest_with_them(owner, node, link):
    far = node(peer_timeout=2)
    far.get(owner.put(noise(1)))
    refs = [owner.put(noise(1)) for _ in range(40)]
    link.allow(0)

    async def take_all():
        async with await tl.aio.connect(far.address) as client:
            return await asyncio.gather(*map(client.take, refs), return_exceptions=True)

    assert all("sent nothing for 2 s" in str(error) for error in asyncio.run(take_all()))
    assert link.heard.count(b"tl:") == 1 + 16
    assert link.connections == 1


@pytest.mark.parametrize("call", ["get", "take"])
def test_pulls_that_wait_for_room_hold_nothing_and_hold_up_nobody(owner, node, call):
    far = node("16MiB")
    array = noise(6 * MIB)
    refs = [owner.put(array) for _ in range(20)]

    async def read(client, ref):
        return np.array_equal((await getattr(client, call)(ref, timeout=None)).numpy(), array)

    async def read_all():
        room = far.empty(12 * MIB, "uint8")
        async with await tl.aio.connect(far.address) as client:
            reads = asyncio.gather(*(read(client, ref) for ref in refs))
            await asyncio.to_thread(wait_for_stats, far, waiters=40)  # For peers, and for room.
            wait_for_stats(owner, values=20, leases=0)
            assert far.take(owner.put(noise(5)), timeout=30).shape == (5,)
            del room
            assert all(await asyncio.wait_for(reads, 60))

    asyncio.run(read_all())
    wait_for_stats(owner, values=20 if call == "get" else 0)


def test_the_call_after_a_timeout_dials_afresh(owner, far, link):
    far.get(owner.put(noise(1)))
    ref = owner.put(noise(5))
    link.allow(0)
    with pytest.raises(TimeoutError):
        far.get(ref, timeout=0.5)
    link.allow()
    assert np.array_equal(far.get(ref).numpy(), noise(5))
    assert link.connections == 2


def test_a_failed_take_can_be_tried_again_at_once(owner, node):
    far = node("4MiB")
    ref = owner.put(noise(32 * MIB))
    for _ in range(50):
        with pytest.raises(MemoryError):
            far.take(ref)
    wait_for_stats(owner, values=1)
    owner.delete(ref)
    with pytest.raises(KeyError):
        far.take(ref)


def test_an_idle_replica_goes_and_a_viewed_one_stays(owner, node):
    far = node(replica_seconds=0.05)
    view = far.get(owner.put(noise(256)))
    far.get(owner.put(noise(512)))
    wait_for_stats(far, replicas=1, used_bytes=256)
    del view
    wait_for_stats(far, replicas=0, used_bytes=0)


def test_a_replica_counts_against_one_readers_quota(owner, node, link, pool):
    far = node(quota="far=3MiB")
    a, b, c = (owner.put(noise(2 * MIB + n)) for n in range(3))
    with tl.connect(far.address, "free") as free:
        free.get(c)
        view = far.get(a)
        with pytest.raises(MemoryError, match='"far"'):
            far.get(b)
        link.allow(0)
        poor = pool.submit(far.get, b)
        wait_for_stats(far, waiters=1)
        rich = pool.submit(free.get, b)
        wait_for_stats(far, waiters=2)
        link.allow()
        assert isinstance(poor.exception(), MemoryError)
        assert rich.result().ref == far.get(b).ref == b
    del view, rich
    far.empty(2 * MIB, "uint8")  # Evicts its own replica, and nobody else's.
    wait_for_stats(far, replicas=2, replica_bytes=4 * MIB + 3)


def test_newer_than(owner, far):
    old, new = owner.put(noise(1)), owner.put(noise(2))
    assert far.get(new, newer_than=old).ref == new
    with pytest.raises(ValueError, match="never gets a newer"):
        far.get(old, newer_than=old)
    ref = far.put(noise(3), "x")
    assert far.get("x", newer_than=new).ref == ref


def test_a_model_and_its_inputs_are_pulled_to_run(owner, far, link, tmp_path):
    (tmp_path / "m.onnx").write_bytes(models.linear(np.eye(64, dtype=np.float32) * 3))
    model = owner.put_model(tmp_path / "m.onnx", "m")
    x = np.ones((2, 64), np.float32)
    link.allow(0)
    with pytest.raises(TimeoutError, match="Cannot pull"):
        far.run(model, x, timeout=0.05)
    link.allow()
    before = far.copied_bytes
    assert (far.run(model, x)["y"].numpy() == 3).all()
    assert far.copied_bytes - before == x.nbytes + far.stats()["replica_bytes"]
    assert (far.run(far.session(model), x)["y"].numpy() == 3).all()
    assert far.stats()["pulls"] == 1
    other = owner.put_model(tmp_path / "m.onnx", "other")
    request = store.RunRequest(model=other, inputs_key=owner.put({"x": 2 * x}))
    with grpc.insecure_channel(far.address) as channel:
        stub = service.TensorServiceStub(channel)
        assert stub.Run(request).outputs.tensors[0].data == (6 * x).tobytes()
        for ref in (model, other, request.inputs_key):
            stub.Delete(store.DeleteRequest(key=ref))
    wait_for_stats(far, replicas=0, used_bytes=0)


def test_a_cancelled_run_stops_its_pull(owner, far, link):
    link.allow(0)
    with grpc.insecure_channel(far.address) as channel:
        run = service.TensorServiceStub(channel).Run.future(store.RunRequest(model=owner.put({})))
        wait_for_stats(far, waiters=1)
        run.cancel()
        wait_for_stats(far, waiters=0)


def test_the_command_line_multiprocessing_and_a_client_over_tcp(owner, link, tmp_path):
    ref = owner.put(noise(2 * MIB))
    with tl.serve(listen=0, peer=link.address) as daemon, tl.connect() as far:
        with tl.connect(daemon.tcp_address) as remote:
            assert np.array_equal(remote.get(ref).numpy(), noise(2 * MIB))
            assert remote.copied_bytes == 4 * MIB
        passed = ForkingPickler.loads(ForkingPickler.dumps(far.get(ref)))
        assert passed.ref == ref
        assert np.array_equal(passed.numpy(), noise(2 * MIB))
        info = subprocess.check_output(["tensorlend", "info", ref, "--json"])
        assert json.loads(info)["ref"] == ref
        subprocess.check_output(["tensorlend", "get", ref, tmp_path / "x.npy"])
        assert np.array_equal(np.load(tmp_path / "x.npy"), noise(2 * MIB))
        subprocess.check_output(["tensorlend", "rm", ref])
        wait_for_stats(far, pulls=1, replicas=0)
    wait_for_stats(owner, values=0)
