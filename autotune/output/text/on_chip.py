"""What was checked on the chip, in words."""

from autotune.output.text import commands, wording
from autotune.search.results.goal import UNCHECKED, Verdict
from autotune.search.results.ranking import RankedTrial, Ranking
from autotune.search.study.reader import Study

EMULATED = "Accuracy was emulated, not checked on the chip."


def checked(row: Verdict) -> str:
    return row.chip.outcome if row.chip else EMULATED


def mismatched(ranking: Ranking) -> list[RankedTrial]:
    return [row for row in ranking.rows if row.chip_check == "failed"]


def unchecked(ranking: Ranking) -> list[RankedTrial]:
    """The contenders that lost because their check could not tell."""
    return [row for row in ranking.built if UNCHECKED in row.misses]


def is_winner_in_doubt(study: Study, ranking: Ranking) -> bool:
    """Whether the winner has yet to reach a chip that was named, or that got another HEF wrong."""
    winner = ranking.winner
    if winner is None or winner.result.hef is None or winner.chip_check:
        return False
    return bool(mismatched(ranking) or (study.settings.device.host and not winner.is_checked))


def lacking_a_check(study: Study, ranking: Ranking) -> list[RankedTrial]:
    """The contenders whose check could not run on the study's device. They have not passed it."""
    if not study.settings.device.host:
        return []
    contenders = [row for row in ranking.built if row.misses == [UNCHECKED] and row.chip]
    if ranking.winner and ranking.winner.result.hef:
        contenders.append(ranking.winner)
    return [row for row in contenders if not row.is_checked]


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
    lines += [
        f"Trial {row.result.trial} cannot win (unverified). {checked(row)}" for row in unchecked(ranking)
    ]
    lines += untried_repair(study, ranking)
    if check := ranking.winner.chip:
        lines.append(f"Trial {check.trial}: {check.outcome}")
    elif is_winner_in_doubt(study, ranking):
        lines += [
            "The winner was not checked on the chip, and may be wrong there too. To check it:",
            commands.measure(study),
        ]
    elif study.measurements:
        lines.append("The winner's accuracy was emulated, not checked on the chip.")
    if check and lacking_a_check(study, ranking):
        lines += ["A check that could not run has not passed. To run it:", commands.measure(study)]
    return lines


def untried_repair(study: Study, ranking: Ranking) -> list[str]:
    """Name the repair for a mismatch that the search ended too early to try."""
    tried = {repair for row in ranking.rows if row.status != "interrupted" for repair in row.result.repairs}
    return [
        line
        for repair in study.spec.chip_repairs
        if repair not in tried and mismatched(ranking)
        for line in (
            f"The repair {repair} is not yet tried: {wording.REASONS[repair]}. To try it:",
            commands.resume(study),
        )
    ]


def all_mismatch(study: Study, ranking: Ranking) -> list[str]:
    """What to say if no HEF that was compared matches the emulator."""
    rows = mismatched(ranking)
    if not rows or any(row.chip_check == "passed" for row in ranking.rows):
        return []
    first = max(rows, key=lambda row: row.result.estimated_fps or 0).result.trial
    rows += unchecked(ranking)
    return [
        "No trial meets the goal: every HEF that was checked on the chip differs from the emulator. "
        "So the fault may be in the graph, or in autotune's own check.",
        f"Unverified: {wording.trials(row.result.trial for row in rows)}.",
        *(f"  Trial {row.result.trial}: {checked(row)}" for row in rows),
        *untried_repair(study, ranking),
        "Next step: read the known causes. Or export an unverified HEF, and check it yourself:",
        commands.command("show", study, first),
        commands.command("export", study, "-o", "unverified", "--trial", first),
    ]
