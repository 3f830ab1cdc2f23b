"""Several models on one chip in words: the table, the best one, and what does not compare."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from autotune.builder.compilers.registry import COMPILERS
from autotune.builder.config.schema import DEFAULT_MINIMUM
from autotune.output.text import commands, on_chip, summary, terminal_table, wording
from autotune.output.text.table import number, share
from autotune.output.text.terminal_table import Columns
from autotune.runtime.tasks.registry import class_count
from autotune.search.results.comparison import Comparison, Contestant, Row, differences
from autotune.search.results.goal import minimums

RankedRows = Sequence[tuple[int | None, Row]]
NO_DEFAULT_MINIMUM = (
    "The default minimum on the accuracy kept does not apply: the metric's own value decides."
)


def heading(comparison: Comparison) -> str:
    goals = {model.name: wording.goal(model.ranking.goal) for model in comparison.models}
    if listed := differences(goals):
        return f"The goals differ, and each trial is judged by its own. {listed}."
    return f"Goal: {next(iter(goals.values()))}."


def metric(comparison: Comparison) -> str | None:
    """Its name, if accuracy compares."""
    accuracy = comparison.models[0].study.spec.accuracy
    return accuracy.metric if accuracy and not comparison.why_accuracy_differs else None


def _is_scaled(comparison: Comparison) -> bool:
    scores = (row.trial.result.score.accuracy for row in comparison.built)
    return bool(metric(comparison)) and any(each and each.samples != comparison.samples for each in scores)


def columns(comparison: Comparison, ranked: RankedRows) -> Columns:
    rows = [row for _, row in ranked]
    results, name = [row.trial.result for row in rows], metric(comparison)
    scores = [result.score.accuracy for result in results]
    found = [
        ("#", [str(place) for place, _ in ranked]),
        ("model", [row.model.name for row in rows]),
        ("trial", [str(result.trial) for result in results]),
        ("goal", ["meets" if row.trial.meets_goal else "misses" for row in rows]),
        ("resolution", [result.resolution for result in results]),
        ("FPS", [wording.fps_figure(row.trial) for row in rows]),
        ("from", [terminal_table.SOURCE_MARKS[wording.fps_basis(row.trial)] for row in rows]),
    ]
    if any(each and each.metrics for each in scores):
        own = [next(iter(each.metrics.values()))[0] if each and each.metrics else None for each in scores]
        found.append((name or "own metric", [number(value, 3) for value in own]))
    if _is_scaled(comparison):
        scaled = [comparison.value(row.model, row.trial.result.score.accuracy) for row in rows]
        found.append(("samples", [number(each.samples if each else None, 0) for each in scores]))
        found.append(("scaled", [number(value, 3) for value in scaled]))
    if name:
        found.append(("float", [number(comparison.in_float(row.model), 3) for row in rows]))
    if any(scores):
        found.append(("kept", [share(result.score.accuracy_kept) for result in results]))
    if not all(scores):
        found.append(("agree", [share(result.score.agreement) for result in results]))
    return found


def legend(comparison: Comparison) -> str:
    cells = dict(columns(comparison, comparison.ranked[: len(comparison.built)]))
    marks = terminal_table.SOURCE_MARKS
    parts = [f"{marks[key]}: {name}" for key, name in wording.SOURCES.items() if marks[key] in cells["from"]]
    meanings = {
        "scaled": f"the metric as on {comparison.samples} samples, by the float model's value on both sets",
        "float": "the metric of its float model, at the native resolution",
        "kept": "the share of its own float model's accuracy",
        "agree": "agreement with its own float model",
    }
    parts += [f"{name}: {meaning}" for name, meaning in meanings.items() if name in cells]
    return "; ".join([*parts, "resolution is height x width"]) + "."


def table_lines(comparison: Comparison, width: int, *, only_best: bool = False) -> list[str]:
    """The trials that built, or each model's best. A name is never cut short, however narrow the terminal."""
    ranked = comparison.ranked[: len(comparison.built)]
    ranked = [(place, row) for place, row in ranked if row.trial.rank == 1 or not only_best]
    if not ranked:
        return []
    table = columns(comparison, ranked)
    needed = sum(2 * max(map(len, [name, *cells])) + 1 for name, cells in table)
    return [*terminal_table.table_lines(table, needed), *textwrap.wrap(legend(comparison), width)]


def answer_lines(comparison: Comparison) -> list[str]:
    winner, arch = comparison.winner, comparison.arch
    if not any(model.ranking.rows for model in comparison.models):
        return [f"No trial on {arch} has finished yet."]
    if comparison.maximize is None:
        fix = "" if comparison.why_accuracy_differs else " Give them one goal with --maximize."
        return [f"The models on {arch} have no common order, so each is listed by itself.{fix}"]
    if winner is None:
        return [f"Nothing on {arch} meets the goal. `autotune rank` on one study says what came closest."]
    is_blind = len(comparison.models) > 1 and comparison.why_accuracy_differs
    lines = [f"{'Fastest' if is_blind else 'Best'} on {arch}: {_described(comparison, winner)}."]
    others = (row for row in comparison.built if row.trial.meets_goal and row.model is not winner.model)
    if second := next(others, None):
        lines.append(f"Next model: {_described(comparison, second)}.")
        if comparison.maximize == "accuracy" and _overlap(comparison, winner, second):
            lines.append("Their 90% intervals overlap, so more validation data could change the order.")
    return lines


def _described(comparison: Comparison, row: Row) -> str:
    result = row.trial.result
    accuracy = wording.kept(row.trial)
    if metric(comparison) and result.score.accuracy and result.score.accuracy.metrics:
        name, (value, _) = next(iter(result.score.accuracy.metrics.items()))
        accuracy = f"{name} {value:.3f} on {result.score.accuracy.samples} samples"
    name = f"{row.model.name} at {result.resolution}, trial {result.trial}"
    return f"{name}: {wording.speed(row.trial)}, {accuracy}"


def _overlap(comparison: Comparison, better: Row, worse: Row) -> bool:
    high, low = (comparison.interval(row.model, row.trial.result.score.accuracy) for row in (better, worse))
    return bool(high and low and high[0] <= low[1])


def caveats(comparison: Comparison) -> list[str]:
    models = comparison.models
    lines = [*_of_accuracy(comparison)] if len(models) > 1 else []
    lines += _of_speed(comparison)
    if comparison.never_started:
        lines.append(never_started(comparison.never_started))
    for model in models:
        failed = len(model.ranking.rows) - len(model.ranking.built)
        if not model.ranking.built:
            lines.append(f"{model.name} has no trial that built{f', of {failed}' if failed else ' yet'}.")
        if on_chip.is_winner_in_doubt(model.study, model.ranking):
            lines.append(f"{model.name}: its best trial was not checked on the chip, and may be wrong there.")
        if summary.is_cut_short(model.study):
            lines.append(f"{model.name}: {model.study.why_stopped or 'Its search has not ended.'}")
    return lines


def doubts(comparison: Comparison) -> list[str]:
    """Only what would mislead if it were left out. `rank` has the rest."""
    why, models = comparison.why_accuracy_differs, comparison.models
    lines = [f"Accuracy does not compare across these models: {why}"] if why and len(models) > 1 else []
    if unbuilt := [model.name for model in models if not model.ranking.built]:
        lines.append(f"Nothing was built for {', '.join(unbuilt)}.")
    if (winner := comparison.winner) and on_chip.is_winner_in_doubt(winner.model.study, winner.model.ranking):
        lines.append("It was not checked on the chip, and may be wrong there.")
    return lines


def never_started(members: str) -> str:
    return f"These never started, and need `autotune run`: {members}"


def _of_accuracy(comparison: Comparison) -> Iterator[str]:
    models = comparison.models
    if comparison.why_accuracy_differs:
        yield f"Accuracy does not compare across these models: {comparison.why_accuracy_differs}"
        return
    if listed := differences(
        {model.name: str(class_count(model.study.spec.task) or "?") for model in models}
    ):
        yield (
            f"The numbers of classes differ ({listed}). Only the labels' classes count, and a model scores 0 "
            "on one that it lacks."
        )
    if (winner := comparison.winner) and comparison.maximize == "accuracy":
        best = comparison.value(winner.model, winner.trial.result.score.accuracy) or 0
        for model in models:
            in_float, trials = comparison.in_float(model) or 0, model.ranking.built
            if model is not winner.model and in_float > best and trials and trials[0].meets_goal:
                yield f"{model.name} has {in_float:.3f} in float, so more trials may let it win."
    if freed := [model for model in models if _lost_its_default(model)]:
        yield NO_DEFAULT_MINIMUM
        kept = comparison.winner.trial.result.score.accuracy_kept if comparison.winner else None
        if kept is not None and kept < DEFAULT_MINIMUM:
            yield (
                f"The best trial keeps only {share(kept)} of its float model's accuracy. "
                "To set a limit, pass --min-accuracy-kept."
            )
        if names := [model.name for model in freed if _searched_with_default(model)]:
            yield (
                f"The search of {', '.join(names)} had that minimum, and skipped what missed it. "
                "To try those too, resume the batch with --maximize accuracy."
            )


def _lost_its_default(model: Contestant) -> bool:
    return bool(model.study.spec.default_minimum) and not minimums(model.ranking.goal)


def _searched_with_default(model: Contestant) -> bool:
    has_skipped = any(row.failure and row.failure.kind == "below_floor" for row in model.ranking.rows)
    return has_skipped and model.study.spec.goal.min_accuracy_kept is not None


def _of_speed(comparison: Comparison) -> Iterator[str]:
    models, arch = comparison.models, comparison.arch
    sources = {row.trial.fps_source for row in comparison.built}
    setups = {model.name: model.study.measurements[-1] for model in models if model.study.measurements}
    if "preview" in sources:
        yield summary.PREVIEW_NOTE
    if len(sources - {None}) > 1:
        yield "An estimate is never ranked above a measurement, nor a rough estimate above the compiler's."
    if listed := differences({name: f"{m.host} at batch size {m.batch_size}" for name, m in setups.items()}):
        yield f"The FPS were measured in different ways ({listed}). Run `autotune measure` on the batch."
    if names := [model.name for model in models if model.on_other_chip]:
        yield f"The measurements of {', '.join(names)} are left out where the device was no {arch}."
    has_hefs = any(COMPILERS[model.study.spec.compiler].makes_hef and model.ranking.built for model in models)
    if has_hefs and "device" not in sources:
        yield f"No {arch} measured these HEFs, so the order is provisional: it rests on estimates."
    elif names := [model.name for model in models if model.ranking.unmeasured_rivals]:
        yield f"The order is provisional: unmeasured HEFs of {', '.join(names)} could still win."


def export_lines(comparison: Comparison, folder: Path | None, *, name_chip: bool) -> list[str]:
    """The command that exports the winner. Without a folder, it names the winner's study."""
    if (winner := comparison.winner) is None:
        return []
    study, goal = winner.model.study, winner.model.ranking.goal
    output = f"winner-{comparison.arch}" if name_chip else "winner"
    flags = [commands.goal_flags(model.study, model.ranking.goal) for model in comparison.models]
    if folder is None or any(each != flags[0] for each in flags):
        return ["To get its files:", commands.export(study, goal, output)]
    chip = ["--arch", comparison.arch] if name_chip else []
    return [
        "To get its files:",
        commands.line("export", commands.as_argument(folder), *chip, "-o", output, *flags[0]),
    ]
