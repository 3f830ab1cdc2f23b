"""The settings, the journal and the log files."""

import contextlib
import gc
import json
import os
import re
import sys
import time
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

ETC = Path(sys.prefix) / "etc" / "hailo"
_FILE = ETC / "standin.json"
SETTINGS = json.loads(_FILE.read_text()) if _FILE.exists() else {}
VERSION = SETTINGS.get("version", "3.33.1")
RELEASE = tuple(int(part) for part in re.findall(r"\d+", VERSION)[:3])
LONGEST_HANG = 900
_ACTIVE = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX") or os.path.expanduser("~/.hailo")
ACTIVE_ETC = Path(_ACTIVE) / "etc" / "hailo"  # found by the variables, not by the interpreter
_MARKER = ACTIVE_ETC / "first_run_done"
IS_FIRST_RUN = not _MARKER.exists()


def start_up():
    gc.freeze()  # the process then ends sooner
    os.environ["USER"]  # a scrubbed environment gives KeyError, as in the real compiler
    require_own_environment("import")
    if os.environ.get("PYTHONPATH"):
        raise ImportError("numpy.core.multiarray failed to import")  # as when another numpy hides its own
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        print("[info] No GPU chosen and no suitable GPU found, falling back to CPU.", flush=True)
    with contextlib.suppress(OSError):
        _MARKER.touch()
    devices = SimpleNamespace(list_physical_devices=lambda kind: [kind] * has_gpu())
    sys.modules["tensorflow"] = SimpleNamespace(config=devices)


def require_own_environment(call):
    if SETTINGS.get("own_environment") == call and ACTIVE_ETC != ETC:
        raise RuntimeError("the compiler's tools were not found")


def has_gpu():
    return os.environ.get("CUDA_VISIBLE_DEVICES", "")[:1].isdigit() and SETTINGS.get("gpu") != "unseen"


def architectures():
    if RELEASE >= (5,):
        newest = ["hailo12l"] if RELEASE >= (5, 2) else []
        return ["hailo15h", "hailo15m", "hailo15l", "hailo10h", "hailo10p", *newest]
    found = ["hailo8", "hailo8r", "hailo8l"]
    if RELEASE < (3, 32):
        since = {"hailo15h": (3, 0), "hailo15m": (3, 0), "hailo10h": (3, 28), "hailo15l": (3, 30)}
        found += [arch for arch, first in since.items() if first <= RELEASE]
    return found


def refuse_if_missing(owner, name):
    if name in SETTINGS.get("missing", ()):
        raise AttributeError(f"'{type(owner).__name__}' object has no attribute '{name}'")


def record(**fields):
    line = json.dumps({"pid": os.getpid(), "time": time.time(), **fields})
    with contextlib.suppress(OSError):  # a read-only environment must fail in compile(), not here
        _append(ETC / "journal.jsonl", line)


def log(text, level="info"):
    """Write to the console and the client log."""
    print(f"[{level}] {text}", flush=True)
    if os.environ.get("HAILO_CLIENT_LOGS_ENABLED") != "false":
        folder = Path(os.environ.get("HAILO_SDK_LOG_DIR", "."))
        folder.mkdir(parents=True, exist_ok=True)
        line = f"{_now().replace('.', ',')} - {level.upper()} - client_runner.py:100 - {text}"
        _append(folder / "hailo_sdk.client.log", line)


def core(text):
    """Write to the core log, which has even failures at the info level."""
    _append("hailo_sdk.core.log", f"[{_now()}] [default] [info] {text}")


def native(text, level="info", colour=None):
    """Write as the native compiler does: to the console and the core log, never the client log."""
    print(f"[{level}] {text}", flush=True)
    core(f"\x1b[1;{colour}m{text}\x1b[0m" if colour else text)


def _now():
    return datetime.now().isoformat(" ", "milliseconds")


def _append(path, line):
    with open(path, "ab", buffering=0) as file:  # one write, so that processes do not interleave
        file.write(line.encode() + b"\n")
