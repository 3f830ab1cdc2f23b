"""Exporting one trial: of a study, or of the best study of a batch."""

from dataclasses import replace
from pathlib import Path

from autotune import values
from autotune.builder.config.flags import Options
from autotune.builder.config.schema import DEFAULT_MINIMUM, Goal
from autotune.errors import AutotuneError, NoWinner
from autotune.hailo.alls.settings import has_nms
from autotune.hailo.alls.syntax import parse
from autotune.output.export.deployment import Build
from autotune.output.export.folder import write_export
from autotune.output.text import closing, commands, on_chip, table, wording
from autotune.output.text import comparison as words
from autotune.search.results.comparison import Comparison, Contestant, is_batch, read_comparisons
from autotune.search.results.goal import minimums
from autotune.search.results.ranking import RankedTrial, Ranking, rank
from autotune.search.study.reader import Study
from autotune.search.study.spec import FORMAT

_NOT_RESULTS = ("hef", "hefs", "model", "arch")  # the manifest has its own words for these


def export_from(source: Path, folder: Path, options: Options) -> list[str]:
    """Export `trial`, or else the winner, and return what the user should know."""
    comparisons = read_comparisons(source, options.flags)
    model, lines = comparisons[0].models[0], []
    if is_batch(source):
        model = _best(source, comparisons, options.trial)
        lines = [f"The best model is {model.name}.", *words.doubts(comparisons[0])[:1]]
    return [*lines, *export_trial(model.study, model.ranking, folder, options)]


def export_plain(study: Study, trial: int, folder: Path) -> None:
    study = replace(study, spec=study.spec.model_copy(update={"program": None}))
    export_trial(study, rank(study, marks_front=False), folder, Options(trial=trial))


def _best(batch: Path, comparisons: list[Comparison], trial: int | None) -> Contestant:
    studies = ", ".join(str(model.study.path.parent) for each in comparisons for model in each.models)
    if trial is not None:
        raise AutotuneError(
            f"Each study of {batch} numbers its own trials. With --trial, name one of: {studies}."
        )
    comparison, *others = comparisons
    if others:
        choices = " or ".join(f"--arch {each.arch}" for each in comparisons)
        raise AutotuneError(f"{batch} has a winner for each chip, and an export is for one. Pass {choices}.")
    lines = [*words.answer_lines(comparison), *words.caveats(comparison)]
    if comparison.maximize is None:
        raise AutotuneError("\n".join([*lines, f"To export, name one of: {studies}."]))
    if comparison.winner is None:
        raise NoWinner(*lines)
    return comparison.winner.model


def export_trial(study: Study, ranking: Ranking, folder: Path, options: Options) -> list[str]:
    """Export `trial`, or else the winner, and return what the user should know."""
    row = _chosen(study, ranking, options.trial)
    results = {key: value for key, value in table.json_row(study, row).items() if key not in _NOT_RESULTS}
    is_provisional = bool(ranking.unmeasured_rivals) or on_chip.is_winner_in_doubt(study, ranking)
    results |= {"winner": row is ranking.winner, "provisional": is_provisional}
    title, recipe = f"Trial {row.result.trial} of {study.spec.name}", row.result.recipe
    assert recipe
    lines = write_export(
        Build(title, study.spec, study.files, recipe, _goal_to_rebuild(study, ranking, row), row, results),
        folder,
        options,
    )
    if row is ranking.winner:
        heading = closing.verdict(study, ranking, row)
        if ranking.passed_over and study.stored_format < FORMAT:
            heading += f" An earlier release named trial {ranking.passed_over.result.trial}."
    else:
        misses = row.failure.summary if row.failure else " and ".join(row.misses) + "." * bool(row.misses)
        heading = f"Trial {row.result.trial} is not the winner{': ' + misses if misses else '.'}"
        if ranking.winner and row.doubt > ranking.winner.doubt:
            heading += f" Trial {ranking.winner.result.trial} is surer to meet the minimum."
    figures = [] if row.failure else closing.figures(study.spec, ranking.goal, row)
    if row.result.hef and not row.chip_check:
        figures.append(on_chip.checked(row))
    if study.stop_reason is None:
        figures.append("The search has not ended, so this may change.")
    if options.flags.program == "frigate" and study.spec.inputs[0].fit != "square":
        lines += _square_for_frigate(study, ranking, row)
    return [heading, *figures, *lines]


def _goal_to_rebuild(study: Study, ranking: Ranking, row: RankedTrial) -> Goal:
    """Where a batch lifted the default minimum, `autotune build` still needs one that can fail."""
    goal, kept = ranking.goal, row.score.accuracy_kept
    if kept and study.spec.default_minimum and not minimums(goal):
        return goal.model_copy(update={"min_accuracy_kept": round(DEFAULT_MINIMUM * min(kept, 1), 3)})
    return goal


def _chosen(study: Study, ranking: Ranking, trial: int | None) -> RankedTrial:
    if trial is None:
        if ranking.winner:
            return ranking.winner
        lines = closing.closing_lines(study, ranking)
        if ranking.built:
            lines.append("To export a trial that built although it misses the goal, name it with --trial.")
        raise NoWinner(*lines)
    result, row = study.trial(trial), ranking.row(trial)
    if row is None or result.status != "ok":
        raise AutotuneError(
            f"Trial {trial} did not build ({result.status}), so there is nothing to export. `autotune "
            "rank` lists those that did."
        )
    return row


def _square_for_frigate(study: Study, ranking: Ranking, chosen: RankedTrial) -> list[str]:
    """Frigate stretches square regions to the model's size, which costs a rectangle accuracy."""

    def is_square(row: RankedTrial) -> bool:
        return len(set(values.size(row.result.resolution))) == 1

    if is_square(chosen):
        return []
    for row in ranking.built:
        if row.meets_goal and is_square(row) and has_nms(parse(row.result.script)):
            return [
                f"Trial {row.result.trial} is the best square one, at {wording.speed(row)}. To use it:",
                commands.command(
                    "export", study, "--trial", row.result.trial, "--for", "frigate", "-o", "square"
                ),
            ]
    return ["No square trial meets the goal. Search with square sizes only, as in --resolution 640,512,416."]
