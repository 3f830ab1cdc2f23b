"""The HTML reports of a study and of a batch. Each is one file that works offline."""

import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from autotune.builder.config.schema import Goal
from autotune.errors import AutotuneError
from autotune.files import write_text
from autotune.output.report import charts
from autotune.output.report.effects import effects
from autotune.output.report.photos import comparisons, has_drawings
from autotune.output.text import advice, closing, commands, remedies, summary, table, wording
from autotune.output.text import comparison as words
from autotune.output.text.lines import Command
from autotune.search.results.comparison import Comparison, Contestant
from autotune.search.results.goal import minimums
from autotune.search.results.ranking import Ranking, rank
from autotune.search.study.reader import DEFAULT_FILE, Study
from autotune.values import format_seconds

REPORT_FILE = "report.html"
_SIGNATURE = ": autotune report"  # ends the title of every report, also of those from earlier releases


def report_path(study: Study) -> Path:
    name = REPORT_FILE if study.path.name == DEFAULT_FILE else f"{study.path.stem}.{REPORT_FILE}"
    return own_name(study.path.with_name(name))


def own_name(path: Path) -> Path:
    """The path, unless a file of the user's is there."""
    while os.path.lexists(path) and not _is_report(path):
        path = path.with_name(f"autotune-{path.name}")
    return path


def _is_report(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return f"{_SIGNATURE}</title>".encode() in file.read(4096)
    return False


def photo_note(study: Study) -> str:
    return " (it holds some of your photos)" if has_drawings(study.spec) else ""


def write_report(study: Study, path: Path | None = None, goal: Goal | None = None) -> Path:
    return write_page(path or report_path(study), _render(study, rank(study, goal)))


def write_page(path: Path, page: str) -> Path:
    if os.path.lexists(path) and not _is_report(path):
        raise AutotuneError(f"{path} exists and is no report of autotune's. Name another file with -o.")
    path.absolute().parent.mkdir(parents=True, exist_ok=True)
    write_text(path, page)
    return path


def template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.globals.update(
        signature=_SIGNATURE,
        wording=wording,
        remedies=remedies,
        closing=closing,
        commands=commands,
        figure=table.number,
        share=table.share,
        duration=format_seconds,
        is_command=lambda line: isinstance(line, Command),
    )
    return environment.get_template(name)


def _render(study: Study, ranking: Ranking) -> str:
    winner = ranking.winner
    featured = winner or advice.closest(ranking)
    runs = [run for result in study.trials.values() for run in result.stages]
    ruled_out = study.stop_reason.ruled_out if study.stop_reason else []
    return template("report.html.j2").render(
        study=study,
        spec=study.spec,
        ranking=ranking,
        answer=summary.answer_lines(study, ranking),
        caveats=summary.caveats(study, ranking),
        on_chip=[row.result.trial for row in ranking.built if row.chip and row.chip.score],
        diff=summary.script_diff(study, ranking, winner) if winner else [],
        chart=_chart(study, ranking),
        timeline=charts.timeline(study),
        causes=[each for each in advice.causes(ranking) if not (ruled_out and each.is_screen(study))],
        ruled_out=ruled_out,
        effects=effects(study, ranking),
        featured=featured,
        photos=comparisons(study, featured.result) if featured else [],
        worked=sum(run.seconds for run in runs if not run.cached),
        cache_saved=sum(run.seconds for run in runs if run.cached),
        watchdog_saved=sum(row.failure.seconds_saved for row in ranking.rows if row.failure),
    )


def _chart(study: Study, ranking: Ranking) -> charts.Scatter | None:
    goal, accuracy = ranking.goal, study.spec.accuracy
    metric, title = "agreement", "agreement with the float model"
    if accuracy and (goal.min_accuracy_kept is not None or goal.min_agreement is None):
        metric = "accuracy_kept"
        title = f"share of {accuracy.metric} kept{', estimated' if accuracy.basis == 'estimate' else ''}"
    return charts.trade_off(study, ranking, metric, title, minimums(goal).get(metric))


def write_batch_report(folder: Path, comparisons: list[Comparison], path: Path | None = None) -> Path:
    path = path or own_name(folder / REPORT_FILE)
    figures = {each.arch: figure for each in comparisons if (figure := charts.of_models(each))}

    def link(model: Contestant) -> str | None:
        own = report_path(model.study)
        relative = os.path.relpath(os.path.realpath(own), os.path.realpath(path.absolute().parent))
        return quote(os.fsencode(relative)) if own.exists() else None

    page = template("batch.html.j2").render(
        folder=folder,
        comparisons=comparisons,
        words=words,
        link=link,
        figures=figures,
    )
    return write_page(path, page)
