"""Commands for the user to copy."""

import shlex
from pathlib import Path

from autotune.builder.config.flags import flag_for
from autotune.builder.config.schema import ACCURACY_MINIMUMS, Goal
from autotune.output.text.lines import Command
from autotune.search.study.reader import Study

_MORE_HOURS = 4


def line(*words: object) -> Command:
    return Command(f"  autotune {shlex.join(map(str, words))}")


def command(name: str, study: Study, *words: object) -> str:
    return line(name, as_argument(study.path), *words)


def as_argument(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)


def goal_flags(study: Study, goal: Goal) -> list[str]:
    """What turns the study's own goal into this one."""
    flags = []
    # A stated minimum removes the default one, so that must be stated too.
    restated = any(getattr(goal, key) != getattr(study.spec.goal, key) for key in ACCURACY_MINIMUMS)
    for name, value in goal:
        if (flag := flag_for(("goal", name))) and (
            value != getattr(study.spec.goal, name) or (restated and name == study.spec.default_minimum)
        ):
            flags.append(f"{flag}={'none' if value is None else str(value).removesuffix('.0')}")
    return flags


def measure(study: Study, *words: object) -> str:
    return command("measure", study, "--device", study.settings.device.host or "USER@HOST", *words)


def export(study: Study, goal: Goal, folder: str = "winner") -> str:
    return command("export", study, *["-o", folder] * (folder != "winner"), *goal_flags(study, goal))


def resume(study: Study, *words: object) -> str:
    needed = study.stop_reason.flags_needed if study.stop_reason else []
    return command("resume", study, *more_budget(study), *needed, *words)


def more_budget(study: Study) -> list[str]:
    """Flags that add to whatever is used up, so that a resumed search does not end again at once."""
    settings, reason = study.settings, study.stop_reason.code if study.stop_reason else None
    words: list[object] = []
    if reason == "trials":
        words += [
            "--trials",
            2 * max(settings.budget.trials or 1, sum(r.counted for r in study.trials.values())),
        ]
    # A time of day has passed by the time that a finished search is read.
    needs_time = reason == "trials" and (settings.until or settings.seconds_left() < 3600)
    limits = study.stop_reason.limits_needed if study.stop_reason else {}
    hours_needed = sum(limits.values())
    if reason == "time" or needs_time or settings.seconds_left() <= hours_needed * 3600:
        words += ["--hours", max(_MORE_HOURS, hours_needed)]
    for stage, hours in limits.items():
        words += ["--limit", f"{stage}={hours}h"]
    return list(map(str, words))
