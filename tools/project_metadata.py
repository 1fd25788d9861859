"""The package's core metadata, from pyproject.toml."""

from __future__ import annotations

import tomllib
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
NAME_AND_VERSION = f"{_PROJECT['name']}-{_PROJECT['version']}"


def render(license_files: Iterable[Path] = ()) -> bytes:
    """Returns a wheel's METADATA, or a source archive's PKG-INFO."""
    headers = [
        "Metadata-Version: 2.4",
        f"Name: {_PROJECT['name']}",
        f"Version: {_PROJECT['version']}",
        f"Summary: {_PROJECT['description']}",
        f"Requires-Python: {_PROJECT['requires-python']}",
        *(f"Requires-Dist: {requirement}" for requirement in _PROJECT.get("dependencies", [])),
        *(f"License-File: {file}" for file in license_files),
        "Dynamic: License-File",
        "Description-Content-Type: text/markdown",
    ]
    for extra, requirements in _PROJECT["optional-dependencies"].items():
        headers.append(f"Provides-Extra: {extra}")
        headers += [f'Requires-Dist: {needed}; extra == "{extra}"' for needed in requirements]
    readme: bytes = (ROOT / _PROJECT["readme"]).read_bytes()
    return "\n".join([*headers, "", ""]).encode() + readme
