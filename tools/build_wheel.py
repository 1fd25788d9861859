"""Packs a finished build into a self-contained wheel, and prints its path.

Usage: build_wheel.py BUILD_DIRECTORY OUTPUT_DIRECTORY
"""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import conda_env
from bundle_libraries import PLATFORM_TAG, bundle_extension, bundle_programs

ROOT = Path(__file__).resolve().parents[1]
# Within the wheel.
PROGRAMS = Path("tensorlend/bin")
PROGRAM_LIBRARIES = Path("tensorlend/lib/daemon")
_EXTENSION = Path("tensorlend/_core.abi3.so")
_EXTENSION_LIBRARIES = Path("tensorlend/lib/extension")

_TAG = f"cp312-abi3-{PLATFORM_TAG}"
# Conda packages whose code is compiled into our binaries.
_COMPILED_IN = ("cli11", "dlpack", "nanobind", "nlohmann_json")


def _copy_python(stage: Path) -> None:
    sources = ROOT / "client" / "python"
    for source in (sources / "tensorlend").rglob("*"):
        if source.suffix in (".py", ".pyi", ".typed"):
            target = stage / source.relative_to(sources)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)


def _copy_binaries(build: Path, stage: Path) -> list[Path]:
    """Returns the originals of the libraries that came with them."""
    extension = build / "python" / _EXTENSION
    programs = {
        build / "bin" / name: stage / PROGRAMS / name
        for name in ("tensorlend", "tensorlend-daemon")
    }
    return [
        *bundle_extension(extension, stage / _EXTENSION, stage / _EXTENSION_LIBRARIES),
        *bundle_programs(programs, stage / PROGRAM_LIBRARIES),
    ]


def _write_metadata(project: dict[str, Any], info: Path) -> None:
    licenses = info / "licenses"
    license_files = sorted(p.relative_to(licenses) for p in licenses.rglob("*") if p.is_file())
    headers = [
        "Metadata-Version: 2.4",
        f"Name: {project['name']}",
        f"Version: {project['version']}",
        f"Summary: {project['description']}",
        f"Requires-Python: {project['requires-python']}",
        *(f"Requires-Dist: {requirement}" for requirement in project.get("dependencies", [])),
        *(f"License-File: {file}" for file in license_files),
        "Description-Content-Type: text/markdown",
    ]
    readme = (ROOT / project["readme"]).read_bytes()
    (info / "METADATA").write_bytes("\n".join([*headers, "", ""]).encode() + readme)
    (info / "WHEEL").write_text(
        f"Wheel-Version: 1.0\nGenerator: tensorlend\nRoot-Is-Purelib: false\nTag: {_TAG}\n"
    )


def build_wheel(build: Path, output: Path) -> Path:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    name = f"{project['name']}-{project['version']}"
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        stage = Path(directory)
        _copy_python(stage)
        libraries = _copy_binaries(build, stage)

        command = stage / f"{name}.data" / "scripts" / "tensorlend"
        command.parent.mkdir(parents=True)
        shutil.copyfile(ROOT / "tools" / "launcher.py", command)
        command.chmod(0o755)

        info = stage / f"{name}.dist-info"
        conda_env.copy_licenses(libraries, _COMPILED_IN, info / "licenses")
        _write_metadata(project, info)
        pack = [sys.executable, "-m", "wheel", "pack", f"--dest-dir={output}", directory]
        subprocess.run(pack, check=True, stdout=subprocess.DEVNULL)
    return output / f"{name}-{_TAG}.whl"


if __name__ == "__main__":
    print(build_wheel(Path(sys.argv[1]), Path(sys.argv[2])))
