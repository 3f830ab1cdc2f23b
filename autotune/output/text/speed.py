"""What the user's program gets from a HEF, and what holds it back."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from autotune.hailo.device.meter import BatchSpeed
from autotune.output.text import commands, wording
from autotune.runtime.benchmark import ADVICE, slowest_step
from autotune.search.results.ranking import RankedTrial, Ranking
from autotune.search.study.reader import Study

CLEARLY_MORE = 1.1


def by_batch_line(by_batch: Sequence[BatchSpeed]) -> str:
    each = (
        f"{one.batch_size}: {one.fps:.1f} FPS" + (f", {one.latency_ms:.1f} ms" if one.latency_ms else "")
        for one in by_batch
    )
    return f"By batch size: {'; '.join(each)}."


def against_lines(study: Study, row: RankedTrial) -> Iterator[str]:
    if row.profile and row.profile.against and study.spec.against:
        (ours, theirs), name = row.profile.against, Path(study.spec.against.origin).name
        gain = f"{ours / theirs:.2f}x the {theirs:.1f} FPS of your {name}"
        yield f"Trial {row.result.trial} has {gain}, measured in turns with it."


def profile_lines(study: Study, ranking: Ranking, winner: RankedTrial) -> Iterator[str]:
    if not (profile := winner.profile):
        return
    yield from against_lines(study, winner)
    if profile.by_batch:
        yield by_batch_line(profile.by_batch)
        is_slower = max(each.fps for each in profile.by_batch) > CLEARLY_MORE * (winner.fps or 0)
        if is_slower and study.settings.device.batch_size != "auto":
            yield "To rank each HEF at its best batch size:"
            yield commands.command("measure", study, "--batch-size", "auto")
    if not (app := winner.app):
        yield from [f"It was not timed in a program. {profile.problem}"] * bool(profile.problem)
        return
    yield (
        f"In a program, with frames of {study.settings.device.frame}: {app.fps:.1f} FPS, and "
        f"{app.latency_ms:.1f} ms from a frame to its answer. The {app.bottleneck} is the limit."
    )
    if (rate := 1000 / app.ms.get("chip", math.inf)) and CLEARLY_MORE * rate < (winner.fps or 0):
        yield (
            f"Through HailoRT's Python binding, the chip gives {rate:.1f} FPS, less than with hailortcli. "
            "Sending each frame from Python costs time, and so does a part of the model on the host."
        )
    if app.bottleneck == "host":
        yield ADVICE[slowest_step(app.model_dump())]
    if other := ranking.as_fast_in_a_program:
        yield f"Trial {other.result.trial} is as fast in a program, and has {wording.accuracy(other)}."
