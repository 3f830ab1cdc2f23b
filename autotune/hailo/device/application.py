"""Timing an export's own infer.py on the device."""

import io
import json
import threading
import zipfile
from pathlib import Path
from typing import Any

from autotune.errors import AutotuneError
from autotune.hailo.device.hailortcli import HEF_NAME
from autotune.hailo.device.meter import Meter
from autotune.hailo.device.transport import run_session

PHOTO = "photo.jpg"
_SECONDS = 120
_MAIN = """\
import runpy, sys, zipfile
zipfile.ZipFile(sys.argv[0]).extractall("export")
sys.path.insert(0, "export")
runpy.run_path("export/infer.py", run_name="__main__")
"""


class NotTimed(AutotuneError):
    """infer.py did not run. The device itself may be fine."""


def time_export(meter: Meter, python: list[str], export: Path, frame: str, stop: threading.Event) -> Any:
    """Return what `infer.py --benchmark` prints for the folder's photo, at the size `frame`."""
    with zipfile.ZipFile(job := io.BytesIO(), "w") as archive:
        archive.writestr("__main__.py", _MAIN)
        for file in export.rglob("*"):
            if file != export / "model.onnx":  # only --cpu reads it
                archive.write(file, file.relative_to(export))
    flags = ["--benchmark", "--frame", frame, "--batch-size", str(meter.batch_size)]
    with meter.turn(stop):
        [(output, code)] = run_session(
            meter.host,
            [[HEF_NAME, f"export/{PHOTO}", *flags]],
            job.getvalue(),
            _SECONDS,
            stop,
            chip=meter.identity,
            program=python,
            local_folder=export.parent,
        ).steps
    lines = output.strip().splitlines() or [f"exit status {code}"]
    if printed := next((line for line in lines if line.startswith('{"fps"')), None):
        return json.loads(printed)
    fix = " Install python3-opencv, python3-pil and onnxruntime there." * ("No module named" in output)
    raise NotTimed(f"{lines[-1][:200].rstrip('.')}.{fix}")
