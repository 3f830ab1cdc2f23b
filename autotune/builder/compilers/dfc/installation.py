"""Finding the Dataflow Compiler, and the environment that it needs."""

import getpass
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from autotune.builder.context import Installation
from autotune.builder.stages.stage import REPLY, REQUEST
from autotune.errors import AutotuneError
from autotune.files import forget, is_remembered, remember, similar_path
from autotune.findings import Finding
from autotune.hailo.sandbox.process import CONSOLE_LOG, memory_bytes, run_sandboxed
from autotune.values import ARCHS_OF_DFC_3

WORKER = Path(__file__).with_name("worker.py")
NO_GPU = "-1"
_IMPORT_SECONDS = 300
# Another Python's packages would hide the DFC's own numpy and TensorFlow.
_NOT_INHERITED = ("HAILO_SDK_LOG_DIR", "VIRTUAL_ENV", "PYTHONPATH", "PYTHONHOME")
PRIVATE_ENVIRONMENT = "environment"  # a folder of each stage
_NEEDS_ITS_OWN = "needs its own VIRTUAL_ENV"


class DfcNotFound(AutotuneError):
    pass


@dataclass(frozen=True)
class FoundDfc:
    python: str
    version: str
    sees_gpu: bool | None = None

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(part) for part in re.findall(r"\d+", self.version)[:2])

    def for_arch(self, arch: str) -> Installation:
        """Check that it builds for this chip. Releases up to 3.31 also built for the later chips."""
        wants_3 = arch in ARCHS_OF_DFC_3
        if (wants_3 and self.release >= (5,)) or (not wants_3 and (3, 32) <= self.release < (5,)):
            raise AutotuneError(
                f"DFC {self.version} ({self.python}) cannot build for {arch}, which needs DFC "
                f"{'3.x' if wants_3 else '5.x'}. Install that in an environment of its own, and pass "
                "--dfc-python."
            )
        findings = [Finding("ok", f"DFC {self.version} ({self.python}) builds for {arch}.")]
        if self.sees_gpu is False and gpus():
            slow = (
                "The DFC cannot use this machine's GPU, so it runs on the CPU, where levels 1 and 2 are slow."
            )
            findings.append(Finding("warning", f"{slow} Install the CUDA and cuDNN releases that it needs."))
        if not (3, 27) <= self.release < (6,):
            untried = f"autotune is written for DFC 3.27 to 5.x. Run `autotune check` to test {self.version}."
            findings.append(Finding("warning", untried))
        return Installation(
            self.version, self.python, findings, has_gpu=bool(gpus()) and self.sees_gpu is not False
        )


def find_dfc(python: str | os.PathLike[str] | None = None) -> FoundDfc:
    interpreter = _named_interpreter(os.fspath(python)) if python else _interpreter_in_reach()
    for is_private in [True, False] if has_private_environment(interpreter) else [False]:
        with tempfile.TemporaryDirectory(
            prefix="autotune-"
        ) as scratch:  # the import writes logs where it runs
            folder, gpu = Path(scratch), ",".join(gpus()) or NO_GPU
            (folder / REQUEST).write_text(json.dumps({"stage": "version"}))
            env = stage_environment(interpreter, gpu, folder, is_private=is_private)
            command = [interpreter, str(WORKER)]
            run_sandboxed(command, folder, env=env, seconds=_IMPORT_SECONDS, memory=memory_bytes("100%"))
            if (folder / REPLY).exists():
                if not is_private:
                    drop_private_environment(interpreter)
                reply = json.loads((folder / REPLY).read_text())
                return FoundDfc(interpreter, reply["version"], reply.get("sees_gpu"))
            lines = (folder / CONSOLE_LOG).read_text(errors="replace").strip().splitlines()
    raise AutotuneError(
        f"{interpreter} cannot import hailo_sdk_client "
        f"({next(reversed(lines), 'it printed nothing')[:300]}). "
        "Pass --dfc-python with the python of a working Dataflow Compiler environment."
    )


def has_private_environment(python: str) -> bool:
    """Whether each stage gets a VIRTUAL_ENV of its own. No contract says that the DFC works with one."""
    return not is_remembered(_NEEDS_ITS_OWN, python)


def drop_private_environment(python: str) -> None:
    remember(_NEEDS_ITS_OWN, python)


def _named_interpreter(name: str) -> str:
    # Links are kept: a virtual environment's python is a link to one that lacks its packages.
    path = Path(os.path.abspath(shutil.which(name) or os.path.expanduser(name)))
    path = path / "bin" / "python" if path.is_dir() else path
    if not path.is_file():
        raise AutotuneError(
            f"The DFC's python {path} does not exist.{similar_path(path)} Name it with --dfc-python."
        )
    return str(path)


def _interpreter_in_reach() -> str:
    if importlib.util.find_spec("hailo_sdk_client"):
        return sys.executable
    if launcher := shutil.which("hailo"):
        with open(launcher, "rb") as file:
            start = file.read(4096).decode(errors="replace")
        # pip writes a plain shebang, or for a long or spaced path a line that makes sh start python.
        named = re.search(r"""^(?:#!|'''exec' ["']?)(/[^\n"']*python[\d.]*)""", start, re.MULTILINE)
        beside = [Path(launcher).resolve().with_name(name) for name in ("python", "python3")]
        for candidate in [*([Path(named[1])] if named else []), *beside]:
            if candidate.is_file():
                return str(candidate)
    raise DfcNotFound(
        "No Hailo Dataflow Compiler (DFC) was found. Pass --dfc-python with the python of its environment, "
        "or put its `hailo` command on PATH. --preview searches without one, but builds no HEF."
    )


def environment_root(python: str) -> Path:
    return Path(python).parent.parent


def environment(python: str, gpu: str) -> dict[str, str]:
    """As if the DFC's environment were active. Left to choose a GPU, the DFC may choose none."""
    env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    if not env.get("USER"):
        env["USER"] = "autotune"
        with suppress(KeyError, OSError):
            env["USER"] = getpass.getuser()
    if (environment_root(python) / "pyvenv.cfg").exists():
        env["VIRTUAL_ENV"] = str(environment_root(python))
    if "CUDA_VISIBLE_DEVICES" not in env:
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # as nvidia-smi numbers them
    path = os.pathsep.join([str(Path(python).parent), env.get("PATH", os.defpath)])
    return {**env, "PATH": path, "CUDA_VISIBLE_DEVICES": gpu, "PYTHONUNBUFFERED": "1", "LC_ALL": "C.UTF-8"}


def stage_environment(python: str, gpu: str, folder: Path, *, is_private: bool) -> dict[str, str]:
    """The same, with a private environment folder. Parallel stages race on the log in a shared one."""
    env, private = environment(python, gpu), folder.absolute() / PRIVATE_ENVIRONMENT
    if not is_private:
        return env
    (private / "etc" / "hailo").mkdir(parents=True, exist_ok=True)
    for shared in (
        Path(os.path.expanduser("~/.hailo/etc/hailo")),
        environment_root(python) / "etc" / "hailo",
    ):
        for marker in shared.glob("*"):  # without its first-run marker, the DFC checks the machine again
            with suppress(OSError):
                shutil.copyfile(marker, private / "etc" / "hailo" / marker.name)
    return {**env, "VIRTUAL_ENV": str(private), "CONDA_PREFIX": str(private)}


def gpus() -> list[str]:
    """This machine's GPUs as CUDA_VISIBLE_DEVICES names them, the emptiest first."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is not None:
        return [name.strip() for name in chosen.split(",") if name.strip() not in ("", NO_GPU)]
    query = ["nvidia-smi", "--query-gpu=index,memory.used", "--format=csv,noheader,nounits"]
    with suppress(OSError, subprocess.SubprocessError):
        listed = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
        found = re.findall(r"^(\d+)(?:, *(\d+))?", listed, re.MULTILINE)
        return [index for index, _ in sorted(found, key=lambda gpu: int(gpu[1] or 0))]
    return []


def works_without_private_environment(python: str, works: Callable[[], bool]) -> bool:
    """Try `works` without it, and keep that way if it does."""
    if not has_private_environment(python):
        return False
    drop_private_environment(python)
    has_worked = False
    try:
        has_worked = works()
    finally:
        if not has_worked:
            forget(_NEEDS_ITS_OWN, python)
    return has_worked
