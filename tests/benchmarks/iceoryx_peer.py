"""Builds and runs the C++ iceoryx round trip, with Debian's packages."""

from __future__ import annotations

import contextlib
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

MISSING = "iceoryx not installed: `apt install iceoryx libiceoryx-posh-dev libacl1-dev g++`"

_HERE = Path(__file__).parent
_HEADERS = sorted(Path("/usr/include/iceoryx").glob("v2.*"))
_CONFIG = """
[general]
version = 1
[[segment]]
[[segment.mempool]]
size = 4096
count = 64
"""


def installed() -> bool:
    return bool(_HEADERS and shutil.which("iox-roudi") and Path("/usr/bin/g++").exists())


@contextlib.contextmanager
def round_trips() -> Iterator[Callable[[str, int, int, int], float]]:
    """Yields a function of the program's four arguments. No other RouDi may be running."""
    with tempfile.TemporaryDirectory() as folder:
        program, config = Path(folder, "round_trip"), Path(folder, "roudi.toml")
        config.write_text(_CONFIG)
        flags = [
            "-O3",
            "-DNDEBUG",
            "-std=c++17",
            f"-isystem{_HEADERS[-1]}",
            f"-I{_HERE.parents[1]}",
        ]
        libraries = [f"-liceoryx_{name}" for name in ("posh", "hoofs", "platform")]
        source = _HERE / "iceoryx" / "round_trip.cc"
        subprocess.run(
            ["/usr/bin/g++", *flags, str(source), *libraries, "-o", str(program)], check=True
        )
        # With monitoring, RouDi clears up after the partner, which is killed.
        command = ["iox-roudi", "--log-level=off", "--kill-delay=0", f"--config-file={config}"]
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as roudi:

            def measure(*arguments: object) -> float:
                if roudi.poll() is not None:
                    raise RuntimeError("iox-roudi did not start. Is another one running?")
                output = subprocess.check_output([program, *map(str, arguments)], timeout=120)
                return float(output.split()[-1])

            try:
                yield measure
            finally:
                roudi.terminate()
