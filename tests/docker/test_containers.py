"""Containers of different users that share one socket volume and nothing else."""

import os
import time

import pytest
from engine import docker, inspect
from support import MIB, wait_until

pytestmark = pytest.mark.timeout(180, func_only=True)


def used_bytes(daemon):
    code = "import tensorlend; print(tensorlend.connect().stats()['used_bytes'])"
    return int(docker("exec", daemon.name, "python", "-c", code))


def test_the_image_serves_as_an_ordinary_user_reports_its_health_and_stops_cleanly(host):
    daemon = host.daemon(options=["--health-interval=1s", "--health-start-period=1s"])

    def health():
        return inspect(daemon.name)["State"]["Health"]["Status"]

    assert docker("exec", daemon.name, "id", "-u") == "1000"
    wait_until(lambda: health() == "healthy")
    docker("kill", "--signal=STOP", daemon.name)
    wait_until(lambda: health() == "unhealthy", timeout=60)
    docker("kill", "--signal=CONT", daemon.name)
    docker("stop", daemon.name)
    assert daemon.wait() == 0


def test_more_than_dev_shm_holds_is_shared_with_no_copy(host):
    host.daemon("--memory-limit=1GiB")
    writer = host.client("""
        import os, shutil
        assert shutil.disk_usage("/dev/shm").total == 64 << 20
        c = tl.connect()
        buffer = c.empty(512 << 20, "uint8")
        buffer.numpy()[:] = 7
        c.put(buffer, "big", mutable=True)
        view = c.get("big", mode="r+").numpy()
        input()
        view[-1] = 9
        print(c.copied_bytes, os.listdir("/dev/shm"))
        """)
    code = """
        c = tl.connect()
        view = c.get("big", timeout=60).numpy()
        print(view.size, view.min(), view.max())
        input()
        print(view[-1], c.copied_bytes)
        """
    # A copy would not fit in the reader's container.
    reader = host.client(code, user=1002, options=["--memory=128m", "--memory-swap=128m"])
    assert reader.hear() == f"{512 * MIB} 7 7"
    assert writer.ask() == "0 []"
    assert reader.ask() == "9 0"


def test_a_killed_container_s_memory_is_reclaimed(host):
    daemon = host.daemon("--memory-limit=256MiB")
    code = """
        c = tl.connect()
        buffer, view = c.empty(100 << 20, "uint8"), c.take(c.put(c.empty(100 << 20, "uint8")))
        print("holding")
        input()
        """
    holder = host.client(code)
    assert holder.hear() == "holding"
    assert used_bytes(daemon) >= 200 * MIB
    docker("kill", holder.name)
    wait_until(lambda: used_bytes(daemon) == 0)
    assert host.client(code, user=1002).hear() == "holding"


def test_a_client_keeps_its_view_and_rejoins_a_new_daemon(host):
    daemon = host.daemon()
    client = host.client("""
        c = tl.connect()
        view = c.get(c.put(np.arange(5)))
        print("holding")
        input()
        try:
            c.list()
        except ConnectionError:
            pass
        try:
            c.get(view.ref)
        except KeyError:
            print(view.numpy(), c.get(c.put(np.arange(3))).numpy())
        """)
    assert client.hear() == "holding"
    docker("kill", daemon.name)
    daemon.wait()
    host.daemon()
    assert client.ask() == "[0 1 2 3 4] [0 1 2]"


def test_a_user_outside_the_group_is_told_the_path_owner_and_mode(host):
    host.daemon()
    code = """
        try:
            print(tl.connect().list())
        except PermissionError as error:
            print(error)
        """
    assert host.client(code).result() == "[]"
    error = host.client(code, member=False).result()
    for fact in ("/run/tensorlend/tensorlend.sock", "1000", "group 7070 and mode 0660"):
        assert fact in error


def test_a_client_that_starts_early_waits(host):
    client = host.client("print('connecting'); print(tl.connect(timeout=60).list())")
    assert client.hear() == "connecting"
    time.sleep(3)
    assert client.poll() is None
    host.daemon()
    assert client.result() == "[]"


@pytest.mark.parametrize("flags", [[], ["--memory-limit=192MiB"]])
def test_running_out_under_a_memory_cap_is_an_error(host, flags):
    daemon = host.daemon(*flags, options=["--memory=256m", "--memory-swap=256m"])
    code = """
        c, refs = tl.connect(), []
        try:
            while True:
                refs.append(c.put(np.full((1080, 1920, 3), len(refs), np.uint8)))
        except MemoryError:
            assert all((c.get(ref).numpy() == i).all() for i, ref in enumerate(refs))
            print(len(refs))
        """
    frames = int(host.client(code, options=["--memory=96m", "--memory-swap=96m"]).result())
    assert 64 * MIB < frames * 1080 * 1920 * 3 <= 192 * MIB
    state = inspect(daemon.name)["State"]
    assert (state["Running"], state["OOMKilled"]) == (True, False)


def test_gpus_are_matched_between_containers_with_the_fake_driver(host):
    def seeing(devices):
        return [
            f"--volume={os.environ['TENSORLEND_FAKE_CUDA']}:/driver:ro",
            "--env=LD_LIBRARY_PATH=/driver",
            f"--env=CUDA_VISIBLE_DEVICES={devices}",
        ]

    host.daemon(options=seeing("0,1"))
    code = """
        c = tl.connect()
        c.put(np.arange(24), "on Y", device="cuda:1")
        print(c.stats()["devices"]["cuda:1"]["uuid"])
        """
    uuid = host.client(code, options=seeing("0,1")).result()
    code = """
        c = tl.connect()
        assert c.get("on Y", device="cpu").numpy().sum() == 276
        try:
            view = c.get("on Y")
            print(view.device, view.to("cpu").numpy().sum())
        except ValueError as error:
            print(error)
        """
    assert host.client(code, user=1002, options=seeing("1,0")).result() == "cuda:0 276"
    assert uuid in host.client(code, user=1002, options=seeing("0")).result()
    assert uuid in host.client(code, user=1002).result()  # It has no driver at all.
