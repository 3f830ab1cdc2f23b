"""The commands that show or use a study's results. Each imports what it needs when it runs."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from autotune.app.cli import options, printing
from autotune.builder.config.flags import Flags, Options
from autotune.errors import AutotuneError
from autotune.values import ARCHS

if TYPE_CHECKING:
    from autotune.search.results.comparison import Comparison
    from autotune.search.results.ranking import Ranking
    from autotune.search.study.reader import Study


def print_ranking(study: "Study", ranking: "Ranking") -> None:
    from autotune.output.text import summary, terminal_table, wording

    printing.say([f"Goal: {wording.goal(ranking.goal)}.", ""])
    if ranking.rows:
        printing.say([*terminal_table.ranking_lines(study, ranking, printing.width()), ""], wrap=False)
    printing.say(summary.full_answer(study, ranking))


def print_comparison(comparison: "Comparison") -> None:
    from autotune.output.text import comparison as words

    printing.say(["", f"== {comparison.arch}", words.heading(comparison), ""])
    if lines := words.table_lines(comparison, printing.width()):
        printing.say([*lines, ""], wrap=False)
    printing.say([*words.answer_lines(comparison), *words.caveats(comparison)])


def rank(
    study: options.StudyOrBatch = None,
    as_json: options.AsJson = False,
    as_csv: Annotated[bool, Option("--csv", help="Print only CSV.")] = False,
    arch: options.Archs = None,
    maximize: options.Maximize = None,
    min_fps: options.MinFps = None,
    max_latency: options.MaxLatency = None,
    min_snr: options.MinSnr = None,
    min_agreement: options.MinAgreement = None,
    min_accuracy_kept: options.MinKept = None,
) -> None:
    """List the trials, best first. Goal flags re-rank without compiling.

    In a batch, --arch picks the chips.
    """
    from autotune.output.text import table
    from autotune.search.results.comparison import is_batch, read_comparisons

    study = options.or_newest(study)
    if as_json and as_csv:
        raise AutotuneError("Choose one of --json and --csv.")
    comparisons = read_comparisons(study, Flags.of(locals()))
    if as_json:
        printing.say_json(table.json_rows(comparisons))
    elif as_csv:
        printing.write_data(table.csv(comparisons))
    elif is_batch(study):
        for comparison in comparisons:
            print_comparison(comparison)
    else:
        [model] = comparisons[0].models
        print_ranking(model.study, model.ranking)


def show(
    words: Annotated[list[str], Argument(metavar="[STUDY] N", help="A study, and the number of its trial.")],
) -> None:
    """Show one trial: its results or diagnosis, its logs and its script."""
    from autotune.output.text.trial_view import trial_lines
    from autotune.search.results.ranking import read_ranking

    *named, number = words
    if len(named) > 1 or not number.isdecimal():
        raise AutotuneError(
            "Give the trial's number last, as in `autotune show 3` or `autotune show STUDY 3`."
        )
    study = options.or_newest(Path(*named) if named else None)
    printing.say(trial_lines(*read_ranking(study), int(number)))


def report(
    study: options.StudyOrBatch = None,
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
    max_latency: options.MaxLatency = None,
    min_snr: options.MinSnr = None,
    min_agreement: options.MinAgreement = None,
    min_accuracy_kept: options.MinKept = None,
) -> None:
    """Write the results as one HTML file that works offline. Goal flags re-rank them."""
    from autotune.output.report.html import photo_note, write_batch_report, write_report
    from autotune.search.results.comparison import is_batch, read_comparisons
    from autotune.search.study.reader import read_study

    study = options.or_newest(study)
    goal = Flags.of(locals())
    comparisons, path = read_comparisons(study, goal), output and output.expanduser()
    models = [model for comparison in comparisons for model in comparison.models]
    if is_batch(study):
        if path is None:  # a page that goes elsewhere leaves the batch's own reports as they are
            for model in models:
                with suppress(OSError):  # the page links only to the reports that are there
                    write_report(read_study(model.study.path), goal=model.ranking.goal)
        path = write_batch_report(study, comparisons, path)
    else:
        path = write_report(models[0].study, path, models[0].ranking.goal)
    printing.say([f"Wrote {path}{'' if is_batch(study) else photo_note(models[0].study)}"], wrap=False)


def export(
    study: options.StudyOrBatch = None,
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
    program: options.ForProgram = None,
    force: options.Force = False,
    with_data: options.WithData = False,
    maximize: options.Maximize = None,
    min_fps: options.MinFps = None,
    max_latency: options.MaxLatency = None,
    min_snr: options.MinSnr = None,
    min_agreement: options.MinAgreement = None,
    min_accuracy_kept: options.MinKept = None,
) -> None:
    """Write the winner: its HEF, script, model, recipe and infer.py. Goal flags choose another winner."""
    from autotune.output.export.trial import export_from

    study = options.or_newest(study)
    printing.say(export_from(study, output.expanduser(), Options.of(locals())))


def build(
    recipe: Annotated[Path, Argument(metavar="RECIPE", help="An export's folder, or its recipe.yaml.")],
    model: Annotated[
        Path, Argument(metavar="MODEL", help="An ONNX or float TFLite file, or an Ultralytics .pt.")
    ],
    output: Annotated[
        Path, Option("-o", "--output", metavar="DIR", help="The folder to write the new export to.")
    ],
    calib: Annotated[
        Path | None,
        Option(
            metavar="PATH",
            help=f"Calibration data: {options.SAMPLES}. Required: the build stops without it, "
            "since a recipe holds no data.",
        ),
    ] = None,
    val: options.Val = None,
    arch: Annotated[
        list[str] | None,
        Option(metavar="CHIP", help="Another chip than the recipe's.", autocompletion=lambda: list(ARCHS)),
    ] = None,
    program: options.ForProgram = None,
    classes: options.Classes = None,
    preview: options.PreviewOption = False,
    dfc: options.DfcOption = None,
    dfc_python: options.DfcPython = None,
    device: options.DeviceOption = None,
    device_python: options.DevicePython = None,
    batch_size: options.BatchSize = None,
    limit: options.Limit = None,
    force: options.Force = False,
    with_data: options.WithData = False,
    trust: options.Trust = False,
) -> None:
    """Build an exported recipe on a retrained model, with no search."""
    from autotune.hailo.sandbox.site import warm_up

    warm_up()
    from autotune.app.cli.screen import following
    from autotune.app.single_build import build_recipe

    chosen = Options.of(locals())
    with following() as listener:
        lines = build_recipe(recipe.expanduser(), model.expanduser(), output.expanduser(), chosen, listener)
    printing.say(lines)
