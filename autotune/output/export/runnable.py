"""What makes an export run by itself: infer.py, the source that it imports and the labels."""

import re
import shlex
from pathlib import Path

from autotune.output.export.deployment import Build, hef_of
from autotune.output.text import commands
from autotune.output.text.lines import Command
from autotune.runtime.model import LABELS_FILE
from autotune.runtime.tasks.registry import class_count

SCRIPT, PACKAGE = "infer.py", "infer_lib"
_SOURCE = Path(__file__).parents[2]
_IMPORT = re.compile(r"^from autotune\.([\w.]+) import (.*)", re.MULTILINE)  # not those only for types


def write(build: Build, folder: Path) -> None:
    _copy_source(_SOURCE / "runtime" / SCRIPT, folder / SCRIPT, folder / PACKAGE)
    (folder / LABELS_FILE).write_text("".join(f"{name}\n" for name in labels(build)), "utf-8")


def usage(build: Build, folder: Path) -> list[str]:
    script = f"  python3 {shlex.quote(str(folder / SCRIPT))}"
    if build.verdict.result.hef:
        return ["Copy the folder to the device, and run it on a camera:", Command(f"{script} 0 --show")]
    return [
        "A preview has no HEF. To build one, where you have the DFC:",
        commands.line("build", folder, "MODEL", "--calib", "DATA", "-o", "release"),
        *([] if build.spec.is_tflite else ["To run the float model:", Command(f"{script} --cpu PHOTO")]),
    ]


def labels(build: Build) -> list[str]:
    """Name each class on one line. A class without a name gets its number."""
    spec, hef = build.spec, hef_of(build)
    count = int(hef.nms["classes"]) if hef and hef.nms else class_count(spec.task) or len(spec.class_names)
    names = (" ".join(spec.class_name(number).split()) or str(number) for number in range(count))
    return [name.encode(errors="replace").decode() for name in names]


def _copy_source(source: Path, target: Path, package: Path) -> None:
    """Copy a module, and every module of autotune that it imports, under the package's name."""
    text = source.read_text("utf-8")
    target.parent.mkdir(parents=True, exist_ok=True)
    copied = re.sub(r"^( *from )autotune\.", rf"\1{PACKAGE}.", text, flags=re.MULTILINE)
    target.write_text(re.sub(r",\s+strict=(True|False)", "", copied), "utf-8")  # Python 3.9's zip has none
    for dotted, names in _IMPORT.findall(text):
        path = Path(*dotted.split("."))
        is_package = (_SOURCE / path).is_dir()
        for module in [path / name for name in names.split(", ")] if is_package else [path]:
            file = module.with_suffix(".py")
            if not (package / file).exists():
                _copy_source(_SOURCE / file, package / file, package)
                (package / file).with_name("__init__.py").touch()
