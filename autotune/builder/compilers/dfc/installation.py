"""Finding the Dataflow Compiler, wherever the user has it, and starting its worker there."""

import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autotune.builder.context import Installation
from autotune.builder.stages.stage import REPLY, REQUEST
from autotune.errors import AutotuneError
from autotune.files import forget, is_remembered, remember, similar_path
from autotune.findings import Finding
from autotune.hailo.sandbox import containers
from autotune.hailo.sandbox.beside import survey
from autotune.hailo.sandbox.beside.survey import NO_GPU, SUITE_PYTHON
from autotune.hailo.sandbox.beside.tree import names_in_stage
from autotune.hailo.sandbox.beside.warden import CONSOLE_LOG
from autotune.hailo.sandbox.process import Exit, memory_bytes, run_sandboxed
from autotune.hailo.sandbox.site import HERE, Hardware, Site, Unreachable, connect, fault_at
from autotune.values import ARCHS_OF_DFC_3

WORKER = Path(__file__).with_name("worker.py")
_IMPORT_SECONDS = 300
# Another Python's packages would hide the DFC's own numpy and TensorFlow.
_NOT_INHERITED = ("HAILO_SDK_LOG_DIR", "VIRTUAL_ENV", "PYTHONPATH", "PYTHONHOME")
_NEEDS_ITS_OWN = "needs its own VIRTUAL_ENV"
# If it sees its folder, it takes a name by which it can be found among the descendants. It ends by itself.
_SHOW_ITSELF = """import os, time
if os.path.exists({log!r}): print({name!r}, end="", file=open("/proc/self/comm", "w"), flush=True)
print({name!r}, flush=True); time.sleep(3)"""


class DfcNotFound(AutotuneError):
    pass


@dataclass(frozen=True)
class FoundDfc:
    site: Site
    version: str
    gpu_problem: str | None = None  # why it cannot use a GPU that is there, and the fix
    free_bytes: int | None = None  # on another machine

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(part) for part in re.findall(r"\d+", self.version)[:2])

    def builds_for(self, arch: str) -> bool:
        """Releases up to 3.31 also built for the later chips."""
        return self.release < (5,) if arch in ARCHS_OF_DFC_3 else not (3, 32) <= self.release < (5,)

    def for_arch(self, arch: str) -> Installation:
        if not self.builds_for(arch):
            raise AutotuneError(
                f"DFC {self.version} ({self.site}) cannot build for {arch}, which needs DFC "
                f"{'3.x' if arch in ARCHS_OF_DFC_3 else '5.x'}. Name that one with --dfc or --dfc-python."
            )
        findings = [Finding("ok", f"DFC {self.version} ({self.site}) builds for {arch}.")]
        if self.gpu_problem:
            slow = "The DFC sees no GPU, so it runs on the CPU, where levels 1 and 2 are slow."
            findings.append(Finding("warning", f"{slow} {self.gpu_problem}"))
        if self.release < (3, 31) and arch in ARCHS_OF_DFC_3:
            gain = 1.3 if arch == "hailo8l" else 1.15  # the median over the Model Zoo, from v2.14 to v2.18
            newer = f"A newer DFC is likely to be faster: with 3.33, the Model Zoo runs {gain} times as fast."
            findings.append(Finding("note", f"{newer} Its HEFs need HailoRT 4.23 on the device."))
        if not (3, 27) <= self.release < (6,):
            untried = f"autotune is written for DFC 3.27 to 5.x. Run `autotune check` to test {self.version}."
            findings.append(Finding("warning", untried))
        return Installation(self.version, self.site, findings, has_gpu=bool(self.site.hardware.gpus))


def named_site(address: str | None, python: str | None, earlier: Site | None = None) -> Site:
    """What --dfc and --dfc-python name. What they leave out is as it was `earlier`."""
    earlier = earlier or Site()
    address = earlier.address if address is None else "" if address == "local" else address
    if address != earlier.address:
        return Site(python, address, store=earlier.store)
    is_gone = not address and not Path(earlier.python or "").exists()  # after a move to another machine
    return replace(earlier, python=python or (None if is_gone else earlier.python))


def find_dfc(wanted: Site = HERE, arch: str | None = None) -> FoundDfc:
    """With nothing named and no DFC in reach, take Hailo's image that suits `arch`."""
    if wanted.engine:
        return _in_container(wanted)
    if wanted.address:
        return _import_at(*_surveyed(replace(wanted, python=_python_in(wanted.python))))
    python = _named_interpreter(wanted.python) if wanted.python else survey.interpreter_in_reach()
    if not python:
        return _in_suite_image(arch)
    _refuse_wrapper(python)
    return _import_at(replace(wanted, python=python, hardware=Hardware(**survey.hardware())))


def _python_in(name: str | None) -> str | None:
    """On another side, a name that is no program's is taken for an environment's folder."""
    is_folder = name and not re.search(r"python[\d.]*$|\.(sh|py)$", name)
    return f"{name}/bin/python" if is_folder else name


def _surveyed(site: Site) -> tuple[Site, int | None]:
    with connect(site) as link:
        link.call(survey.survey, is_named=bool(site.python))
        found = link.reply()
    if not found["python"]:
        raise AutotuneError(
            f"--dfc {site}: no DFC is on the PATH of an SSH command there. Pass --dfc-python with the "
            "python of its environment on that machine."
        )
    site = replace(site, python=found["python"], hardware=Hardware(**found["hardware"]))
    return site, found["free_bytes"] if site.is_over_ssh else None


def _in_container(wanted: Site) -> FoundDfc:
    engine, name = str(wanted.engine), wanted.address.partition("://")[2]
    for each in filter(None, (wanted.image, name)):
        is_there, said = containers.ask(engine, "image", "inspect", "--format", "{{.Id}}", each)
        if is_there:
            break
    else:
        raise fault_at(wanted, said)
    python, flags = _python_in(wanted.python) or SUITE_PYTHON, containers.run_flags(engine)
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        flags += ("--env", "CUDA_VISIBLE_DEVICES")
    site = replace(wanted, python=python, image=said, flags=flags)
    if not survey.gpus():
        return _import_at(*_surveyed(site))
    site = _surveyed(site)[0]  # so that a fault of the next one is the GPU's
    try:
        site = _surveyed(replace(site, flags=(*flags, *containers.GPU_FLAGS[engine])))[0]
    except Unreachable as fault:
        toolkit = f"Install the NVIDIA Container Toolkit, and set it up for {engine}. It said: {fault.words}"
        return replace(_import_at(_without_gpus(site)), gpu_problem=toolkit)
    return _import_at(site)


def _in_suite_image(arch: str | None) -> FoundDfc:
    suitable, passed_over = [], []
    for address in containers.suite_images():
        try:
            found = _in_container(Site(address=address))
            if arch:
                found.for_arch(arch)
            suitable.append(found)
        except AutotuneError as error:
            passed_over.append(f"\n  {error}")
    if len(suitable) > 1:
        choices = "".join(f"\n  --dfc {each.site}  (DFC {each.version})" for each in suitable)
        raise AutotuneError(f"Several of Hailo's images could build this. Choose one:{choices}")
    if not suitable:
        raise DfcNotFound(
            "No Hailo Dataflow Compiler (DFC) was found. Name it with --dfc-python PATH, --dfc "
            "docker://IMAGE or --dfc user@box. --preview needs none, but builds no HEF."
            + "".join(passed_over)
        )
    return suitable[0]


def _without_gpus(site: Site) -> Site:
    return replace(site, hardware=replace(site.hardware, gpus=()))


def _import_at(site: Site, free_bytes: int | None = None) -> FoundDfc:
    for is_private in [True, False] if has_private_environment(site) else [False]:
        with tempfile.TemporaryDirectory(prefix="autotune-") as scratch:  # the import writes logs
            folder, gpu = Path(scratch), ",".join(site.hardware.gpus) or NO_GPU
            (folder / REQUEST).write_text(json.dumps({"stage": "version"}))
            memory = memory_bytes("100%", site)
            ended = run_worker(
                site, folder, gpu, is_private=is_private, seconds=_IMPORT_SECONDS, memory=memory
            )
            if (folder / REPLY).exists():
                if not is_private:
                    drop_private_environment(site)
                reply = json.loads((folder / REPLY).read_text())
                if site.hardware.gpus and reply.get("sees_gpu") is False:
                    fix = "Install the CUDA and cuDNN releases that it needs."
                    return FoundDfc(_without_gpus(site), reply["version"], fix, free_bytes)
                return FoundDfc(site, reply["version"], None, free_bytes)
            lines = (folder / CONSOLE_LOG).read_text(errors="replace").strip().splitlines()
    if ended.problem:
        raise AutotuneError(f"{site}: {ended.problem}.")
    raise AutotuneError(
        f"{site.python}{f' at {site}' if site.address else ''} cannot import hailo_sdk_client "
        f"({next(reversed(lines), 'it printed nothing')[:300]}). "
        "Pass --dfc-python with the python of a working Dataflow Compiler environment."
    )


def run_worker(
    site: Site, folder: Path, gpu: str, *, is_private: bool, unset: Collection[str] = (), **limits: Any
) -> Exit:
    """Run the request in `folder`. Left to choose a GPU, the DFC may choose none."""
    env: dict[str, str | None] = {} if site.address else dict(os.environ)
    env |= dict.fromkeys([*_NOT_INHERITED, *unset])
    if site.is_over_ssh or "CUDA_VISIBLE_DEVICES" not in os.environ:
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # as nvidia-smi numbers them
    env |= {"CUDA_VISIBLE_DEVICES": gpu, "PYTHONUNBUFFERED": "1", "LC_ALL": "C.UTF-8"}
    worker = Path(shutil.copyfile(WORKER, folder / WORKER.name))
    try:
        command = [str(site.python), worker.name, *(["private"] if is_private else [])]
        return run_sandboxed(command, folder, site=site, env=env, **limits)
    finally:
        worker.unlink(missing_ok=True)


def _remembered_as(site: Site) -> str:
    return f"{site.address}{site.python}"


def has_private_environment(site: Site) -> bool:
    """Whether each stage gets a VIRTUAL_ENV of its own. No contract says that the DFC works with one."""
    return not is_remembered(_NEEDS_ITS_OWN, _remembered_as(site))


def drop_private_environment(site: Site) -> None:
    remember(_NEEDS_ITS_OWN, _remembered_as(site))


def works_without_private_environment(site: Site, works: Callable[[], bool]) -> bool:
    """Try `works` without it, and keep that way if it does."""
    if not has_private_environment(site):
        return False
    drop_private_environment(site)
    has_worked = False
    try:
        has_worked = works()
    finally:
        if not has_worked:
            forget(_NEEDS_ITS_OWN, _remembered_as(site))
    return has_worked


def _named_interpreter(name: str) -> str:
    # Links are kept: a virtual environment's python is a link to one that lacks its packages.
    path = Path(os.path.abspath(shutil.which(name) or os.path.expanduser(name)))
    path = path / "bin" / "python" if path.is_dir() else path
    if not path.is_file():
        raise AutotuneError(
            f"The DFC's python {path} does not exist.{similar_path(path)} Name it with --dfc-python, and add "
            "--dfc if it lies in a container or on another machine."
        )
    return str(path)


def _refuse_wrapper(python: str) -> None:
    """Limits and clean-up reach only the descendants of what autotune starts."""
    with open(python, "rb") as file:
        start = file.read(1 << 16).decode(errors="replace")
    if not start.startswith("#!"):
        return
    name = f"at-{uuid.uuid4().hex[:12]}"
    with tempfile.TemporaryDirectory(prefix="autotune-") as scratch:
        folder, command = Path(scratch), [python, "-c", _SHOW_ITSELF.format(name=name, log=CONSOLE_LOG)]
        ended = run_sandboxed(
            command,
            folder,
            env=os.environ,
            seconds=60,
            memory=memory_bytes("100%"),
            keep_going=lambda cpu_seconds: name not in names_in_stage(folder),
        )
        has_run = name in (folder / CONSOLE_LOG).read_text(errors="replace").split()
    way = re.search(r"^[^#\n]*?\b(docker|podman|ssh)\s", start, re.MULTILINE)
    if ended.ending != "stopped" and (has_run or way):
        better = {"docker": "docker://IMAGE", "podman": "podman://IMAGE", "ssh": "user@box"}
        raise AutotuneError(
            f"{python} is a wrapper: autotune cannot reach what it starts, to hand it files and to stop it. "
            f"Pass --dfc {better[way[1]] if way else 'docker://IMAGE or --dfc user@box'} in its place. "
            "--dfc-python then names the Python on that side."
        )
