"""Finds image files, and decodes them into a model's input."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from errors import DemoError
from PIL import Image, ImageOps, UnidentifiedImageError

MODE_BY_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}


def _images_under(folder: Path) -> list[Path]:
    suffixes = {ext for ext, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in suffixes
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def find(paths: Iterable[Path]) -> list[Path]:
    """Returns the files named, with each folder replaced by the images under it."""
    found = []
    for path in paths:
        if not path.exists():
            raise DemoError(f"{path}: no such file or folder")
        files = _images_under(path) if path.is_dir() else [path]
        if not files:
            raise DemoError(f"{path}: the folder has no images")
        found += files
    return found


def _load(path: Path, mode: str) -> Image.Image:
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I;16"):
            # convert() would clip 16-bit samples, not scale them.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.has_transparency_data:
            image = image.convert("RGBA")
        return image.convert(mode)
    except UnidentifiedImageError:
        raise DemoError(f"{path}: not an image that Pillow can read") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise DemoError(f"{path}: cannot read the image: {error}") from None


def decode_into(path: Path, out: npt.NDArray[Any], channels_first: bool) -> None:
    """Writes the image to `out`, resized to fit: 0 to 255 for integers, 0 to 1 for floats.

    If `out` is a batch, each of its items gets the image.
    """
    if channels_first:
        out = np.moveaxis(out, -3, -1)
    height, width, channels = out.shape[-3:]
    image = _load(path, MODE_BY_CHANNELS[channels])
    pixels = np.atleast_3d(np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)))
    if out.dtype.kind == "f":
        np.divide(pixels, 255, out=out, dtype=out.dtype)
    else:
        np.copyto(out, pixels)
