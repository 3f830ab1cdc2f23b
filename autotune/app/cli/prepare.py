"""The commands that look at a model, a file or the machine. Each imports what it needs when it runs."""

import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from autotune.app.cli import options, printing
from autotune.builder.config.flags import Flags, Options
from autotune.errors import AutotuneError
from autotune.files import require_file


def demo(
    study: Annotated[Path | None, Option(metavar="PATH", help="The new study's file.")] = None,
    preview: options.PreviewOption = False,
    dfc: options.DfcOption = None,
    dfc_python: options.DfcPython = None,
    trials: options.Trials = None,
) -> None:
    """Search a MobileNetV3 that reads digits, export the winner and run it on a photo."""
    from autotune.app.cli.live import search
    from autotune.app.demo.demo import MODEL, hand_over, write_demo
    from autotune.builder.compilers.dfc.installation import DfcNotFound, find_dfc, named_site
    from autotune.output.text import commands
    from autotune.search.study.reader import RESULTS

    found = None
    try:
        found = None if preview else find_dfc(named_site(dfc, dfc_python))
    except DfcNotFound:
        printing.say(["No Dataflow Compiler was found, so the demo uses the preview."])
    folder = RESULTS / f"demo-{time.strftime('%Y%m%d-%H%M%S')}"
    printing.say([f"Fetching {MODEL}, and writing the demo's inputs to {folder}"])
    arch = "hailo10h" if found and found.release >= (5,) else "hailo8l"
    file = write_demo(folder, arch, trials=6)
    chosen = Options(
        flags=Flags(trials=trials), dfc=dfc, dfc_python=dfc_python, study=study or folder, preview=not found
    )
    own = ["run", "best.onnx", "--calib", "data.yaml", "--arch", arch, *([] if found else ["--preview"])]
    raise Exit(
        search(
            lambda batch: batch.start([file], chosen),
            lambda searched, ranking: (hand_over(searched, ranking, folder), commands.line(*own)),
        )
    )


def inspect(
    file: Annotated[Path, Argument(metavar="FILE", help="An ONNX, TFLite or HEF file.")],
    as_json: options.AsJson = False,
    resolution: Annotated[
        str | None, Option(metavar="HxW", help="Describe the model at this height x width.")
    ] = None,
) -> None:
    """Show a model's inputs, end nodes and warnings, or a HEF's contexts and streams."""
    from autotune import values
    from autotune.output.text.details import inspection_lines
    from autotune.preflight.inspection import inspect_file

    try:
        size = values.size(resolution) if resolution and values.word(resolution) != "native" else None
    except ValueError as error:
        raise AutotuneError(f"--resolution: {error}") from None
    facts = inspect_file(file.expanduser(), size)
    printing.say_json(facts) if as_json else printing.say(inspection_lines(facts))


def eval(
    model: Annotated[
        Path,
        Argument(
            metavar="MODEL|EXPORT|HEF",
            help="An ONNX file or a search file. With --device, an export's folder or a detector's HEF.",
        ),
    ],
    val: options.Val = None,
    calib: options.Calib = None,
    resolution: options.Resolution = None,
    device: options.DeviceOption = None,
    device_python: options.DevicePython = None,
    trust: options.Trust = False,
    as_json: options.AsJson = False,
) -> None:
    """Score the float model at each resolution, or an export on the chip. No compiler is needed."""
    from autotune.hailo.sandbox.site import warm_up

    warm_up()
    from autotune.app.cli.screen import following
    from autotune.app.evaluation import score_resolutions
    from autotune.app.own_hef import score_hef
    from autotune.output.text.terminal_table import json_rows, score_lines

    flags = Flags.of(locals())
    if model.suffix.lower() == ".hef":
        with following("scoring on the chip", sys.stderr) as listener:
            row = score_hef(model.expanduser(), flags, listener.notify)
        figures = ", ".join(f"{name} {value:.3f}" for name, value in row["metrics"].items())
        return printing.say_json([row]) if as_json else printing.say([f"{model}: {figures}, on the chip."])
    with following(stream=sys.stderr) as listener:
        spec, scores = score_resolutions(model.expanduser(), flags, listener, trust=trust)
    if as_json:
        printing.say_json(json_rows(spec, scores))
    else:
        printing.say(score_lines(spec, scores, printing.width()))


def init(
    model: Annotated[
        Path, Argument(metavar="MODEL", help="An ONNX or float TFLite file, or an Ultralytics .pt.")
    ],
    output: Annotated[
        Path, Option("-o", "--output", metavar="FILE", help="The search file to write.")
    ] = Path("search.yaml"),
    zoo: Annotated[
        Path | None, Option(metavar="NETWORK.yaml", help="A Model Zoo network to start from.")
    ] = None,
    calib: options.Calib = None,
    val: options.Val = None,
    arch: options.Arch = None,
    script: options.ScriptOption = None,
    program: options.ForProgram = None,
    classes: options.Classes = None,
    resolution: options.Resolution = None,
    device: options.DeviceOption = None,
    force: options.Force = False,
) -> None:
    """Write a commented search file, fitted to the model."""
    from autotune.output.text import commands
    from autotune.preflight.init import write_search_file

    flags = Flags.of(locals())
    to_do = write_search_file(model, output.expanduser(), flags, force=force, zoo=zoo and zoo.expanduser())
    then = [commands.line(name, output) for name in ("check", "run")]
    printing.say([f"Wrote {output}.", *to_do, "Then:", *then])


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
    program: options.ForProgram = None,
    classes: options.Classes = None,
    resolution: options.Resolution = None,
    preview: options.PreviewOption = False,
    dfc: options.DfcOption = None,
    dfc_python: options.DfcPython = None,
    device: options.DeviceOption = None,
    device_python: options.DevicePython = None,
    isolate: options.Isolate = None,
) -> None:
    """Find mistakes before a long search."""
    chosen = Options.of(locals())
    paths, faulty = [path.expanduser() for path in files or ()], False
    for path in paths:
        require_file(path, "file")
    from autotune.app.cli.screen import following
    from autotune.preflight.check import check_file, check_machine

    with following("checking") as listener:
        for findings in [check_file(path, chosen) for path in paths] or [check_machine(chosen)]:
            for finding in findings:
                listener.say(f"{finding.severity.replace('detail', 'note')}: {finding.message}")
                faulty |= finding.severity == "error"
    raise Exit(int(faulty))


def explain(
    log: Annotated[
        Path,
        Argument(metavar="LOG", help="A file with the output or a log of the compiler, hailomz or HailoRT."),
    ],
    as_json: options.AsJson = False,
) -> None:
    """Say what a compiler log means, and how to fix it."""
    from autotune.app import api
    from autotune.output.text.details import explanation_lines

    found = api.explain(log)
    printing.say_json(asdict(found)) if as_json else printing.say(explanation_lines(found))
