"""Finding and decoding photos, and resizing them for a model input."""

from __future__ import annotations

import io
import os
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from autotune.errors import AutotuneError
from autotune.model.runtime import Array
from autotune.values import Size

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".bmp",
    ".tif",
    ".tiff",
    ".webp",
    ".gif",
    ".ppm",
    ".pgm",
    ".avif",
)
MOST_FILES = 2_000_000
MOST_PIXELS = 150_000_000
MOST_FILE_BYTES = 512 << 20
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "AVIF")
_LETTERBOX_GREY = 114

warnings.filterwarnings("ignore", module=r"PIL\.")


def find_files(folder: Path) -> list[Path]:
    """List every visible file below `folder`. Links are followed, but each folder is read once."""
    found, visited = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        folders[:] = (
            [] if real in visited else sorted(n for n in folders if not n.startswith((".", "__MACOSX")))
        )
        if real not in visited:
            found += [Path(parent, name) for name in names if not name.startswith(".")]
        visited.add(real)
        if len(found) > MOST_FILES:
            raise AutotuneError(
                f"{folder} contains over {MOST_FILES:,} files. Name a folder that has only the photos."
            )
    return found


def decode(data: bytes, *, at_least: int | None = None) -> tuple[Image.Image, Size]:
    """Decode an upright RGB image, and give its full size. `at_least` lets a JPEG decode smaller and faster.

    Raises ValueError with the reason if the file is not a usable image.
    """
    Image.init()
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=[f for f in _FORMATS if f in Image.OPEN])
        width, height = image.size
        if width * height > MOST_PIXELS:
            raise Image.DecompressionBombError
        if at_least:
            image.draft(None, (at_least, at_least))
        image.load()
        upright = _as_rgb(ImageOps.exif_transpose(image) or image)
        # Pillow turns some formats while loading them, so the result decides which side is the height.
        return upright, Size(*sorted((height, width), reverse=upright.height > upright.width))
    except Image.DecompressionBombError:
        raise ValueError(f"it has over {MOST_PIXELS // 10**6} megapixels") from None
    except Exception:  # Pillow's decoders raise many types on damaged files
        raise ValueError("it is damaged, or is not an image") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, np.float32)
        full_scale = 65535 if image.mode.startswith("I;16") or values.max() > 255 else 255
        full_scale = 1 if image.mode == "F" and values.max() <= 1 else full_scale
        image = Image.fromarray((values / full_scale * 255).round().clip(0, 255).astype(np.uint8))
    return image.convert("RGB")  # alpha is dropped, as the usual training loaders do


def placement(photo: Size, size: Size, fit: str) -> tuple[int, int, int, int]:
    """Return the left, top, width and height of the photo in the input. A crop extends outside it."""
    if fit == "stretch":
        return 0, 0, size.width, size.height
    scale = (min if fit == "letterbox" else max)(size.height / photo.height, size.width / photo.width)
    width, height = max(1, round(photo.width * scale)), max(1, round(photo.height * scale))
    return (size.width - width) // 2, (size.height - height) // 2, width, height


def fitted(image: Image.Image, photo: Size, size: Size, fit: str) -> Array:
    left, top, width, height = placement(photo, size, fit)
    canvas = Image.new(image.mode, (size.width, size.height), (_LETTERBOX_GREY,) * len(image.getbands()))
    # Only the visible part is scaled: a crop of a long strip would otherwise take gigabytes.
    shown = min(width, size.width), min(height, size.height)
    x, y = max(0, -left), max(0, -top)
    right, bottom = x + shown[0], y + shown[1]
    box = (
        x * image.width / width,
        y * image.height / height,
        right * image.width / width,
        bottom * image.height / height,
    )
    canvas.paste(image.resize(shown, Image.Resampling.BILINEAR, box), (max(0, left), max(0, top)))
    return np.asarray(canvas).reshape(*size, -1)
