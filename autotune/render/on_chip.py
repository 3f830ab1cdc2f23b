"""What was checked on the chip, in words."""

from __future__ import annotations

from autotune.render import commands, wording
from autotune.study.goal import Verdict, rounded_down
from autotune.study.ranking import RankedTrial, Ranking
from autotune.study.reader import Study
from autotune.study.state import ChipCheck

EMULATED = "Accuracy was emulated, not checked on the chip."


def outcome(check: ChipCheck) -> str:
    if check.mismatches:
        return check.summary
    if not check.frames:
        return f"Its answers were not checked on the chip: {check.obstacle}."
    passed = (
        f"On {check.host}, {check.frames} frames match the emulator, and one that was sent twice repeats."
    )
    if check.score is None:
        return f"{passed} Its accuracy is the emulator's{f': {check.obstacle}' if check.obstacle else ''}."
    accuracy, agreement = check.score.accuracy, rounded_down(check.score.agreement or 0, 3)
    value = wording.kept(accuracy) if accuracy else f"agreement {agreement}"
    return f"{passed} On the chip, {check.stops[-1]} samples give {value}."


def checked(row: Verdict) -> str:
    return outcome(row.chip) if row.chip else EMULATED


def mismatched(ranking: Ranking) -> list[RankedTrial]:
    return [row for row in ranking.rows if row.chip_check == "failed"]


def inaccurate(ranking: Ranking) -> list[RankedTrial]:
    return [row for row in ranking.built if row.chip and row.chip.score and row.accuracy_misses]


def caveats(study: Study, ranking: Ranking) -> list[str]:
    """Say which contenders the chip ruled out, and what is known of the winner."""
    lines = [
        f"Trial {row.result.trial} misses the goal on the chip: {' and '.join(row.accuracy_misses)}."
        for row in inaccurate(ranking)
    ]
    if ranking.winner is None:
        return lines
    for row in mismatched(ranking):
        lines.append(f"Trial {row.result.trial} cannot win (chip_mismatch). {checked(row)}")
    if check := ranking.winner.chip:
        lines.append(f"Trial {check.trial}: {outcome(check)}")
    elif study.measurements:
        lines.append("The winner's accuracy was emulated, not checked on the chip.")
    if check and not (check.score or check.obstacle):
        lines += ["To score it on the chip:", commands.measure(study)]
    return lines


def all_mismatch(study: Study, ranking: Ranking) -> list[str]:
    """What to say if no HEF that was compared matches the emulator."""
    rows = mismatched(ranking)
    if not rows or any(row.chip_check == "passed" for row in ranking.rows):
        return []
    first = max(rows, key=lambda row: row.result.estimated_fps or 0).result.trial
    return [
        "No trial meets the goal: every HEF that was checked on the chip differs from the emulator. "
        "So the fault may be in the graph, or in autotune's own check.",
        f"Unverified: {wording.trials(row.result.trial for row in rows)}.",
        *(f"  Trial {row.result.trial}: {checked(row)}" for row in rows),
        "Next step: read the known causes. Or export an unverified HEF, and check it yourself:",
        commands.command("show", study, first),
        commands.command("export", study, "-o", "unverified", "--trial", first),
    ]
