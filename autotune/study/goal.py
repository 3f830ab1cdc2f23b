"""Whether a build meets the goal."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from autotune.builder.result import BuildResult, Quantized
from autotune.builder.spec import BuildSpec
from autotune.compilers.registry import COMPILERS
from autotune.config.schema import Goal
from autotune.diagnosis.explanation import LOW_SNR_DB
from autotune.stages.stage import Failure
from autotune.study.speed import Speed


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

    @property
    def meets_goal(self) -> bool:
        return self.status == "ok" and not self.misses

    @property
    def is_verified(self) -> bool:
        return self.result.agreement is not None

    @property
    def is_measured(self) -> bool:
        return self.fps_source == "device"

    @property
    def latency_ms(self) -> float | None:
        return self.speed.extras.get("latency_ms") if self.speed else None


def check_goal(spec: BuildSpec, goal: Goal, result: BuildResult, speed: Speed | None = None) -> Verdict:
    if speed and speed.rejection:
        return Verdict(
            result, "failed", Failure(stage="measure", kind="device_rejected", summary=speed.rejection)
        )
    verdict, compiler = Verdict(result, result.status, result.failure), COMPILERS[spec.compiler]
    if result.status != "ok":
        return verdict
    if speed:
        verdict.fps, verdict.fps_source, verdict.speed = speed.fps, "device", speed
    elif result.estimated_fps is not None:
        verdict.fps, verdict.fps_source = result.estimated_fps, compiler.fps_source
    verdict.accuracy_misses = accuracy_misses(goal, result)
    verdict.misses = [*verdict.accuracy_misses, *_miss("FPS", verdict.fps, goal.min_fps, is_minimum=True)]
    if compiler.makes_hef:
        verdict.misses += _miss("latency", verdict.latency_ms, goal.max_latency_ms, is_minimum=False)
        verdict.misses += context_misses(goal, result)
    return verdict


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


def rounded_down(value: float, digits: int) -> str:
    """Format a value so that one just under its minimum is not shown as equal to it."""
    return f"{math.floor(round(value * 10**digits, 6)) / 10**digits:.{digits}f}"


def accuracy_misses(goal: Goal, result: Quantized) -> list[str]:
    """The misses that are known before compiling. An unknown value never meets a minimum."""
    misses, agreement, snr_db = [], result.agreement, result.snr_db
    if goal.min_agreement is not None and agreement is None:
        misses.append("score_command gave no score" if goal.score_command else "agreement is unknown")
    elif goal.min_agreement is not None and agreement is not None and agreement < goal.min_agreement:
        misses.append(f"agreement {rounded_down(agreement, 3)} is under {goal.min_agreement:g}")
    least_snr = LOW_SNR_DB if goal.min_snr_db is None and agreement is None else goal.min_snr_db
    if least_snr is not None and snr_db is not None and snr_db < least_snr:
        misses.append(f"SNR {rounded_down(snr_db, 1)} dB is under {least_snr:g}")
    elif goal.min_snr_db is not None and snr_db is None:
        misses.append("SNR is unknown")
    return misses
