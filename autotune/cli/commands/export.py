from pathlib import Path
from typing import Annotated

from typer import Option

from autotune.cli import options, printing
from autotune.config.options import Options
from autotune.values import ARCHS


def export(
    study: options.StudyOrBatch,
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The folder to write.")] = Path(
        "winner"
    ),
    arch: Annotated[
        list[str] | None,
        Option(
            metavar="CHIP",
            help="In a batch, the chip whose winner to export.",
            autocompletion=lambda: list(ARCHS),
        ),
    ] = None,
    trial: Annotated[
        int | None, Option(metavar="N", help="Export this trial, in place of the winner.")
    ] = None,
    program: Annotated[
        str | None,
        Option(
            "--for", metavar="PROGRAM", help="Add the files for frigate, rpicam, hailo-apps or ultralytics."
        ),
    ] = None,
    force: options.Force = False,
    with_data: options.WithData = False,
    maximize: options.Maximize = None,
    min_fps: options.MinFps = None,
    min_snr: options.MinSnr = None,
    min_agreement: options.MinAgreement = None,
    min_accuracy_kept: options.MinKept = None,
) -> None:
    """Write the winner: its HEF, script, model, recipe and infer.py. Goal flags choose another winner."""
    from autotune.exporter.choice import export_from

    printing.say(export_from(study.expanduser(), output.expanduser(), Options.of(locals())))
