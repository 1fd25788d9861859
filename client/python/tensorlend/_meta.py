"""A value's metadata, to and from JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from tensorlend._errors import InvalidArgumentError, UnsupportedTypeError

Meta = Mapping[str, Any] | None


def _plain(value: Any) -> Any:
    """Turns NumPy and torch numbers and arrays, and mappings, into what json knows."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} has no JSON form")


_encoder = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_plain
)


def encode(meta: Meta) -> str | None:
    if meta is None:
        return None
    if not isinstance(meta, Mapping):
        raise UnsupportedTypeError(f"The metadata must be a dict, not {type(meta).__name__}.")
    try:
        return _encoder.encode(meta)
    except TypeError as error:
        raise UnsupportedTypeError(f"The metadata is not JSON: {error}.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"The metadata is not JSON: {error}.") from None


def decode(text: str) -> dict[str, Any]:
    meta: dict[str, Any] = json.loads(text) if text else {}
    return meta
