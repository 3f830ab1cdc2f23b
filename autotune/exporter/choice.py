"""Exporting from one study, or from the best study of a batch."""

from __future__ import annotations

from pathlib import Path

from autotune.config.options import Options
from autotune.errors import AutotuneError, NoWinner
from autotune.exporter.trial import export_trial
from autotune.render import comparison as words
from autotune.study.comparison import Comparison, Contestant, is_batch, read_comparisons


def export_from(source: Path, folder: Path, options: Options) -> list[str]:
    """Export `trial`, or else the winner, and return what the user should know."""
    comparisons = read_comparisons(source, options.flags)
    model, lines = comparisons[0].models[0], []
    if is_batch(source):
        model = _best(source, comparisons, options.trial)
        lines = [*words.answer_lines(comparisons[0]), *words.caveats(comparisons[0])]
    own = export_trial(model.study, model.ranking, folder, options)
    return [*(line for line in lines if line not in own), *own]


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
