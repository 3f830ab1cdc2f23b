"""What the user's program gets from a HEF, and what holds it back."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from autotune.hailo.device.meter import BatchSpeed
from autotune.output.text import commands, wording
from autotune.runtime.benchmark import ADVICE, slowest_step
from autotune.search.results.ranking import RankedTrial, Ranking
from autotune.search.study.reader import Study

_WORTH_A_BATCH = 1.1


def by_batch_line(by_batch: Sequence[BatchSpeed]) -> str:
    each = (
        f"{one.batch_size}: {one.fps:.1f} FPS" + (f", {one.latency_ms:.1f} ms" if one.latency_ms else "")
        for one in by_batch
    )
    return f"By batch size: {'; '.join(each)}."


def profile_lines(study: Study, ranking: Ranking, winner: RankedTrial) -> Iterator[str]:
    if not (profile := winner.profile):
        return
    if profile.against and study.spec.against:
        (ours, theirs), name = profile.against, Path(study.spec.against.origin).name
        yield f"{ours / theirs:.2f}x the {theirs:.1f} FPS of your {name}, measured in turns with it."
    if profile.by_batch:
        yield by_batch_line(profile.by_batch)
        is_slower = max(each.fps for each in profile.by_batch) > _WORTH_A_BATCH * (winner.fps or 0)
        if is_slower and study.settings.device.batch_size != "auto":
            yield "To rank each HEF at its best batch size:"
            yield commands.command("measure", study, "--batch-size", "auto")
    if not (app := winner.app):
        yield from [f"It was not timed in a program. {profile.problem}"] * bool(profile.problem)
        return
    yield (
        f"In a program, with frames of {study.settings.device.frame}: {app.fps:.1f} FPS, and "
        f"{app.latency_ms:.1f} ms for one frame. The {app.bottleneck} is the limit."
    )
    if app.bottleneck == "host":
        yield ADVICE[slowest_step(app.model_dump())]
    if other := ranking.as_fast_in_a_program:
        yield f"Trial {other.result.trial} is as fast in a program, and has {wording.accuracy(other)}."
