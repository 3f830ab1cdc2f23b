from typing import TYPE_CHECKING, Annotated

from typer import Option

from autotune.cli import options, printing
from autotune.config.flags import Flags
from autotune.errors import AutotuneError

if TYPE_CHECKING:
    from autotune.study.comparison import Comparison
    from autotune.study.ranking import Ranking
    from autotune.study.reader import Study


def print_ranking(study: "Study", ranking: "Ranking") -> None:
    from autotune.render import summary, terminal_table, wording

    printing.say([f"Goal: {wording.goal(ranking.goal)}.", ""])
    if ranking.rows:
        printing.say([*terminal_table.ranking_lines(study, ranking, printing.width()), ""], wrap=False)
    printing.say([*summary.answer_lines(study, ranking), *summary.caveats(study, ranking)])


def print_comparison(comparison: "Comparison", *, only_best: bool = False) -> None:
    from autotune.render import comparison as words

    printing.say(["", f"== {comparison.arch}", words.heading(comparison), ""])
    if lines := words.table_lines(comparison, printing.width(), only_best=only_best):
        printing.say([*lines, ""], wrap=False)
    printing.say([*words.answer_lines(comparison), *words.caveats(comparison)])


def rank(
    study: options.StudyOrBatch,
    as_json: options.AsJson = False,
    as_csv: Annotated[bool, Option("--csv", help="Print only CSV.")] = False,
    arch: options.Archs = None,
    maximize: options.Maximize = None,
    min_fps: options.MinFps = None,
    min_snr: options.MinSnr = None,
    min_agreement: options.MinAgreement = None,
    min_accuracy_kept: options.MinKept = None,
) -> None:
    """List the trials, best first. Goal flags re-rank without compiling.

    In a batch, --arch picks the chips.
    """
    from autotune.render import table
    from autotune.study.comparison import is_batch, read_comparisons

    if as_json and as_csv:
        raise AutotuneError("Choose one of --json and --csv.")
    comparisons = read_comparisons(
        study,
        Flags.of(locals()),
    )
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
