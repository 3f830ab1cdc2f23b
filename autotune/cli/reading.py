"""The commands that read a study. All of them work while its search runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from autotune.cli import options, printing
from autotune.errors import AutotuneError

if TYPE_CHECKING:
    from autotune.study.ranking import Ranking
    from autotune.study.reader import Study


def print_ranking(study: "Study", ranking: "Ranking") -> None:
    from autotune.render import summary, terminal_table, wording

    printing.say([f"Goal: {wording.goal(ranking.goal)}.", ""])
    if ranking.rows:
        printing.say([*terminal_table.ranking_lines(study, ranking, printing.width()), ""], wrap=False)
    printing.say([*summary.answer_lines(study, ranking), *summary.caveats(study, ranking)])


def rank(
    study: options.StudyPath,
    as_json: options.AsJson = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV alone.")] = False,
    maximize: options.Maximize = None,
    min_fps: options.MinFps = None,
    min_snr: options.MinSnr = None,
    min_agreement: options.MinAgreement = None,
) -> None:
    """List the trials, best first. Goal flags re-rank without compiling."""
    flags = dict(locals())
    from autotune.render import table
    from autotune.study.ranking import read_ranking

    if as_json and as_csv:
        raise AutotuneError("Choose one of --json and --csv.")
    found, ranking = read_ranking(study, flags)
    if as_json:
        printing.say_json([table.json_row(found, row) for row in ranking.rows])
    elif as_csv:
        printing.write_data(table.csv(found, ranking))
    else:
        print_ranking(found, ranking)


def show(
    study: options.StudyPath, trial: Annotated[int, Argument(metavar="N", help="The trial's number.")]
) -> None:
    """Show one trial: its figures or diagnosis, its logs and its script."""
    from autotune.render.trial_view import trial_lines
    from autotune.study.ranking import read_ranking

    printing.say(trial_lines(*read_ranking(study, {}), trial))


def status(study: options.StudyPath) -> None:
    """Say whether the search is alive, and where it stands."""
    from autotune.render.status import status_lines
    from autotune.study.ranking import read_ranking
    from autotune.study.reader import studies_in

    members = studies_in(study.expanduser())
    for path in members or [study]:
        printing.say([f"== {path}"] * bool(members) + status_lines(*read_ranking(path, {})))


def export(
    study: options.StudyPath,
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The folder to write.")] = Path(
        "winner"
    ),
    trial: Annotated[int | None, Option(metavar="N", help="This trial, in place of the winner.")] = None,
    force: options.Force = False,
    maximize: options.Maximize = None,
    min_fps: options.MinFps = None,
    min_snr: options.MinSnr = None,
    min_agreement: options.MinAgreement = None,
) -> None:
    """Write the winner: its script, HEF, model and a script that rebuilds it."""
    flags = dict(locals())
    from autotune.exporter.folder import export_trial
    from autotune.study.ranking import read_ranking

    printing.say(export_trial(*read_ranking(study, flags), output.expanduser(), trial=trial, force=force))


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
