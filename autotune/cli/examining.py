"""The commands that need no study."""

import shlex
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from autotune.cli import options, printing
from autotune.errors import AutotuneError
from autotune.files import require_file

if TYPE_CHECKING:
    from autotune.findings import Finding


def init(
    model: Annotated[Path, Argument(metavar="MODEL", help="An ONNX or float TFLite file.")],
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The file to write.")] = Path(
        "search.yaml"
    ),
    calib: options.Calib = None,
    arch: options.Arch = None,
    script: options.Script = None,
    resolution: options.Resolution = None,
    device: options.Device = None,
    force: options.Force = False,
) -> None:
    """Write a commented search file, fitted to the model."""
    flags = dict(locals())
    from autotune.preflight.init import write_search_file

    to_do = write_search_file(model, output.expanduser(), flags, force=force)
    commands = [f"  autotune {name} {shlex.quote(str(output))}" for name in ("check", "run")]
    printing.say([f"Wrote {output}.", *to_do, "Then:", *commands])


def check(
    files: Annotated[
        list[Path] | None, Argument(metavar="[SEARCH.yaml | SCRIPT.alls]...", help="With none, the machine.")
    ] = None,
    calib: options.Calib = None,
    arch: options.Arch = None,
    script: options.Script = None,
    resolution: options.Resolution = None,
    preview: options.Preview = False,
    dfc_python: options.DfcPython = None,
    device: options.Device = None,
    isolate: options.Isolate = None,
) -> None:
    """Find in seconds what would spoil the night."""
    flags, faulty = dict(locals()), False
    paths = [path.expanduser() for path in files or ()]
    for path in paths:
        require_file(path, "file")
    for findings in [_file_findings(path, flags) for path in paths] or [_machine_findings(flags)]:
        for finding in findings:
            printing.say([f"{finding.severity}: {finding.message}"], wrap=False)
            faulty |= finding.severity == "error"
    raise Exit(int(faulty))


def _file_findings(path: Path, flags: dict[str, Any]) -> Iterator["Finding"]:
    from autotune.alls.checks import check_script
    from autotune.alls.nms_checks import check_nms_file, is_nms_file
    from autotune.alls.syntax import read_script_text
    from autotune.findings import Finding

    try:
        if path.suffix.lower() == ".alls":
            findings = check_script(read_script_text(path), str(path), path.parent)
        elif is_nms_file(path):
            findings = check_nms_file(path)
        else:
            from autotune.preflight.check import check_search

            findings = list(check_search(path, flags))
    except AutotuneError as error:
        findings = [Finding("error", str(error))]
    yield from findings
    if not any(finding.severity == "error" for finding in findings):
        yield Finding("ok", f"{path} passes.")


def _machine_findings(flags: dict[str, Any]) -> Iterator["Finding"]:
    from autotune.preflight.check import check_machine
    from autotune.preflight.self_test import self_test
    from autotune.sandbox.isolation import why_no_isolation
    from autotune.values import arch

    findings, dfc = check_machine(flags)
    yield from findings
    if dfc and not (flags["isolate"] and why_no_isolation()):
        chip = arch(flags["arch"] or ("hailo10h" if dfc.release >= (5,) else "hailo8l"))
        report = Path("results", f"check-{time.strftime('%Y%m%d-%H%M%S')}.txt")
        printing.say(["Building a tiny model through every call that autotune makes..."])
        yield from self_test(dfc, chip, findings, report, isolate=bool(flags["isolate"]))


def explain(
    log: Annotated[Path, Argument(metavar="LOG", help="Console output, or a core or client log.")],
    as_json: options.AsJson = False,
) -> None:
    """Say what a compiler log means, and what has cured it."""
    from autotune import api
    from autotune.render.details import explanation_lines

    found = api.explain(log)
    printing.say_json(asdict(found)) if as_json else printing.say(explanation_lines(found))


def inspect(
    file: Annotated[Path, Argument(metavar="FILE", help="An ONNX, TFLite or HEF file.")],
    as_json: options.AsJson = False,
    resolution: Annotated[str | None, Option(metavar="HxW", help="Describe the model at this size.")] = None,
) -> None:
    """Show a model's inputs, cuts and hazards, or a HEF's contexts and streams."""
    from autotune import values
    from autotune.preflight.inspection import inspect_file
    from autotune.render.details import inspection_lines

    try:
        size = values.size(resolution) if resolution and values.word(resolution) != "native" else None
    except ValueError as error:
        raise AutotuneError(f"--resolution: {error}") from None
    facts = inspect_file(file.expanduser(), size)
    printing.say_json(facts) if as_json else printing.say(inspection_lines(facts))
