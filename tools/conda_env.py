"""The conda environment that holds the toolchain and the libraries to bundle."""

from __future__ import annotations

import json
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

PREFIX = Path(sys.prefix)


def binutil(name: str, *arguments: str | Path) -> str:
    """Runs one of the toolchain's binutils and returns its output."""
    return run(f"{platform.machine()}-conda-linux-gnu-{name}", *arguments)


def run(program: str, *arguments: str | Path) -> str:
    """Runs one of the environment's programs and returns its output."""
    command = [PREFIX / "bin" / program, *arguments]
    environment = {"LC_ALL": "C"}  # Callers parse the output.
    return subprocess.check_output(command, text=True, env=environment)


def copy_licenses(files: Iterable[Path], names: Iterable[str], target: Path) -> None:
    """Copies the licences of the packages that own `files` or have `names`, and lists them."""
    wanted_files = {str(file.resolve().relative_to(PREFIX.resolve())) for file in files}
    wanted_names = set(names)
    target.mkdir(parents=True, exist_ok=True)
    lines = []
    for path in sorted(PREFIX.glob("conda-meta/*.json")):
        package = json.loads(path.read_text())
        if package["name"] in wanted_names or not wanted_files.isdisjoint(package["files"]):
            lines.append(f"{package['name']} {package['version']}: {package['license']}\n")
            _copy_license_files(package, target / package["name"])
    (target / "THIRD_PARTY.txt").write_text("".join(lines))


def _copy_license_files(package: dict[str, Any], target: Path) -> None:
    # Most packages keep theirs in the package cache only, and do not install them.
    cache = package.get("extracted_package_dir")
    if cache and (cached := Path(cache, "info", "licenses")).is_dir():
        shutil.copytree(cached, target, dirs_exist_ok=True)
    for file in package["files"]:
        if file.startswith("share/licenses/"):
            target.mkdir(exist_ok=True)
            shutil.copy(PREFIX / file, target)
    if not target.exists():
        print(f"warning: found no licence file for {package['name']}", file=sys.stderr)
