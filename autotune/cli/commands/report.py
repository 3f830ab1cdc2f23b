from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from autotune.cli import options, printing
from autotune.config.flags import Flags


def report(
    study: options.StudyOrBatch,
    output: Annotated[
        Path | None,
        Option(
            "-o",
            "--output",
            metavar="FILE",
            help="The HTML file to write. By default, report.html beside the study.",
        ),
    ] = None,
    maximize: options.Maximize = None,
    min_fps: options.MinFps = None,
    min_snr: options.MinSnr = None,
    min_agreement: options.MinAgreement = None,
    min_accuracy_kept: options.MinKept = None,
) -> None:
    """Write the results as one HTML file that works offline. Goal flags re-rank them."""
    from autotune.report.batch import write_batch_report
    from autotune.report.html import photo_note, write_report
    from autotune.study.comparison import is_batch, read_comparisons
    from autotune.study.reader import read_study

    goal = Flags.of(locals())
    comparisons, path = read_comparisons(study, goal), output and output.expanduser()
    models = [model for comparison in comparisons for model in comparison.models]
    if is_batch(study):
        if path is None:  # a page that goes elsewhere leaves the batch's own reports as they are
            for model in models:
                with suppress(OSError):  # the page links only to the reports that are there
                    write_report(read_study(model.study.path), goal=model.ranking.goal)
        path = write_batch_report(study.expanduser(), comparisons, path)
    else:
        path = write_report(models[0].study, path, models[0].ranking.goal)
    printing.say([f"Wrote {path}{'' if is_batch(study) else photo_note(models[0].study)}"], wrap=False)
