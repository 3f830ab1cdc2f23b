from pathlib import Path
from typing import Annotated

from typer import Option

from autotune.cli import options, printing


def report(
    study: options.StudyPath,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="By default, beside the study.")
    ] = None,
) -> None:
    """Write one HTML file that works offline."""
    from autotune.report.html import write_report
    from autotune.study.reader import read_study

    printing.say([f"Wrote {write_report(read_study(study), output and output.expanduser())}"], wrap=False)
