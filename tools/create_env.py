"""Creates a conda environment with py-rattler, for machines with no conda tool.

Usage: create_env.py ENVIRONMENT_YML PREFIX
"""

from __future__ import annotations

import asyncio
import os
import re
import sys
from pathlib import Path

import rattler


def listed_under(key: str, yaml: str) -> list[str]:
    """Returns the items of a top-level list of plain strings."""
    section = re.split(r"^\w", yaml.split(f"\n{key}:\n")[1], flags=re.MULTILINE)[0]
    return re.findall(r"^ +- (\S+)", section, flags=re.MULTILINE)


def strict(spec: str) -> str:
    """Rewrites conda's "name=version=build", which py-rattler does not take."""
    return re.sub(r"^([^=]+)=([^=]+)=([^=]+)$", r"\1 ==\2 \3", spec)


async def create(environment: Path, prefix: Path) -> None:
    yaml = environment.read_text()
    records = await rattler.solve(
        listed_under("channels", yaml),
        [strict(spec) for spec in listed_under("dependencies", yaml)],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(create(Path(sys.argv[1]), Path(sys.argv[2])))
    # py-rattler's worker threads can crash an interpreter that is shutting down.
    os._exit(0)
