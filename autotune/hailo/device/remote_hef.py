"""Running frames through a HEF on the device, with chip.py and the Python that has hailo_platform."""

import base64
import io
import itertools
import json
import math
import re
import threading
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune.hailo.device import chip_main
from autotune.hailo.device.faults import FAULTS, DeviceError, fault_in
from autotune.hailo.device.hailortcli import HEF_NAME
from autotune.hailo.device.meter import Meter
from autotune.hailo.device.transport import SLOWEST_COPY, run_session
from autotune.runtime import chip
from autotune.runtime.chip import ChipStream

StreamArrays = dict[str, NDArray[Any]]  # by stream
_PYTHONS = ("/usr/bin/python3", "python3")  # Raspberry Pi OS installs the binding for the first
_PROBE = "import hailo_platform; hailo_platform.VDevice.create_infer_model"
_LACKS_BINDING = "No module named '?(hailo_platform|numpy)|has no attribute 'create_infer_model'"
_NOT_FOUND = 127
CHUNK_BYTES = 128 << 20  # of inputs and outputs in one session
_CHUNK_FRAMES = 1024
_START_UP_SECONDS, _FRAME_SECONDS = 60, 2


def find_python(meter: Meter, stop: threading.Event) -> list[str]:
    """Return the command of a Python on the device that has HailoRT's binding."""
    named = meter.python
    # -I hides a numpy in the user's home, which may not suit the binding. But the binding may be there too.
    pythons = [[python, *flag] for python in ([named] if named else _PYTHONS) for flag in (["-I"], [])]
    commands = [[*python, "-c", _PROBE] for python in pythons]
    steps = run_session(meter.host, commands, b"", 60, stop, optional=len(commands), program=()).steps
    for python, (_, code) in zip(pythons, steps, strict=False):
        if code == 0:
            return python
    if len(steps) < len(commands):
        raise DeviceError(FAULTS["unreachable"], meter.host)
    for python, (output, code) in zip(pythons, steps, strict=True):
        is_absent = code == _NOT_FOUND and not named
        if not (is_absent or re.search(_LACKS_BINDING, output)):
            raise DeviceError(FAULTS["broken_python"], meter.host, f"{python[0]}: {_last_line(output)}")
    raise DeviceError(FAULTS["no_binding"], meter.host, f"{pythons[0][0]}: {_last_line(steps[0][0])}")


class RemoteHef:
    """A HEF on the device. Frames travel in chunks, each with a copy of the HEF."""

    depth = _CHUNK_FRAMES

    def __init__(self, meter: Meter, python: list[str], hef: Path) -> None:
        self.meter, self.python, self.hef, self.stop = meter, python, hef, threading.Event()
        self.inputs, self.outputs = (
            [ChipStream(name, tuple(shape), *rest) for name, shape, *rest in side]
            for side in json.loads(self._session([])["streams.json"])
        )

    def run(self, frames: Iterable[StreamArrays]) -> Iterator[StreamArrays]:
        size = sum(4 * math.prod(stream.shape) for stream in self.inputs + self.outputs)
        waiting = iter(frames)
        while chunk := list(itertools.islice(waiting, max(1, min(CHUNK_BYTES // size, _CHUNK_FRAMES)))):
            results = self._session(chunk)
            for number in range(len(chunk)):
                yield {stream.name: results[f"{number}.{at}"] for at, stream in enumerate(self.outputs)}

    def _session(self, frames: list[StreamArrays]) -> Any:
        meter, job = self.meter, self._job(frames)
        returned = sum(4 * math.prod(stream.shape) for stream in self.outputs) if frames else 0
        seconds = _START_UP_SECONDS + len(frames) * (_FRAME_SECONDS + returned / SLOWEST_COPY)
        with meter.turn(self.stop):
            [(output, code)] = run_session(
                meter.host,
                [[HEF_NAME]],
                job,
                seconds,
                self.stop,
                chip=meter.identity,
                program=self.python,
                local_folder=self.hef.absolute().parent,
            ).steps
        encoded, ended, _ = output.partition(chip_main.START)[2].partition(chip_main.END)
        if not ended:
            fault = fault_in(output, 0) or fault_in(output, 1)
            known = fault and fault.name not in ("no_figure", "no_hailortcli")
            said = re.search(r"\[error\].*", output) or re.search(f"(?<={chip_main.ERROR} ).*", output)
            detail = said[0][:200] if said else _last_line(output) or f"exit status {code}"
            raise DeviceError(fault if fault and known else FAULTS["binding_failed"], meter.host, detail)
        try:
            results = np.load(io.BytesIO(base64.b64decode(encoded.strip(), validate=True)))
            if results.zip.testzip():
                raise ValueError
        except (ValueError, zipfile.BadZipFile, zlib.error):
            raise DeviceError(FAULTS["binding_failed"], meter.host, "its outputs arrived damaged") from None
        return results

    def _job(self, frames: list[StreamArrays]) -> bytes:
        """A zip file that Python can run."""
        settings = {
            "inputs": list(frames[0]) if frames else [],
            "frames": len(frames),
            "batch_size": self.meter.batch_size,
        }
        settings["pixels"] = all(array.dtype == np.uint8 for frame in frames for array in frame.values())
        with zipfile.ZipFile(job := io.BytesIO(), "w") as archive:
            archive.writestr("__main__.py", Path(chip_main.__file__).read_bytes())
            archive.writestr("chip.py", Path(chip.__file__).read_bytes())
            archive.writestr("network.hef", self.hef.read_bytes())
            archive.writestr("job.json", json.dumps(settings))
            for number, frame in enumerate(frames):
                for at, array in enumerate(frame.values()):
                    with archive.open(f"{number}.{at}.npy", "w") as member:
                        np.save(member, array)
        return job.getvalue()


def _last_line(output: str) -> str:
    return next(reversed(output.strip().splitlines()), "")[:200]
