"""What a machine or a container offers a compiler."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from autotune.hailo.sandbox.beside.channel import Channel
from autotune.hailo.sandbox.beside.warden import isolated

NO_GPU = "-1"
SUITE_PYTHON = "/local/workspace/hailo_virtualenv/bin/python"  # in Hailo's image


def total_memory() -> int:
    """A container may have less than its host."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int(Path("/sys/fs/cgroup", name).read_text()))
    return total


def physical_cores() -> int:
    counts = [os.cpu_count() or 1]
    with suppress(AttributeError, OSError):
        allowed = (Path(f"/sys/devices/system/cpu/cpu{n}/topology") for n in os.sched_getaffinity(0))
        counts.append(len({(cpu / "thread_siblings_list").read_text() for cpu in allowed}))
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        counts.append(max(1, quota // period))
    return min(counts)


def gpus() -> list[str]:
    """The GPUs as CUDA_VISIBLE_DEVICES names them, the emptiest first."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None:
        return [name.strip() for name in chosen.split(",") if name.strip() not in ("", NO_GPU)]
    query = ["nvidia-smi", "--query-gpu=index,memory.used", "--format=csv,noheader,nounits"]
    with suppress(OSError, subprocess.SubprocessError):
        listed = subprocess.run(
            query, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=30, check=True
        )
        found = re.findall(r"^(\d+)(?:, *(\d+))?", listed.stdout, re.MULTILINE)
        return [index for index, _ in sorted(found, key=lambda gpu: int(gpu[1] or 0))]
    return []


def why_no_isolation() -> str | None:
    if not shutil.which("bwrap"):
        return "bubblewrap is not installed (apt install bubblewrap)"
    trial = subprocess.run(isolated(["true"], []), stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return f"bubblewrap cannot start here ({trial.stderr.strip()})" if trial.returncode else None


def interpreter_in_reach() -> str | None:
    """The Python that has the DFC: this one, or that of the `hailo` command."""
    if importlib.util.find_spec("hailo_sdk_client"):
        return sys.executable
    candidates = []
    if launcher := shutil.which("hailo"):
        with open(launcher, "rb") as file:
            start = file.read(4096).decode(errors="replace")
        # pip writes a plain shebang, or for a long or spaced path a line that makes sh start python.
        candidates = re.findall(r"""^(?:#!|'''exec' ["']?)(/[^\n"']*python[\d.]*)""", start, re.MULTILINE)
        candidates += [str(Path(launcher).resolve().with_name(name)) for name in ("python", "python3")]
    return next(filter(os.path.isfile, [*candidates, SUITE_PYTHON]), None)


def hardware() -> dict[str, Any]:
    return {
        "gpus": gpus(),
        "cores": physical_cores(),
        "memory": total_memory(),
        "no_isolation": why_no_isolation(),
    }


def survey(channel: Channel, request: dict[str, Any]) -> dict[str, Any]:
    return {
        "python": sys.executable if request["is_named"] else interpreter_in_reach(),
        "free_bytes": shutil.disk_usage(Path.home() if Path.home().is_dir() else "/").free,
        "hardware": hardware(),
    }
