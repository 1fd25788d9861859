"""The wheel and the GPU bundle work away from the checkout, on the system's C++ runtime."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest
from support import MIB, ROOT, wait_until

# The first test may have to wait for a build.
pytestmark = pytest.mark.timeout(900)

TOOLCHAIN = Path(sys.prefix).resolve()
SYSTEM_PATH = "/usr/bin:/bin:/usr/sbin:/sbin"
NEIGHBOURS = "torch, jax, onnxruntime, grpc, grpc_tools.protoc"
# What the GPU machine may lack, as prefixes of names in site-packages.
NOT_ON_THE_GPU_MACHINE = ("grpc", "onnx-", "onnx.", "pip", "pytest_timeout")


def output(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def mapped_files(maps):
    return {Path(path) for path in re.findall(r" (/(?!memfd:).*)", maps)}


def system_library(name):
    listing = output("ldconfig", "-p", env={"PATH": SYSTEM_PATH})
    return Path(re.search(rf"\s{re.escape(name)} \(.*64.* => (.*)", listing)[1]).resolve()


def python_outside_conda():
    """Returns an interpreter of our version, or None. Conda's bring a libstdc++ of their own."""
    name = f"python{sysconfig.get_python_version()}"
    candidates = [Path(directory, name) for directory in os.get_exec_path()]
    for manager in (".pyenv/versions", ".local/share/uv/python"):
        candidates += sorted(Path.home().glob(f"{manager}/*/bin/{name}"))
    probe = "import ctypes, os, sys; sys.exit(os.path.exists(sys.base_prefix + '/conda-meta'))"
    for candidate in filter(os.path.exists, candidates):
        if subprocess.run([candidate, "-I", "-c", probe], capture_output=True).returncode == 0:
            return candidate
    return None


class Machine:
    """An empty virtual environment, and variables that lead nowhere else."""

    def __init__(self, directory):
        self.directory = directory
        self.prefix = directory / "venv"
        self.python = self.prefix / "bin" / "python"
        self.site = Path(sysconfig.get_path("platlib", "venv", {"platbase": self.prefix}))
        self.variables = {
            "HOME": str(directory),
            "ORT_DISABLE_TELEMETRY": "1",
            "PATH": f"{self.prefix}/bin:{SYSTEM_PATH}",
        }
        # Conda's interpreter needs these to pass for the system's. Daemons must not inherit them.
        self.client_variables = {}
        self.interpreter_files = set()
        base = python_outside_conda()
        if base is None:
            base = Path(sys.executable).resolve()
            self.client_variables["LD_PRELOAD"] = " ".join(
                str(system_library(name)) for name in ("libgcc_s.so.1", "libstdc++.so.6")
            )
            own = [base, *Path(sysconfig.get_path("stdlib")).glob("lib-dynload/*.so")]
            linked = re.findall(r"=> (/.*) \(", output("ldd", *own))
            self.interpreter_files = {Path(path).resolve() for path in own + linked}
        output(base, "-m", "venv", "--without-pip", self.prefix)

    def install(self, wheel):
        output("uv", "pip", "install", "--offline", "--no-cache", "--python", self.python, wheel)

    def borrow_packages(self, but=()):
        for entry in Path(sysconfig.get_path("platlib")).iterdir():
            if not f"{entry.name}.".startswith(("tensorlend", "__pycache__", *but)):
                (self.site / entry.name).symlink_to(entry)

    def run(self, *command, **variables):
        return output(*command, cwd=self.directory, env=self.variables | variables)

    def from_the_checkout(self, files):
        return {
            file
            for file in files - self.interpreter_files
            if file.is_relative_to(ROOT) or file.is_relative_to(TOOLCHAIN)
        }

    @contextlib.contextmanager
    def serving(self):
        """Runs `tensorlend serve`, and yields its process and its address."""
        address = self.directory / "socket"
        command = ["tensorlend", "serve", f"--address={address}", "--memory-limit=64MiB"]
        with subprocess.Popen(command, cwd=self.directory, env=self.variables) as daemon:
            try:
                wait_until(lambda: address.exists() or daemon.poll() is not None)
                yield daemon, address
            finally:
                daemon.terminate()


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return Path(output(ROOT / "dev", "gpu-bundle", tmp_path_factory.mktemp("dist")).strip())


@pytest.fixture(scope="module")
def wheel(bundle):
    (wheel,) = bundle.parent.glob("tensorlend-*-cp312-abi3-manylinux_2_35_*.whl")
    return wheel


@pytest.fixture(scope="module")
def clean(wheel, tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("clean"))
    machine.install(wheel)
    return machine


@pytest.fixture(scope="module")
def crowded(wheel, tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("crowded"))
    machine.install(wheel)
    machine.borrow_packages()
    return machine


def test_the_installed_wheel_shares_a_tensor_and_loads_nothing_from_the_checkout(clean):
    put = "import tensorlend as tl; tl.connect().put(b'shared', 'x')"
    get = """if True:
        import ctypes, tensorlend as tl
        tensor = tl.connect().get('x')
        assert ctypes.string_at(tensor.data_ptr(), tensor.nbytes) == b'shared'
        print(open('/proc/self/maps').read())
    """
    with clean.serving() as (daemon, address):
        variables = clean.client_variables | {"TENSORLEND_ADDRESS": str(address)}
        clean.run("python", "-c", put, **variables)
        client = mapped_files(clean.run("python", "-c", get, **variables))
        server = mapped_files(Path(f"/proc/{daemon.pid}/maps").read_text())
    assert daemon.returncode == 0

    package = clean.site / "tensorlend"
    assert clean.from_the_checkout(client | server) == set()
    assert {package / "bin/tensorlend-daemon", package / "lib/daemon/libstdc++.so.6"} <= server
    assert package / "_core.abi3.so" in client
    assert {f for f in client if "libstdc++" in f.name} == {system_library("libstdc++.so.6")}
    assert not any(file.is_relative_to(package / "lib/daemon") for file in client)


def test_the_library_path_does_not_replace_a_bundled_library(clean, tmp_path):
    for name in ("libonnxruntime.so.1", "libssl.so.3", "libstdc++.so.6"):
        (tmp_path / name).write_text("Not a library.")
    program = clean.site / "tensorlend/bin/tensorlend"
    assert "--memory-limit" in clean.run(program, "serve", "--help", LD_LIBRARY_PATH=str(tmp_path))


def test_the_extensions_libraries_cannot_be_confused_with_another_packages(clean):
    package = clean.site / "tensorlend"
    libraries = sorted(package.glob("lib/extension/*"))
    (readelf,) = TOOLCHAIN.glob("bin/*-conda-linux-gnu-readelf")
    listing = output(readelf, "-W", "-d", "--dyn-syms", package / "_core.abi3.so", *libraries)
    sonames = re.findall(r"\(SONAME\).*\[(lib.*-tensorlend-.*)\]", listing)
    assert sonames == [library.name for library in libraries] != []
    assert re.findall(r".* UNIQUE .*", listing) == []


def test_the_wheel_has_types_and_licences_but_no_driver_or_toolchain_path(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        assert [name for name in names if bytes(TOOLCHAIN) in archive.read(name)] == []
    assert {"tensorlend/py.typed", "tensorlend/_core.pyi"} <= set(names)
    assert [name for name in names if "libcuda" in name] == []
    licensed = set(re.findall(r"dist-info/licenses/([^/\n]+)/", "\n".join(names)))
    assert {"libstdcxx", "libgrpc", "libprotobuf", "nanobind", "onnxruntime-cpp"} <= licensed


@pytest.mark.parametrize("modules", [f"tensorlend, {NEIGHBOURS}", f"{NEIGHBOURS}, tensorlend"])
def test_the_wheel_works_beside_other_users_of_protobuf(crowded, modules):
    (crowded.directory / "a.proto").write_text('syntax = "proto3"; message A { string b = 1; }')
    code = f"""if True:
        import {modules}
        assert grpc_tools.protoc.main(["protoc", "-I.", "--python_out=.", "a.proto"]) == 0
        with tensorlend.serve("64MiB") as daemon, tensorlend.connect() as client:
            with grpc.insecure_channel("unix:" + daemon.address.removeprefix("unix:")) as channel:
                grpc.channel_ready_future(channel).result(30)
            tensor = client.get(client.put(torch.arange(3.0), meta={{"a": 1}}))
            views = tensor.torch(), jax.numpy.from_dlpack(tensor), tensor.ortvalue().numpy()
            assert [view.tolist() for view in views] == [[0, 1, 2]] * 3
        print(tensorlend.__file__)
    """
    imported = crowded.run("python", "-c", code, JAX_PLATFORMS="cpu")
    assert imported.strip() == str(crowded.site / "tensorlend/__init__.py")


@pytest.fixture(scope="module")
def gpu_machine(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("gpu"))
    machine.borrow_packages(but=NOT_ON_THE_GPU_MACHINE)
    machine.variables["CUDA_VISIBLE_DEVICES"] = ""
    return machine


@pytest.fixture
def unpacked(bundle, tmp_path):
    with tarfile.open(bundle) as archive:
        archive.extractall(tmp_path, filter="data")
    yield tmp_path / "tensorlend-gpu-bundle"
    shutil.rmtree(tmp_path / "tensorlend-gpu-bundle")


def test_the_bundle_passes_without_a_gpu_and_says_what_it_skipped(bundle, gpu_machine, unpacked):
    assert bundle.stat().st_size < 60 * MIB
    gpu_machine.run(unpacked / "run")
    logs = {log.stem: log.read_text() for log in gpu_machine.directory.glob("results/*.log")}
    assert re.findall(r"(\w+): passed", logs["summary"]) == ["cpp", "python", "benchmark"]
    assert re.search(r"PASSED +\] [1-9]", logs["cpp"])
    assert re.search(r"\d+ passed, \d+ skipped", logs["python"])
    assert re.search(r"SKIPPED .*: .*(GPU|CUDA|cuda)", logs["python"])
    assert list(unpacked.glob("site.*")) == []


def test_the_bundle_carries_on_after_a_failure_or_a_hang_and_then_fails(gpu_machine, unpacked):
    (unpacked / "overlay/tensorlend/bin/tensorlend_tests").write_text("#!/bin/sh\nsleep 60\n")
    (unpacked / "tests/python/conftest.py").write_text("raise RuntimeError('planted')")
    (unpacked / "tests/benchmarks/run.py").write_text("print('measured')")
    logs = unpacked / "elsewhere"
    variables = gpu_machine.variables | {"OUT": str(logs), "STEP_SECONDS": "5"}
    assert subprocess.run("./run", cwd=unpacked, env=variables).returncode == 1
    outcomes = re.findall(r"(\w+): (passed|FAILED \w+)", (logs / "summary.log").read_text())
    assert outcomes == [("cpp", "FAILED by"), ("python", "FAILED with"), ("benchmark", "passed")]
    assert "planted" in (logs / "python.log").read_text()
    assert (logs / "benchmark.log").read_text() == "measured\n"
