"""Copies a shared library, making its process-wide symbols ordinary ones.

Usage: isolate_library.py SOURCE TARGET

GCC gives some C++ statics STB_GNU_UNIQUE binding, and the loader merges those across a process
even between libraries loaded with RTLD_LOCAL. Protobuf's have no version in their names, so two
Python extensions with different protobufs, such as ours and grpcio-tools, corrupt each other.
"""

from __future__ import annotations

import struct
import sys
from pathlib import Path

_ELF64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_SHT_DYNSYM = 11
_STB_WEAK = 2
_STB_GNU_UNIQUE = 10
_ST_INFO_OFFSET = 4


def isolate(source: Path, target: Path) -> None:
    image = bytearray(source.read_bytes())
    if not image.startswith(_ELF64_LITTLE_ENDIAN):
        raise SystemExit(f"{source} is not a 64-bit little-endian ELF file")
    table, header_size, count = struct.unpack_from("<Q10xHH", image, 0x28)
    for header in range(table, table + count * header_size, header_size):
        kind, start, size, symbol_size = struct.unpack_from("<4xI16xQQ16xQ", image, header)
        if kind != _SHT_DYNSYM:
            continue
        for info in range(start + _ST_INFO_OFFSET, start + size, symbol_size):
            if image[info] >> 4 == _STB_GNU_UNIQUE:
                image[info] = _STB_WEAK << 4 | image[info] & 0xF
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # A running process may have the old one mapped.
    target.write_bytes(image)


if __name__ == "__main__":
    isolate(Path(sys.argv[1]), Path(sys.argv[2]))
