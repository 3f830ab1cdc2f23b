"""The commands of Docker and Podman. No image is ever pulled, and no container of the user's is touched."""

import csv
import io
import os
import re
import subprocess
from pathlib import Path

from autotune.files import value_hash

ENGINES = ("docker", "podman")
GPU_FLAGS = {"docker": ("--gpus", "all"), "podman": ("--device", "nvidia.com/gpu=all")}
_SUITE = re.compile(r"(?:^|/)hailo\w{0,4}_ai_sw_suite[^:/]*:")
_ANSWER_SECONDS = 60


def ask(engine: str, *words: str) -> tuple[bool, str]:
    """Whether the command worked, and its answer or complaint."""
    try:
        done = subprocess.run(
            [engine, *words],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_ANSWER_SECONDS,
            start_new_session=True,  # Ctrl-C must not cut a clean-up short
        )
    except OSError:
        return False, f"this machine has no {engine} command"
    except subprocess.TimeoutExpired:
        return False, "the daemon does not answer"
    return done.returncode == 0, (done.stderr if done.returncode else done.stdout).strip()


def suite_images() -> list[str]:
    """Hailo's images on this machine, each under one of its names."""
    found: dict[str, str] = {}
    for engine in ENGINES:
        worked, listed = ask(engine, "images", "--format", "{{.ID}} {{.Repository}}:{{.Tag}}")
        for image, _, name in (line.partition(" ") for line in listed.splitlines() if worked):
            if _SUITE.search(name) and "<none>" not in name:
                found.setdefault(image, f"{engine}://{name}")
    return sorted(found.values())


def run_flags(engine: str) -> tuple[str, ...]:
    """Files must belong to the caller. Without root, that is the container's root, not the image's user."""
    is_rootless = engine == "podman" or re.search(r"^\s*rootless(: true)?$", ask(engine, "info")[1], re.M)
    user = "0:0" if is_rootless else f"{os.getuid()}:{os.getgid()}"
    flags = ["--user", user, "--env", "HOME=/tmp", "--env", f"USER={os.environ.get('USER') or 'autotune'}"]
    # SELinux would hide the mount.
    return (*flags, *(["--security-opt", "label=disable"] if engine == "podman" else []))


def folder_flags(folder: Path) -> list[str]:
    """Mount a stage's folder, and nothing else, at its real path."""
    real, mount = os.path.realpath(folder), io.StringIO()
    csv.writer(mount, lineterminator="").writerow(["type=bind", f"source={real}", f"target={real}"])
    return ["--mount", mount.getvalue(), "--label", _label(folder.parent.parent)]


def _label(files: Path) -> str:
    return f"autotune.study={value_hash(os.path.realpath(files))}"


def remove_left_over(engine: str, files: Path) -> None:
    """Remove the containers that a killed run on these files left."""
    worked, listed = ask(engine, "ps", "--all", "--quiet", "--filter", f"label={_label(files)}")
    if worked and listed:
        ask(engine, "rm", "--force", *listed.split())
