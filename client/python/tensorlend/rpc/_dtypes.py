"""The API's element types, in NumPy and DLPack."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from tensorlend._errors import UnsupportedTypeError
from tensorlend._frameworks import ml_dtype, needs_ml_dtypes
from tensorlend.v1 import tensor_pb2

_PREFIX = "DATA_TYPE_"
_NUMBERS = {
    name.removeprefix(_PREFIX).lower(): number
    for name, number in tensor_pb2.DataType.items()
    if number != tensor_pb2.DATA_TYPE_UNSPECIFIED
}
_NAMES = {number: name for name, number in _NUMBERS.items()}

# DLDataTypeCode, for the types that NumPy cannot export.
DLPACK_CODES = {
    "bfloat16": 4,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}


def number(name: str) -> tensor_pb2.DataType.ValueType:
    if name not in _NUMBERS:
        raise UnsupportedTypeError(f"The dtype {name!r} is none of {', '.join(_NUMBERS)}.")
    return _NUMBERS[name]


def name(number: tensor_pb2.DataType.ValueType) -> str:
    if number not in _NAMES:
        raise UnsupportedTypeError(f"The dtype number {number} is newer than this package.")
    return _NAMES[number]


def bits(name: str) -> int:
    digits = re.search(r"\d+", name)
    return int(digits[0]) if digits else 8


def nbytes(name: str, shape: Iterable[int]) -> int:
    return (math.prod(shape) * bits(name) + 7) // 8


def to_numpy(name: str) -> np.dtype[Any]:
    return ml_dtype(name) if needs_ml_dtypes(name) else np.dtype(name)


def stand_in(name: str) -> np.dtype[Any]:
    """Returns the dtype if NumPy has it, and otherwise an unsigned one of its size."""
    return np.dtype(f"uint{bits(name)}" if name in DLPACK_CODES else name)
