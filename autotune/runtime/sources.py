"""Where frames come from: a photo, a folder, a video, a camera or a stream."""

from __future__ import annotations

import itertools
import mimetypes
import os
import queue
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import cv2

from autotune.errors import AutotuneError
from autotune.runtime import photos
from autotune.runtime.chip import overlapped
from autotune.runtime.frames import Frame
from autotune.runtime.tasks.base import Array

_PATIENCE = 10  # seconds without a frame


def is_video(path: Path) -> bool:
    kind = mimetypes.guess_type(path)[0] or ""
    return kind.startswith("video/") or path.suffix.lower() in (".mkv", ".h264", ".h265", ".mjpeg", ".m4v")


class Source:
    """RGB frames, or paths of photos. A live source gives only its newest frame. Use it in a `with` block."""

    def __init__(self, name: str | int | Path) -> None:
        self.name, self.is_live, self.fps = str(name), False, 30.0
        self.photos = list[Path]()
        self._read: Callable[[], Array | None] = lambda: None
        self._held, self._reading = ExitStack(), threading.Lock()
        path = Path(self.name)
        if path.is_dir():
            found = sorted(photos.find_files(path))
            self.photos = [
                file for file in found if file.suffix.lower() in (*photos.SUFFIXES, ".npy", ".npz")
            ]
            if not self.photos:
                raise AutotuneError(f"{path} holds no photos. Name a photo, a video or another folder.")
        elif self.name == "picamera":
            self._open_picamera()
        elif self.name.isdigit() or "://" in self.name or self.name.startswith("/dev/") or is_video(path):
            self._open_capture()
        else:
            self.photos = [path]

    def _open_capture(self) -> None:
        os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
        limits = [
            cv2.CAP_PROP_OPEN_TIMEOUT_MSEC,
            1000 * _PATIENCE,
            cv2.CAP_PROP_READ_TIMEOUT_MSEC,
            1000 * _PATIENCE,
        ]
        if "://" in self.name:
            capture = cv2.VideoCapture(self.name, cv2.CAP_FFMPEG, limits)
            self.name = re.sub("://[^/]*@", "://", self.name)  # without its password
        else:
            capture = cv2.VideoCapture(int(self.name)) if self.name.isdigit() else cv2.VideoCapture(self.name)
        if not capture.isOpened():
            fix = "Check the name, and that no other program is using it."
            if is_video(path := Path(self.name)) and "://" not in self.name:
                fix = "It is damaged, or OpenCV lacks its codec." if path.exists() else "It does not exist."
            raise AutotuneError(f"Cannot open {self.name}. {fix}")
        self._held.callback(capture.release)
        self._read, self.fps = lambda: capture.read()[1], capture.get(cv2.CAP_PROP_FPS) or self.fps
        self.is_live = not (os.path.isfile(self.name) or capture.get(cv2.CAP_PROP_FRAME_COUNT) > 0)

    def _open_picamera(self) -> None:
        try:
            from picamera2 import Picamera2

            camera = self._held.enter_context(Picamera2())
            camera.configure(camera.create_video_configuration({"format": "RGB888"}))  # BGR in memory
            camera.start()
        except (ImportError, IndexError, RuntimeError) as error:
            self._held.close()
            raise AutotuneError(
                f"Cannot open the Pi's camera ({error}). Install python3-picamera2, and check that "
                "`rpicam-hello --list-cameras` shows it."
            ) from None
        self._read, self.is_live = camera.capture_array, True

    def __enter__(self) -> Source:
        return self

    def __exit__(self, *_: object) -> None:
        if self._reading.acquire(timeout=_PATIENCE):  # releasing a capture during a read can crash
            self._read = lambda: None
            self._held.close()
            self._reading.release()

    def __iter__(self) -> Iterator[Frame]:
        if self.photos:
            return iter(self.photos)
        return self._newest() if self.is_live else overlapped(self._frames(), 2)

    def _frames(self) -> Iterator[Array]:
        for count in itertools.count():
            with self._reading:
                frame = self._read()
            if frame is None and count and not self.is_live:
                return
            if frame is None:
                raise AutotuneError(f"{self.name} gives no more frames. Check it, and its cable or network.")
            yield frame[..., ::-1]

    def _newest(self) -> Iterator[Array]:
        newest: queue.Queue[Array | Exception] = queue.Queue()

        def grab() -> None:
            try:
                for frame in self._frames():
                    with suppress(queue.Empty):
                        newest.get_nowait()
                    newest.put(frame)
            except Exception as error:
                newest.put(error)

        threading.Thread(target=grab, daemon=True).start()
        while True:
            try:
                frame = newest.get(timeout=_PATIENCE)
            except queue.Empty:
                raise AutotuneError(
                    f"{self.name} gave no frame for {_PATIENCE} s. Check its cable or network."
                ) from None
            if isinstance(frame, Exception):
                raise (
                    frame
                    if isinstance(frame, AutotuneError)
                    else AutotuneError(f"{self.name} failed: {frame}.")
                )
            yield frame
