"""One build under a goal: its speed from many measurements, and the limits that it misses."""

import statistics
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from autotune.builder.compilers.registry import COMPILERS
from autotune.builder.config.flags import Flags
from autotune.builder.config.loader import override
from autotune.builder.config.schema import ACCURACY_MINIMUMS, DEFAULT_MINIMUM, Goal
from autotune.builder.result import BuildResult, ChipCheck
from autotune.builder.scoring.score import Score
from autotune.builder.spec import BuildSpec
from autotune.builder.stages.stage import Failure
from autotune.errors import AutotuneError
from autotune.hailo.device.hailortcli import SMALLER_CHIP
from autotune.hailo.device.meter import BatchSpeed, Meter, Reading
from autotune.hailo.diagnosis.explanation import LOW_SNR_DB
from autotune.search.study.spec import AppTiming, Measurement, Profile, StudySpec
from autotune.values import rounded_down

DRIFTED = "drifted"
CHANGED_PACE = "changed_pace"
RUNS = 3  # behind one value
_NOISE = 0.05  # of the FPS; a change within this, or within twice the first measurement's spread, is noise
_LATENCY = "latency_ms"
CHIP_MISMATCH = "chip_mismatch"
SAME_DOUBT = 0.005 + 1e-9
RowT = TypeVar("RowT", bound="Verdict")
UNCHECKED = "it could not be checked on the chip"
_METRICS = [(key.removeprefix("min_"), key) for key in ACCURACY_MINIMUMS]


@dataclass(frozen=True)
class Speed:
    fps: float | None
    spread: float  # between the slowest and the fastest run
    runs: int
    extras: dict[str, float]
    disturbances: list[str]  # codes that say why it may be wrong
    rejection: str | None
    latest: Measurement
    is_steady: bool  # within the final round


def speeds(measurements: Sequence[Measurement], setup: tuple[str, int] | None = None) -> dict[int, Speed]:
    """By trial, for one device and batch size: by default, those last used."""
    invalid = {number for measurement in measurements for number in measurement.invalidates}
    by_trial = defaultdict(list)
    for measurement in measurements:
        if measurement.setup == (setup or measurements[-1].setup) and measurement.purpose in (
            "first",
            "final",
        ):
            by_trial[measurement.trial].append(measurement)
    return {trial: _speed(own, invalid) for trial, own in by_trial.items()}


def _disturbances(measurement: Measurement, invalid: set[int]) -> list[str]:
    # A HEF for the smaller chip is slow in every trial alike, so the order stands.
    found = [code for code in measurement.disturbances if code != SMALLER_CHIP]
    return [*found, DRIFTED] if measurement.number in invalid else found


def _speed(own: list[Measurement], invalid: set[int]) -> Speed:
    ran = [m for m in own if m.fps]
    fair = [m for m in ran if not _disturbances(m, invalid)] or ran
    # The last interleaved round stands alone: its contenders all ran under the same conditions.
    finals = [m for m in fair if m.purpose == "final"][-RUNS:]
    used = finals if len(finals) > 1 else fair
    runs = [fps for m in used for fps in m.fps]
    disturbances = [code for m in used for code in _disturbances(m, invalid)]
    first = next((m.fps for m in reversed(fair) if m.purpose == "first"), [])
    in_a_final = bool(first) and used is finals
    if in_a_final and _differ([*runs, statistics.median(first)], first):
        disturbances.append(CHANGED_PACE)
    return Speed(
        fps=statistics.median(runs) if runs else None,
        spread=max(runs) - min(runs) if runs else 0,
        runs=len(runs),
        extras={name: value for m in ran for name, value in m.extras.items()},
        disturbances=list(dict.fromkeys(disturbances)),
        rejection=None if ran else own[-1].rejection,
        latest=own[-1],
        is_steady=not (in_a_final and _differ(runs, first)),
    )


def best_batch(by_batch: Sequence[BatchSpeed], goal: Goal) -> BatchSpeed | None:
    """The fastest within the latency limit. A larger batch must gain more than noise."""
    limit, best = goal.max_latency_ms, None
    for each in by_batch[:1] if goal.maximize == "latency" else by_batch:
        is_in_time = limit is None or (each.latency_ms is not None and each.latency_ms <= limit)
        if is_in_time and (best is None or each.fps > best.fps * (1 + _NOISE / 2)):
            best = each
    return best


def at_best_batch(speed: Speed, profile: Profile, goal: Goal) -> Speed:
    best = best_batch(profile.by_batch, goal)
    if best is None or best.batch_size == speed.latest.batch_size:
        return speed
    extras = {} if best.latency_ms is None else {_LATENCY: best.latency_ms}
    latest = speed.latest.model_copy(update={"batch_size": best.batch_size})
    return replace(speed, fps=best.fps, runs=1, extras=extras, latest=latest)


def _differ(runs: list[float], first: list[float]) -> bool:
    return max(runs) - min(runs) > max(_NOISE * max(runs), 2 * (max(first) - min(first)))


def measure_frame(
    meter: Meter, files: Path, built: BuildResult, stop: threading.Event, *, runs: int, extras: bool
) -> Reading:
    readings = [meter.measure(files / hef, stop, runs=runs, extras=extras) for hef in built.hefs]
    by_run = zip(*(reading.fps for reading in readings), strict=False)
    shared = [name for name in readings[0].extras if all(name in each.extras for each in readings)]
    figures = {name: max(each.extras[name] for each in readings) for name in shared}
    if _LATENCY in figures:
        pairs = zip(built.compiled, readings, strict=True)
        on_chip = sum(part.repeats * reading.extras[_LATENCY] for part, reading in pairs)
        figures[_LATENCY] = on_chip + 1000 * built.host_seconds
    return Reading(
        [built.frame_fps(fps) for fps in by_run],
        figures,
        list(dict.fromkeys(code for reading in readings for code in reading.disturbances)),
    )


@dataclass
class Verdict:
    result: BuildResult
    status: str
    failure: Failure | None
    fps: float | None = None
    fps_source: str | None = None
    speed: Speed | None = None
    accuracy_misses: list[str] = field(default_factory=list)
    misses: list[str] = field(default_factory=list)  # those of accuracy too
    chip: ChipCheck | None = None
    doubt: float = 0  # how far the interval reaches under a minimum that the value meets, if speed is the aim
    is_proven: bool | None = None  # None without a minimum on the accuracy kept
    profile: Profile | None = None

    @property
    def app(self) -> AppTiming | None:
        """Unless it was timed at another batch size than the one that is ranked."""
        app = self.profile and self.profile.app
        return app if app and self.speed and app.batch_size == self.speed.latest.batch_size else None

    def pace(self, aim: str | None) -> tuple[float | None, float | None]:
        """Higher is better. The first figure is the aim's own, where it has one, and then comes the FPS."""
        if aim == "app_fps" and self.app:
            return self.app.fps, self.fps
        return 1000 / self.latency_ms if aim == "latency" and self.latency_ms else None, self.fps

    @property
    def score(self) -> Score:
        """The chip's own where it has scored this build, but always with the emulator's SNR."""
        return self.result.score

    @property
    def chip_check(self) -> str | None:
        if self.chip is None or not self.chip.frames:
            return None
        return "failed" if self.chip.mismatches else "passed"

    @property
    def is_checked(self) -> bool:
        """Whether the chip has compared and scored it, as far as that is ever done for such a HEF."""
        return bool(self.chip and not self.chip.could_not_run and (self.chip.score or self.chip.obstacle))

    @property
    def meets_goal(self) -> bool:
        return self.status == "ok" and not self.misses

    @property
    def is_verified(self) -> bool:
        return self.result.score.agreement is not None

    @property
    def is_measured(self) -> bool:
        return self.fps_source == "device"

    @property
    def latency_ms(self) -> float | None:
        return self.speed.extras.get("latency_ms") if self.speed else None


def check_goal(
    spec: BuildSpec,
    goal: Goal,
    result: BuildResult,
    speed: Speed | None = None,
    chip: ChipCheck | None = None,
) -> Verdict:
    if speed and speed.rejection:
        return Verdict(
            result, "failed", Failure(stage="measure", kind="device_rejected", summary=speed.rejection)
        )
    if chip and (chip.hef_hashes != result.hef_hashes or result.status != "ok"):
        chip = None  # it was built again
    if chip and chip.mismatches:
        return Verdict(
            result, "failed", Failure(stage="measure", kind=CHIP_MISMATCH, summary=chip.summary), chip=chip
        )
    if chip and chip.score_files != spec.score_files:
        chip = chip.model_copy(update={"score": None})
    if chip and chip.score:
        on_chip = {key: getattr(chip.score, key) for key in ("source", "stops", "metrics", "accuracy")}
        result = result.model_copy(update={"score": result.score.model_copy(update=on_chip)})
    verdict, compiler = Verdict(result, result.status, result.failure, chip=chip), COMPILERS[spec.compiler]
    accuracy, minimum = result.score.accuracy, goal.min_accuracy_kept
    verdict.is_proven = None if minimum is None else bool(accuracy and accuracy.is_proven_at(minimum))
    if result.status != "ok":
        return verdict
    if speed:
        verdict.fps, verdict.fps_source, verdict.speed = speed.fps, "device", speed
    elif result.estimated_fps is not None:
        verdict.fps, verdict.fps_source = result.estimated_fps, compiler.fps_source
    verdict.accuracy_misses = accuracy_misses(goal, result.score)
    verdict.misses = [*verdict.accuracy_misses, *_miss("FPS", verdict.fps, goal.min_fps, is_minimum=True)]
    if compiler.makes_hef:
        verdict.misses += _miss("latency", verdict.latency_ms, goal.max_latency_ms, is_minimum=False)
        verdict.misses += context_misses(goal, result)
    if chip and chip.could_not_run and not chip.frames:
        verdict.misses.append(UNCHECKED)
    if verdict.meets_goal and goal.wants_speed and minimum and accuracy and accuracy.interval:
        verdict.doubt = max(minimum - accuracy.interval[0], 0)
    return verdict


def safest_first(rows: Sequence[RowT]) -> list[list[RowT]]:
    """Groups within which speed decides. First come the rows whose whole interval meets the minimum."""
    groups: list[list[RowT]] = []
    for row in sorted(rows, key=lambda row: row.doubt):
        least = groups[-1][0].doubt if groups else None
        if least is None or row.doubt > (least and least + SAME_DOUBT):
            groups.append([])
        groups[-1].append(row)
    return groups


def doubt_unchecked(rows: Sequence[Verdict]) -> None:
    """Once the chip gets one HEF of a study wrong, the emulator's word is not enough for the others."""
    if any(row.chip_check == "failed" for row in rows):
        for row in rows:
            if row.chip and not row.chip.frames and UNCHECKED not in row.misses:
                row.misses.append(UNCHECKED)


def context_misses(goal: Goal, result: BuildResult) -> list[str]:
    return _miss("the context count", result.contexts, goal.max_contexts, is_minimum=False)


def _miss(name: str, value: float | None, bound: float | None, *, is_minimum: bool) -> list[str]:
    if bound is None:
        return []
    if value is None:
        return [f"{name} is unknown"]
    if value >= bound if is_minimum else value <= bound:
        return []
    shown = round(value, 1) if round(value, 1) != round(bound, 1) else round(value, 6)
    return [f"{name} {shown:.10g} is {'under' if is_minimum else 'over'} {bound:g}"]


def minimums(goal: Goal) -> dict[str, float]:
    """The goal's minimums on accuracy, by the name of the value that each applies to."""
    return {metric: minimum for metric, key in _METRICS if (minimum := getattr(goal, key)) is not None}


def metric_name(metric: str, score: Score) -> str:
    return score.accuracy.name if score.accuracy and metric == "accuracy_kept" else metric.replace("_", " ")


def shortfall(goal: Goal, score: Score) -> float | None:
    """How far the accuracy is under its minimums, as a share of them. It is 0 or less if it meets them."""
    shares = []
    for metric, minimum in minimums(goal).items():
        if (value := score.value(metric)) is None:
            return None
        shares.append((minimum - value) / (abs(minimum) or 1))
    return max(shares, default=None)


def goal_with(spec: StudySpec, flags: Flags) -> tuple[Goal, str | None]:
    """The study's goal with the flags applied, and the key of its default minimum if it still has one.

    A minimum that the user states takes the place of the default one.
    """
    goal, default = override(spec.goal, "goal", flags), spec.default_minimum
    stated = [key for key in ACCURACY_MINIMUMS if getattr(flags, key) is not None]
    if goal.min_accuracy_kept is not None and spec.accuracy is None:
        raise AutotuneError(
            "--min-accuracy-kept: this study has only agreement, because its task has no measure or an "
            "earlier release made it. Use --min-agreement, or start a new study with --reuse."
        )
    if default and not stated and goal.wants_speed and getattr(goal, default) is None:
        goal = goal.model_copy(update={default: DEFAULT_MINIMUM})  # which a choice among models had lifted
    if stated and default and default not in stated:
        goal = goal.model_copy(update={default: None})
    return goal, None if stated else default


def accuracy_misses(goal: Goal, score: Score) -> list[str]:
    """The misses that are known before compiling. An unknown value never meets a minimum."""
    misses, agreement, snr_db = [], score.agreement, score.snr_db
    for metric, minimum in minimums(goal).items():
        if (value := score.value(metric)) is not None and value >= minimum:
            continue
        name = metric_name(metric, score)
        if value is None:
            misses.append("score_command gave no score" if goal.score_command else f"{name} is unknown")
        else:
            misses.append(f"{name} {rounded_down(value, 3)} is under {minimum:g}")
    least_snr = LOW_SNR_DB if goal.min_snr_db is None and agreement is None else goal.min_snr_db
    if least_snr is not None and snr_db is not None and snr_db < least_snr:
        misses.append(f"SNR {rounded_down(snr_db, 1)} dB is under {least_snr:g}")
    elif goal.min_snr_db is not None and snr_db is None:
        misses.append("SNR is unknown")
    return list(dict.fromkeys(misses))
