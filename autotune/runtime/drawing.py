"""Drawing answers on their frames, for a file, a window and the report."""

from __future__ import annotations

import colorsys
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from autotune.errors import AutotuneError
from autotune.runtime.frames import PreparedFrame
from autotune.runtime.sources import is_video
from autotune.runtime.tasks.base import Array

# Between COCO's 17 keypoints.
_LIMBS = "0-1 0-2 1-3 2-4 5-6 5-7 7-9 6-8 8-10 5-11 6-12 11-12 11-13 13-15 12-14 14-16"
_SEEN = 0.5


def drawn(sample: PreparedFrame, answer: Any) -> Array:
    """A BGR copy of the frame, with its boxes, masks, keypoints or classes."""
    if sample.image is None or not isinstance(answer, list):
        raise AutotuneError("Only boxes, masks, keypoints and classes on a photo can be drawn.")
    image = np.ascontiguousarray(np.asarray(sample.image)[..., ::-1]).copy()
    scale = np.divide(image.shape[1::-1], sample.photo[::-1])  # a large photo is decoded smaller
    line = max(1, round(max(image.shape) / 500))
    for place, item in reversed(list(enumerate(answer))):
        colour = [255 * each for each in colorsys.hsv_to_rgb((item["class"] * 0.38 + 0.5) % 1, 0.6, 1)]
        corner = (0, 18 * line * (place + 1))
        if "mask" in item and (item["class"] or "box" in item):  # a map's class 0 is its background
            counts, (rows, columns) = item["mask"]["counts"], item["mask"]["size"]
            grid = np.repeat(np.arange(len(counts)) % 2, counts).reshape(columns, rows).T.astype(np.float32)
            inside = cv2.resize(grid, image.shape[1::-1]) > 0.5
            image[inside] = (image[inside] + np.array(colour)) / 2
        if "box" in item:
            x1, y1, x2, y2 = item["box"]
            outline = (
                np.array(item.get("corners") or [[x1, y1], [x2, y1], [x2, y2], [x1, y2]]) * scale
            ).astype(np.int32)
            cv2.polylines(image, [outline], True, colour, line, cv2.LINE_AA)
            corner = (int(outline[:, 0].min()), max(int(outline[:, 1].min()), 16 * line))
        if "keypoints" in item:
            _draw_keypoints(image, np.array(item["keypoints"]), scale, colour, line)
        if place < 20:  # more labels would hide the photo
            _write(image, f"{item['label']} {item.get('score', item.get('share')):.2f}", corner, colour, line)
    return image


def _draw_keypoints(image: Array, points: Array, scale: Array, colour: list[float], line: int) -> None:
    seen = {
        at: (point[:2] * scale).astype(int).tolist() for at, point in enumerate(points) if point[2] >= _SEEN
    }
    for first, second in (map(int, limb.split("-")) for limb in _LIMBS.split() if len(points) == 17):
        if first in seen and second in seen:
            cv2.line(image, seen[first], seen[second], colour, line, cv2.LINE_AA)
    for point in seen.values():
        cv2.circle(image, point, 2 * line, (255, 255, 255), -1, cv2.LINE_AA)


def _write(image: Array, text: str, corner: tuple[int, int], colour: list[float], line: int) -> None:
    (width, height), below = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, 0.5 * line, line)
    cv2.rectangle(image, corner, (corner[0] + width, corner[1] - height - below), colour, -1)
    cv2.putText(
        image,
        text,
        (corner[0], corner[1] - below),
        cv2.FONT_HERSHEY_SIMPLEX,
        0.5 * line,
        (0, 0, 0),
        line,
        cv2.LINE_AA,
    )


class Saver:
    """Writes a video, or photos: the first under the name, and the others with a number."""

    def __init__(self, path: Path, fps: float) -> None:
        if not (is_video(path) or cv2.haveImageWriter(str(path))) or not path.absolute().parent.is_dir():
            raise AutotuneError(
                f"--save cannot write {path}. Name a .jpg, .png or .mp4 in a folder that exists."
            )
        self._path, self._fps, self._count = path, fps, 0
        self._video: tuple[cv2.VideoWriter, tuple[int, ...]] | None = None

    def add(self, image: Array) -> None:
        path, self._count = self._path, self._count + 1
        if is_video(path):
            codec, size = (
                cv2.VideoWriter.fourcc(*("MJPG" if path.suffix == ".avi" else "mp4v")),
                image.shape[1::-1],
            )
            self._video = self._video or (cv2.VideoWriter(str(path), codec, self._fps, size), size)
            self._video[0].write(cv2.resize(image, self._video[1]))
            is_written = self._video[0].isOpened()
        else:
            is_written = cv2.imwrite(
                str(path.with_stem(f"{path.stem}-{self._count}") if self._count > 1 else path), image
            )
        if not is_written:
            raise AutotuneError(f"Cannot write {path}. Check its permissions and the free space.")

    def close(self) -> None:
        if self._video:
            self._video[0].release()


def show(image: Array, *, wait: bool) -> bool:
    """Return whether to go on. Q or Esc ends it."""
    with suppress(cv2.error):
        if sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:  # or Qt aborts
            cv2.imshow("infer.py", image)
            return cv2.waitKey(0 if wait else 1) not in (ord("q"), 27)
    raise AutotuneError("--show needs a screen, and an OpenCV that is not headless. Use --save FILE.")
