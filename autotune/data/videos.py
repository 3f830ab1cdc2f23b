"""Picking frames that differ from videos."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

_MOST_TRIED = 4000  # frames, over all the videos
_SIDE = 32
_CHANGE, _LEAST_CHANGED = 12, 0.02  # of a thumbnail's value, and the share of its values


def differing_frames(videos: Sequence[Path], skipped: list[str]) -> Iterator[tuple[Path, bytes]]:
    """Yield frames as JPEG files, named as in clip.mp4/120. Any first few are spread over all the videos."""
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    captures = {video: cv2.VideoCapture(os.path.abspath(video)) for video in videos}
    places = list[tuple[Path, int]]()
    for video, capture in captures.items():
        count = max(int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)
        if not count:
            skipped.append(f"Skipped {video.name}: it is damaged, or states no length. Convert it to MP4.")
        step = 1 + count * len(videos) // _MOST_TRIED
        places += zip(itertools.repeat(video), range(0, count, step))
    kept = np.zeros((0, _SIDE * _SIDE), np.int16)
    for at in np.random.RandomState(0).permutation(len(places)):
        video, number = places[at]
        captures[video].set(cv2.CAP_PROP_POS_FRAMES, number)
        if (frame := captures[video].read()[1]) is None:
            continue
        small = cv2.resize(frame, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA).mean(axis=2).astype(np.int16)
        if ((np.abs(kept - small.ravel()) > _CHANGE).mean(axis=1) >= _LEAST_CHANGED).all():
            kept = np.vstack([kept, small.ravel()])
            yield (
                video / str(number),
                cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, 95])[1].tobytes(),
            )
