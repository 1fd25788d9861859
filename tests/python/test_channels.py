"""What a channel delivers, and to whom."""

import random
import threading

import numpy as np
import pytest
import torch
from support import MIB, Peer, wait_for_stats

import tensorlend as tl


def number(n):
    return np.array([n])


def value_of(message):
    return int(message.numpy()[0])


def drain(receiver):
    got = []
    while tl.wait([receiver], 0):
        try:
            got.append(value_of(receiver.recv(0)))
        except EOFError:
            break
    return got


def test_a_buffer_reaches_another_process_with_no_copy(client):
    code = """
        with tl.connect(name="camera") as c, c.sender("frames") as tx:
            for i in range(100):
                frame = tx.empty((i % 7, 3), np.uint8)
                frame.numpy()[:] = i
                tx.send(frame, meta={"n": i})
                assert frame.readonly == (i % 7 > 0)
            tx.finish()
            say(c.copied_bytes)
    """
    with client.receiver("frames") as rx, Peer(code) as camera:
        for i, message in enumerate(rx):
            assert (message.sender, message.seq, message.skipped) == ("camera", i, 0)
            assert (message.shape, message.meta) == ((i % 7, 3), {"n": i})
            assert (np.asarray(message) == i).all()
            assert message.readonly
            assert not message.redelivered
        assert i == 99
        assert camera.hear() == "0"
    assert client.copied_bytes == 0


def test_a_private_array_costs_one_copy_whatever_its_layout(client):
    tx, rx = client.sender("c"), client.receiver("c")
    array = np.arange(24, dtype=">f4").reshape(4, 6).T[::2]
    tx.send(array)
    np.testing.assert_array_equal(rx.recv().numpy(), array)
    assert client.copied_bytes == array.nbytes


def test_shapes_and_types_differ_from_message_to_message(client):
    chance = random.Random(5)
    tx, rx = client.sender("c"), client.receiver("c")
    kept = []
    for i in range(400):
        shape = [chance.choice([0, 1, 2, 3, 50]) for _ in range(chance.randrange(4))]
        shape += [1] * chance.choice([0, 0, 40])
        array = np.full(shape, i).astype(chance.choice(["bool", "u1", "f2", "i8", "c16"]))
        meta = {"pad": "x" * chance.choice([0, 100, 140, 200, 5000])}
        tx.send(array, meta)
        message = rx.recv(0)
        assert message.meta == meta
        kept = [*kept[-20:], (message.numpy(), array)]
        for got, sent in kept:
            np.testing.assert_array_equal(got, sent, strict=True)


def test_a_bundle_mixes_buffers_arrays_and_stored_values(client):
    tx, rx = client.sender("c"), client.receiver("c")
    buffer, shared = tx.empty(3, "int32"), client.get(client.put(np.arange(5)))
    buffer.numpy()[:] = 9
    tied, before = torch.ones(100), client.copied_bytes
    members = {"buffer": buffer, "shared": shared, "a": tied, "b": tied, "none": np.ones((0, 6))}
    tx.send(members | {f"w{i}": number(i) for i in range(400)}, {"k": 1})
    message = rx.recv()
    assert client.copied_bytes - before == 400 + 400 * 8
    assert (list(message)[:5], message.meta, message.seq) == (list(members), {"k": 1}, 0)
    assert message["buffer"].numpy().tolist() == [9, 9, 9]
    assert message["shared"].data_ptr() == shared.data_ptr()
    assert message["a"].data_ptr() == message["b"].data_ptr()
    assert message["none"].shape == (0, 6)
    assert value_of(message["w399"]) == 399
    tx.send({})
    assert len(rx.recv()) == 0


def test_receivers_each_get_every_message_and_a_group_shares_them(client):
    alone = client.receiver("c", capacity=100)
    members = [client.receiver("c", group="g", capacity=100) for _ in range(2)]
    tx = client.sender("c")
    for i in range(10):
        tx.send(number(i))
    assert [value_of(members[i % 2].recv(0)) for i in range(10)] == list(range(10))
    assert drain(members[0]) == []
    assert drain(alone) == list(range(10))


def test_a_full_receiver_holds_back_only_the_sender_that_filled_it(client):
    rx, tx, other = client.receiver("c", capacity=2), client.sender("c"), client.sender("c")
    tx.send(number(0))
    tx.send(number(1))
    buffer, before = tx.empty(1, "int64"), client.copied_bytes
    for value in (buffer, number(2)):
        with pytest.raises(TimeoutError, match='"c" had no room'):
            tx.send(value, timeout=0.01)
    assert not buffer.readonly
    assert client.copied_bytes == before
    other.send(number(7), timeout=0)
    blocked = threading.Thread(target=tx.send, args=[number(2)])
    blocked.start()
    got = [rx.recv(30) for _ in range(4)]
    blocked.join()
    assert sorted((m.sender, m.seq, value_of(m)) for m in got) == [
        ("test", 0, 0),
        ("test", 1, 1),
        ("test", 2, 2),
        ("test#2", 0, 7),
    ]


def test_views_count_only_against_memory(client):
    tx, rx = client.sender("c"), client.receiver("c", capacity=1)
    views = []
    for i in range(40_000):  # More than a ring has slots.
        tx.send(number(i), timeout=10)
        views.append(rx.recv(0).numpy())
    assert np.concatenate(views).tolist() == list(range(40_000))
    del views
    rx.close()
    wait_for_stats(client, used_bytes=0, leases=0)


def test_drop_oldest_never_holds_a_sender_back(client):
    latest = client.receiver("c", capacity=1, overflow="drop_oldest")
    recent = client.receiver("c", capacity=3, overflow="drop_oldest")
    tx = client.sender("c")
    for i in range(20_000):  # More than a ring has entries.
        tx.send(number(i), timeout=0)
    message = latest.recv(0)
    assert (value_of(message), message.seq, message.skipped) == (19_999, 19_999, 19_999)
    assert [m.skipped for m in recent.recv_many(9)] == [19_997, 0, 0]
    assert client.stats()["channels"]["c"]["dropped"] == 19_999 + 19_997


def test_skipped_accounts_for_every_message_under_contention(client):
    code = """
        with tl.connect() as c, c.sender("c") as tx:
            for i in range(50_000):
                tx.send(np.array([i]))
            tx.finish()
    """
    expected = 0
    with client.receiver("c", capacity=2, overflow="drop_oldest") as rx, Peer(code):
        for message in rx:
            expected += message.skipped
            assert message.seq == value_of(message) == expected
            expected += 1
    assert expected == 50_000


def test_the_backlog_waits_for_the_first_receiver_only(client):
    tx = client.sender("c", backlog=3)
    for i in range(3):
        tx.send(number(i), timeout=0)
    with pytest.raises(TimeoutError):
        tx.send(number(3), timeout=0)
    with client.receiver("c", capacity=1) as first, client.receiver("c") as second:
        assert (drain(first), drain(second)) == ([0, 1, 2], [])
        tx.send(number(3))
    tx.send(number(4), timeout=0)
    assert drain(client.receiver("c")) == [4]


def test_a_backlog_of_zero_discards(client):
    tx = client.sender("c", backlog=0)
    for i in range(100):
        tx.send(number(i), timeout=0)
    rx = client.receiver("c")
    tx.send(number(100))
    assert drain(rx) == [100]


def test_a_lossy_first_receiver_gets_the_newest_of_the_backlog(client):
    tx = client.sender("c")
    for i in range(5):
        tx.send(number(i))
    message = client.receiver("c", capacity=1, overflow="drop_oldest").recv(0)
    assert (value_of(message), message.skipped) == (4, 4)


def test_a_group_outlives_its_members_and_may_then_change_its_rule(client):
    first = client.receiver("c", group="g", capacity=2)
    with pytest.raises(ValueError, match=r'"g" has capacity 2 .* asks for capacity 8'):
        client.receiver("c", group="g")
    first.close()
    tx = client.sender("c", backlog=0)
    tx.send(number(0))
    tx.send(number(1))
    with pytest.raises(TimeoutError):
        tx.send(number(2), timeout=0)
    rx = client.receiver("c", group="g", capacity=3)
    tx.send(number(2), timeout=0)
    assert drain(rx) == [0, 1, 2]


def test_the_stream_ends_when_enough_senders_finish_and_none_is_open(client):
    rx = client.receiver("c", senders=2)
    first, second, third = (client.sender("c") for _ in range(3))
    first.finish()
    first.finish()
    second.close()
    with pytest.raises(TimeoutError, match="No message"):
        rx.recv(0)
    fourth = client.sender("c")
    third.send(number(1))
    third.finish()
    assert value_of(rx.recv(0)) == 1
    with pytest.raises(TimeoutError):
        rx.recv(0)
    fourth.close()
    with pytest.raises(EOFError, match="has ended") as raised:
        rx.recv()
    assert isinstance(raised.value, tl.Error)
    assert list(rx) == []
    for ended in (first.empty, second.send):
        with pytest.raises(ConnectionError, match="closed"):
            ended(number(1))
    with pytest.raises(ConnectionError, match="closed"):
        second.finish()


@pytest.mark.parametrize("count", [0, 2])
def test_a_late_receiver_gets_a_finished_stream_and_the_name_is_then_free(client, count):
    with client.sender("c") as tx:
        for i in range(count):
            tx.send(number(i))
        tx.finish()
    with client.receiver("c") as rx:
        assert [value_of(m) for m in rx] == list(range(count))
    assert client.stats()["channels"] == {}
    with pytest.raises(TimeoutError):
        client.receiver("c").recv(0)


def test_a_discarded_stream_leaves_no_end_behind(client):
    client.sender("c", backlog=0).finish()
    with pytest.raises(TimeoutError):
        client.receiver("c").recv(0)


def test_recv_many_takes_what_is_there_or_lingers(client):
    tx, rx = client.sender("c"), client.receiver("c")
    with pytest.raises(TimeoutError):
        rx.recv_many(4, timeout=0.01)
    for i in range(6):
        tx.send(number(i))
    assert [m.seq for m in rx.recv_many(4)] == [0, 1, 2, 3]
    assert [m.seq for m in rx.recv_many(4, linger=0.01)] == [4, 5]
    tx.send(number(6))
    later = threading.Timer(0.02, tx.send, [number(7)])
    later.start()
    assert [m.seq for m in rx.recv_many(2, linger=None)] == [6, 7]
    later.join()
    tx.send(number(8))
    tx.finish()
    assert [m.seq for m in rx.recv_many(2, linger=None)] == [8]
    with pytest.raises(EOFError):
        rx.recv_many(2)


def test_wait_names_the_receivers_that_are_ready(client):
    receivers = [client.receiver(name) for name in "abc"]
    assert tl.wait(receivers, 0.01) == []
    code = """
        with tl.connect() as c:
            input(), c.sender("b").send(np.ones(1))
            input(), c.sender("c").finish()
    """
    with Peer(code) as peer:
        threading.Timer(0.02, peer.tell).start()
        assert tl.wait(receivers) == [receivers[1]]
        receivers[1].recv(0)
        peer.tell()
        assert tl.wait(receivers) == [receivers[2]]


def test_no_sender_starves_another(client):
    rx = client.receiver("c")
    for tx in [client.sender("c") for _ in range(3)]:
        for i in range(4):
            tx.send(number(i))
    assert drain(rx) == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]


def test_a_restarted_sender_does_not_overtake_itself(client):
    rx = client.receiver("c")
    for life in range(3):
        with client.sender("c") as tx:
            for i in range(3):
                tx.send(number(3 * life + i))
    assert drain(rx) == list(range(9))


def test_threads_share_a_sender_and_a_receiver(client):
    tx, rx, got = client.sender("c"), client.receiver("c", capacity=2), []

    def produce(base):
        for i in range(500):
            tx.send(number(base + i))

    producers = [threading.Thread(target=produce, args=[500 * i]) for i in range(4)]
    consumers = [threading.Thread(target=lambda: got.extend(map(value_of, rx))) for _ in range(3)]
    for thread in producers + consumers:
        thread.start()
    for thread in producers:
        thread.join()
    tx.finish()
    for thread in consumers:
        thread.join()
    assert sorted(got) == list(range(2000))


@pytest.mark.parametrize("wrap", [lambda m: m, np.asarray, torch.from_dlpack])
def test_a_message_is_forwarded_and_put_with_no_copy(client, wrap):
    first, second = client.sender("a"), client.sender("b")
    with client.receiver("a") as middle, client.receiver("b", capacity=50) as last:
        for i in range(50):
            buffer = first.empty(MIB, "uint8")
            buffer.numpy()[:] = i
            first.send(buffer)
            message = middle.recv()
            second.send(wrap(message))
            client.put(wrap(message), f"n{i % 2}")
        del buffer, message
        assert [set(last.recv(0).numpy()[::4096]) for _ in range(50)] == [{i} for i in range(50)]
    assert [client.take(name).numpy().max() for name in ("n0", "n1")] == [48, 49]
    assert client.copied_bytes == 0
    wait_for_stats(client, used_bytes=0, leases=0)


def test_a_message_moves_between_clients_of_one_process(daemon, client):
    tx, rx = client.sender("a"), client.receiver("a")
    with tl.connect(daemon.address) as other:
        for i in range(50):
            tx.send(number(i))
            assert value_of(other.take(other.put(rx.recv()))) == i
        assert other.copied_bytes == 0


def test_a_buffer_can_be_sent_twice(client):
    tx, rx = client.sender("c"), client.receiver("c")
    buffer = tx.empty(1, "int64")
    buffer.numpy()[0] = 5
    tx.send(buffer)
    tx.send(buffer)
    del buffer
    assert value_of(rx.recv()) == 5
    for _ in range(40):
        tx.empty(1, "int64").numpy()[0] = 0
    assert drain(rx) == [5]


def test_a_mutable_value_is_sent_as_it_was(client):
    view = client.get(client.put(number(1), mutable=True), mode="r+")
    tx, rx = client.sender("c"), client.receiver("c")
    tx.send(view)
    view.numpy()[0] = 2
    assert drain(rx) == [1]


def test_mode_c_gives_a_private_copy(client):
    tx, copier, reader = client.sender("c"), client.receiver("c"), client.receiver("c")
    tx.send({"x": np.ones(4)}, {"k": 1})
    message = copier.recv(mode="c")
    message["x"].torch().add_(1)
    assert (message.seq, message.meta, client.copied_bytes) == (0, {"k": 1}, 64)
    assert reader.recv()["x"].numpy().tolist() == [1, 1, 1, 1]


def test_deleting_a_group_frees_its_messages_and_its_sender(client):
    member, tx = client.receiver("c", group="g", capacity=1), client.sender("c")
    other = client.receiver("c")
    tx.send(number(0))
    blocked = threading.Thread(target=tx.send, args=[number(1)])
    blocked.start()
    client.delete_channel("c", "g")
    blocked.join()
    with pytest.raises(KeyError, match="deleted"):
        member.recv()
    with pytest.raises(KeyError, match='no group named "g"'):
        client.delete_channel("c", "g")
    assert drain(other) == [0, 1]
    other.close()
    wait_for_stats(client, used_bytes=0)


def test_deleting_a_channel_ends_its_waits_and_keeps_its_views(client):
    tx, rx = client.sender("c"), client.receiver("c", group="g")
    tx.send(number(4))
    view = rx.recv()
    threading.Timer(0.02, client.delete_channel, ["c"]).start()
    for call in (rx.recv, lambda: tx.send(number(1))):
        with pytest.raises(KeyError, match="deleted"):
            call()
    with pytest.raises(KeyError, match='no channel named "c"'):
        client.delete_channel("c")
    client.sender("c").send(number(5))
    assert drain(client.receiver("c")) == [5]
    assert value_of(view) == 4


def test_closing_ends_a_wait_in_another_thread(client):
    first, second = client.receiver("c"), client.receiver("c")
    for rx, closed in [(first, first), (second, client)]:
        threading.Timer(0.02, closed.close).start()
        with pytest.raises(ConnectionError, match="closed"):
            rx.recv()


def test_statistics_describe_each_channel(client):
    tx, rx = client.sender("c"), client.receiver("c", group="g")
    lossy = client.receiver("c", capacity=1, overflow="drop_oldest")
    for _ in range(3):
        tx.send(np.zeros(MIB, np.uint8))
    held = rx.recv()
    stats = client.stats()
    assert stats["channels"] == {
        lossy.channel: {
            "senders": 1,
            "receivers": 2,
            "sent": 3,
            "depth": 2,
            "dropped": 2,
            "held_bytes": 3 * MIB,
            "groups": [
                {"name": "g", "receivers": 1, "depth": 2, "dropped": 0},
                {"name": None, "receivers": 1, "depth": 1, "dropped": 2},
            ],
        }
    }
    assert stats["clients"] == [{"name": "test", "leases": 1, "held_bytes": held.nbytes}]


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda c: c.sender(""), ValueError, "name is empty"),
        (lambda c: c.sender("a\x1b"), ValueError, "control character"),
        (lambda c: c.sender("c", backlog=-1), ValueError, "backlog is -1"),
        (lambda c: c.sender("c", device="npu:3"), ValueError, "npu:3"),
        (lambda c: c.receiver("c", capacity=0), ValueError, "from 1 to 10000"),
        (lambda c: c.receiver("c", capacity=10_001), ValueError, "from 1 to 10000"),
        (lambda c: c.receiver("c", overflow="drop"), ValueError, "drop_oldest"),
        (lambda c: c.receiver("c", group=""), ValueError, "group's name is empty"),
        (lambda c: c.receiver("c", senders=0), ValueError, "at least 1"),
        (lambda c: c.receiver("c", spin=-1), ValueError, "spin"),
        (lambda c: c.receiver("c").recv(mode="r+"), PermissionError, "never mutable"),
        (lambda c: c.receiver("c").recv_many(0), ValueError, "at least 1"),
        (lambda c: c.sender("c").send("text"), TypeError, "not a tensor"),
        (lambda c: c.sender("c").send({"": number(1)}), ValueError, "name is empty"),
        (lambda c: c.sender("c").send(number(1), {"k": "x" * MIB}), ValueError, "limit"),
        (lambda c: c.sender("c").empty((-1,)), ValueError, "negative"),
        (lambda c: c.sender("c").empty(1 << 40), MemoryError, "above the limit"),
        (lambda c: c.empty(1).seq, AttributeError, "not a message"),
        (lambda c: tl.wait([c]), TypeError, "Only receivers"),
        (lambda c: tl.wait([]), ValueError, "no receivers"),
    ],
)
def test_bad_input_names_its_cause(client, call, error, text):
    with pytest.raises(error, match=text):
        call(client)


def test_the_limit_on_groups_is_refused_and_recovered_from(client):
    receivers = [client.receiver("c") for _ in range(255)]
    with pytest.raises(MemoryError, match="limit of 255 groups"):
        client.receiver("c")
    client.sender("c").send(number(3))
    views = [receiver.recv(0) for receiver in receivers]
    for receiver in receivers:
        receiver.close()
    assert len([client.receiver("c") for _ in views]) == 255
