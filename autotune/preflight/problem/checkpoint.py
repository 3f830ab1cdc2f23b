"""An Ultralytics checkpoint as ONNX, by the user's own `yolo` command."""

import atexit
import os
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.files import file_hash, require_file
from autotune.hailo.sandbox.beside.warden import CONSOLE_LOG
from autotune.hailo.sandbox.process import memory_bytes, run_sandboxed

_EXPORT_SECONDS = 1800


def as_onnx(model: Path) -> Path:
    """Any other file, and any checkpoint where there is no `yolo`, is left to the model's reader."""
    if model.suffix.lower() != ".pt" or not (yolo := shutil.which("yolo")):
        return model
    require_file(model, "model")
    return _exported(os.path.abspath(yolo), model.absolute(), file_hash(model))


@cache
def _exported(yolo: str, model: Path, content: str) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="autotune-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    # yolo writes beside the checkpoint. It reads the model's family from the name, and for some of
    # its own names it downloads other weights.
    copy = shutil.copyfile(model, folder / f"{re.sub(r'[^A-Za-z0-9-]', '_', model.stem)[:80]}_copy.pt")
    command = [yolo, "export", f"model={copy.name}", "format=onnx", "opset=17"]
    env = {**os.environ, "YOLO_AUTOINSTALL": "false"}  # or it would change the user's environment
    ended = run_sandboxed(command, folder, env=env, seconds=_EXPORT_SECONDS, memory=memory_bytes("90%"))
    if ended.code == 0 and copy.with_suffix(".onnx").exists():
        return copy.with_suffix(".onnx")
    said = (folder / CONSOLE_LOG).read_text(errors="replace").strip().splitlines() or [ended.ending]
    fix = "Export it to ONNX with the program that trained it, and name that file."
    if "'onnx" in said[-1]:
        fix = f"Run `pip install onnx onnxslim` in the environment of {yolo}."
    raise AutotuneError(f"`yolo export` failed on {model} ({ended.problem or said[-1][:300]}). {fix}")
