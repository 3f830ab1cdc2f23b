from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from autotune.cli import options, printing
from autotune.config.flags import Flags
from autotune.files import require_file


def check(
    files: Annotated[
        list[Path] | None,
        Argument(
            metavar="[FILE]...",
            help="A search file, a model, an .alls script or an NMS .json file. With no file, it checks this "
            "machine: its compiler, and the --device.",
        ),
    ] = None,
    calib: options.Calib = None,
    val: options.Val = None,
    arch: options.Arch = None,
    script: options.ScriptOption = None,
    resolution: options.Resolution = None,
    preview: options.PreviewOption = False,
    dfc_python: options.DfcPython = None,
    device: options.DeviceOption = None,
    device_python: options.DevicePython = None,
    isolate: options.Isolate = None,
) -> None:
    """Find mistakes before a long search."""
    flags = Flags.of(locals())
    paths, faulty = [path.expanduser() for path in files or ()], False
    for path in paths:
        require_file(path, "file")
    from autotune.preflight.check import check_file, check_machine

    checks = [check_file(path, flags, dfc_python, preview=preview) for path in paths]
    for findings in checks or [check_machine(flags, dfc_python, preview=preview)]:
        for finding in findings:
            printing.say([f"{finding.severity}: {finding.message}"], wrap=False)
            faulty |= finding.severity == "error"
    raise Exit(int(faulty))
