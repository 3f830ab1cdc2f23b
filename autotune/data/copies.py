"""Recognizing a sample that was seen before, also after it was saved in another format."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

import numpy as np
from PIL import Image

from autotune.values import Size

_SIDE = 8
_NOISE = 7  # by which a lossy format moves a value of the thumbnail


@dataclass(frozen=True)
class PhotoIdentity:
    digest: str
    size: Size | None = None
    signature: bytes = b""  # the file's first bytes, which tell its format
    thumbnail: bytes = b""

    @classmethod
    def of(cls, data: bytes, image: Image.Image | None = None, size: Size | None = None) -> PhotoIdentity:
        digest = hashlib.sha256(data).hexdigest()
        if image is None:
            return cls(digest)
        small = np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR))
        is_blank = np.ptp(small, axis=(0, 1)).max() <= 2 * _NOISE  # so other photos may look the same
        return cls(digest) if is_blank else cls(digest, size, data[:2], small.tobytes())


class Seen:
    """A fixed camera's frames look alike too. So within one format, only equal bytes make a copy."""

    def __init__(self) -> None:
        self._digests: set[str] = set()
        self._thumbnails: dict[Size | None, dict[bytes, bytearray]] = {}

    def __len__(self) -> int:
        return len(self._digests)

    def add(self, sample: PhotoIdentity) -> None:
        self._digests.add(sample.digest)
        by_format = self._thumbnails.setdefault(sample.size, {})
        by_format.setdefault(sample.signature, bytearray()).extend(sample.thumbnail)

    def __contains__(self, sample: PhotoIdentity) -> bool:
        for signature, joined in self._thumbnails.get(sample.size, {}).items():
            if signature != sample.signature:
                mine = np.frombuffer(sample.thumbnail, np.uint8).astype(np.int16)
                others = np.frombuffer(joined, np.uint8).reshape(-1, len(mine))
                if np.abs(others - mine).max(axis=1).min() <= _NOISE:
                    return True
        return sample.digest in self._digests
