"""The demo's end: it uses the winner, and retells the study in a few lines."""

from __future__ import annotations

import json
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from autotune.compilers.registry import COMPILERS
from autotune.config.options import Options
from autotune.demo.inputs import PHOTOS, WHOLE_PHOTO
from autotune.errors import AutotuneError
from autotune.exporter.runnable import SCRIPT
from autotune.exporter.trial import export_trial
from autotune.render import commands, remedies, wording
from autotune.render.lines import Command
from autotune.study.ranking import RankedTrial, Ranking
from autotune.study.reader import Study
from autotune.values import rounded_down

_CLASSES_SHOWN = 3


def hand_over(study: Study, ranking: Ranking, folder: Path) -> Iterator[str]:
    """Export the winner into the demo's folder, and run the export on a photo."""
    export = folder / "winner"
    yield "The demo now exports the winner, and runs its float model on a photo:"
    yield commands.export(study, ranking.goal, str(export))
    export_trial(study, ranking, export, Options())
    arguments = [str(export / SCRIPT), "--cpu", str(folder / WHOLE_PHOTO)]
    yield Command(f"  python3 {shlex.join(arguments)}")
    ran = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if ran.returncode:
        raise AutotuneError(f"{arguments[0]} failed: {ran.stderr.strip()}")
    best = json.loads(ran.stdout)[:_CLASSES_SHOWN]
    yield "It answers: " + ", ".join(f"{each['label']} {each['score']:.0%}" for each in best)


def story(study: Study, ranking: Ranking) -> list[str]:
    events = [*_first_guess(ranking), *_ruled_out(study, ranking), *_win(study, ranking)]
    return [
        f"The goal was {wording.goal(ranking.goal)}.",
        *(f"- {event}" for event in events),
        "How far to trust it:",
        *(f"- {limit}" for limit in _limits(study, ranking)),
    ]


def _limits(study: Study, ranking: Ranking) -> Iterator[str]:
    yield f"The accuracy is an estimate, from the top class on crops of only {len(PHOTOS)} photos."
    if ranking.winner and (agreement := ranking.winner.score.agreement) is not None:
        yield f"Over all scores, the winner's agreement with the float model is {rounded_down(agreement, 3)}."
    if not COMPILERS[study.spec.compiler].makes_hef:
        yield "autotune's own quantizer rounded the model. Hailo's may lose more or less."
        yield (
            "No HEF was built. The FPS is a rough estimate, which jumps when 4-bit weights "
            "make a model small enough for one context."
        )


def _kept(row: RankedTrial) -> str:
    kept = row.score.main_accuracy
    return "has no score" if kept is None else f"keeps {rounded_down(kept, 3)} of the accuracy"


def _first_guess(ranking: Ranking) -> Iterator[str]:
    if baseline := ranking.baseline:
        verdict = "That meets the goal." if baseline.meets_goal else "That misses the goal."
        yield f"With the default script, the model {_kept(baseline)}. {verdict}"
    for before, after in remedies.steps(ranking):
        if before.accuracy_misses and after.meets_goal:
            yield (
                f"Trial {after.result.trial} won back what rounding had lost, with "
                f"{remedies.change(before, after)}. It {_kept(after)}."
            )
            break


def _ruled_out(study: Study, ranking: Ranking) -> Iterator[str]:
    """The faster guesses that lose the answers: each size, and the worst of the others."""
    for row in ranking.rows:
        if row.result.role == "screen" and row.failure:
            yield f"Ruled out without a build. {row.failure.summary}"
    missed = [row for row in ranking.rows if row.result.role == "search" and row.accuracy_misses]
    if worst := min(missed, key=lambda row: row.score.main_accuracy or 0, default=None):
        yield f"Ruled out: trial {worst.result.trial} ({_knobs(study, worst)}) {_kept(worst)}."


def _win(study: Study, ranking: Ranking) -> Iterator[str]:
    if winner := ranking.winner:
        ratio = None if winner is ranking.baseline else wording.gain(winner, ranking.baseline)
        gain = f", {ratio:.2f}x the default script's" if ratio else ""
        yield (
            f"Trial {winner.result.trial} wins ({_knobs(study, winner)}). It {_kept(winner)}, "
            f"at {wording.speed(winner)}{gain}."
        )


def _knobs(study: Study, row: RankedTrial) -> str:
    return wording.variant(study.spec, {knob: row.result.params[knob] for knob in study.spec.space})
