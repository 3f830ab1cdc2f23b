from typing import TYPE_CHECKING, Annotated

from typer import Option

from autotune.cli import options, printing
from autotune.config.flags import Flags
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
    min_accuracy_kept: options.MinKept = None,
) -> None:
    """List the trials, best first. Goal flags re-rank without compiling."""
    from autotune.render import table
    from autotune.study.ranking import read_ranking

    if as_json and as_csv:
        raise AutotuneError("Choose one of --json and --csv.")
    found, ranking = read_ranking(
        study,
        Flags(
            maximize=maximize,
            min_fps=min_fps,
            min_snr=min_snr,
            min_agreement=min_agreement,
            min_accuracy_kept=min_accuracy_kept,
        ),
    )
    if as_json:
        printing.say_json([table.json_row(found, row) for row in ranking.rows])
    elif as_csv:
        printing.write_data(table.csv(found, ranking))
    else:
        print_ranking(found, ranking)
