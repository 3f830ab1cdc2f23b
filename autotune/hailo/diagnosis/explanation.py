"""What a log means: the outcome, its cause and advice."""

import re
from dataclasses import dataclass, field
from fractions import Fraction

from autotune.hailo.alls.proposals import calls_in, usable
from autotune.hailo.device.faults import fault_in
from autotune.hailo.device.hailortcli import figures_in
from autotune.hailo.diagnosis.causes import NOISE_ANALYSIS, kind_of, meaning_of
from autotune.hailo.diagnosis.kinds import Kind
from autotune.hailo.diagnosis.patterns import REFINEMENTS
from autotune.hailo.diagnosis.reader import RESOURCES, LogReader, Run

LOW_SNR_DB = 10.0
_QUOTED_IN_SUMMARY = ("unknown", "environment")
# In the noise analysis, these kinds are failures of that step. The others have a fix of their own.
_FIXED_BY_SKIPPING = ("unknown", "killed_silently", "gpu_out_of_memory", "no_verdict")
_ONLY_A_STATUS = re.compile(r"CHECK_\w+ failed with status=\S+$")
_WHAT_LOWERS_FPS = (
    "A slow PCIe link lowers the FPS. The Pi 5 has one lane. `autotune check --device HOST` shows the link.",
    "With several contexts, a larger --batch-size raises the FPS. `autotune inspect HEF` shows the contexts.",
    "If your program is slower than this, the time goes to its own decoding, drawing or video writing.",
)
_NUMBER = r"(?<![\w/.])\d{1,15}(?![\w/]|\.\d)"
_WANTED = re.compile(rf"(?i)(?:expected|must be|should be|frame.size)\D{{0,40}}?({_NUMBER})")
# By the program's size over the HEF's.
_RATIOS = {
    Fraction(0): "HailoRT 4.x sees an empty buffer under numpy 2. Install numpy 1 for that Python",
    Fraction(8): "That suggests float64 or int64 in place of uint8. Use uint8",
    Fraction(4): "That suggests float32 in place of uint8. Use uint8, or set the stream's format to FLOAT32",
    Fraction(2): "That suggests 16-bit values in place of uint8, or float64 in place of float32",
    Fraction(1, 2): "That suggests uint8 where the stream has uint16",
    Fraction(1, 4): "That suggests uint8 where the stream's format is FLOAT32",
    Fraction(3): "That suggests 3 channels in place of 1",
    Fraction(1, 3): "That suggests 1 channel in place of 3",
    Fraction(4, 3): "That suggests 4 channels, such as RGBA, in place of 3",
    Fraction(3, 4): "That suggests 3 channels in place of 4",
}


@dataclass(frozen=True)
class Explanation:
    """The fields are the keys of `autotune explain --json`."""

    outcome: str
    stage: str | None
    kind: str
    summary: str
    advice: list[str]
    depends_on: str | None
    failing_layer: str | None
    resources: dict[str, dict[str, int]]
    decisive_lines: list[str]
    contexts: int | None
    estimated_fps: float | None
    snr_db: dict[str, float]
    optimization_level: int | None
    compression_level: int | None
    recommended_end_nodes: list[str]
    warnings: list[str]
    progress: str | None
    watchdog_stop_s: float | None
    cause: str | None = None  # with `kind`, the key to `causes.meaning_of`
    step: str | None = None  # "noise_analysis" if the run failed or stopped there
    measured_fps: float | None = None  # by hailortcli
    utilization: dict[str, float] = field(default_factory=dict)  # by resource, in chips, over all contexts


def explain(reader: LogReader, *, known_to_have_failed: bool = False) -> Explanation:
    """`known_to_have_failed` is for a stage of a search, whose exit status is known."""
    run, evidence = reader.run, reader.run.evidence
    outcome, name, cause = _verdict(run, known_to_have_failed)
    fps = None
    if outcome == "success" or (name == "no_verdict" and not run.stage):
        fps = figures_in("\n".join(reader.last_lines)).values.get("fps")
    if fps:
        outcome, name = "success", "success_measured"
    layer, lines = _layer(run, name), _decisive_lines(reader, name) if outcome == "failure" else []
    lines = lines or evidence.lines.get(evidence.cause, [])
    subject = layer or ""
    if name in ("unknown", "device_error") or cause == evidence.raised.place:
        subject = "\n".join([*lines, evidence.raised.message])
    cause = next((new for old, form, new in REFINEMENTS if old == cause and form.search(subject)), cause)
    name = kind_of(cause) if cause else name
    step = NOISE_ANALYSIS if outcome != "success" and _ended_in_noise_analysis(run) else None
    if step and name in _FIXED_BY_SKIPPING:
        cause = NOISE_ANALYSIS
    # In the other stages, a command in an error is the user's own, which the compiler quotes.
    may_propose = outcome == "failure" and meaning_of(name, cause).stage in ("optimize", "compile")
    proposed = calls_in("\n".join(evidence.raised.said)) if may_propose else []
    meaning, fired = meaning_of(name, cause, proposed), run.stall.fired_at
    if outcome == "success":
        summary, advice = _success_summary(run, fps), list(_WHAT_LOWERS_FPS) if fps else []
    else:
        summary, advice = _summary(run, name, cause, meaning, layer, lines), meaning.advice
    if cause in ("program_buffer", "device_nms_settings"):
        advice = [*size_advice(_first_reason(lines), in_nms=cause != "program_buffer"), *advice]
    return Explanation(
        outcome=outcome,
        stage="measure" if fps else meaning.stage or run.stage or ("optimize" if step else None),
        kind=name,
        summary=summary,
        advice=advice,
        depends_on=meaning.depends_on if outcome == "failure" and cause else None,
        failing_layer=layer,
        resources={n: {"needed": need, "available": has} for n, (need, has) in evidence.resources.items()},
        decisive_lines=[*lines, *proposed],
        contexts=run.contexts,
        estimated_fps=run.estimated_fps,
        snr_db=dict(run.snr_db),
        optimization_level=run.optimization_level,
        compression_level=run.compression_level,
        recommended_end_nodes=list(run.end_nodes),
        warnings=_warnings(run),
        progress=run.progress,
        watchdog_stop_s=None if fired is None or run.started is None else fired - run.started,
        cause=cause,
        step=step,
        measured_fps=fps,
        utilization=_utilization(run),
    )


def _utilization(run: Run) -> dict[str, float]:
    if not run.contexts or len(run.totals) < run.contexts:
        return {}
    columns = zip(*run.totals[-run.contexts :], strict=True)
    return {name: round(sum(shares), 3) for name, shares in zip(RESOURCES, columns, strict=True)}


def _verdict(run: Run, failed: bool) -> tuple[str, str, str | None]:
    """The outcome, the kind and the cause."""
    if run.succeeded and not failed:
        if run.swept_caps:
            return "success", "success_max", None
        if run.contexts is None:
            return "success", "unknown", None
        return "success", "success_single_context" if run.contexts == 1 else "success_multi_context", None
    if run.evidence.cause == "interrupted" and not failed:
        return "incomplete", "interrupted", "interrupted"
    if run.evidence.lines or run.evidence.raised.place or failed:  # a traceback may be cut short
        cause = _cause(run, uses_device=not failed)
        return "failure", kind_of(cause or "unknown"), cause
    if run.optimized and run.stage == "optimize" and not (run.inside_bar or run.in_noise_analysis):
        return "success", "success_optimized", None
    return "incomplete", "killed_silently" if run.inside_bar else "no_verdict", None


def _cause(run: Run, *, uses_device: bool) -> str | None:
    cause, raised = run.evidence.cause, run.evidence.raised
    place = raised.place
    if cause not in (None, "device_error"):
        return cause
    # A compiler can print HailoRT errors and go on, so they count only if it has no error of its own.
    compiler_failed = (place or "").startswith("in_") or run.evidence.final
    if uses_device and "device_error" in (cause, place) and not compiler_failed:
        number = re.search(r"libhailort failed with error: (\d{1,3})", raised.message)
        status = int(number[1]) if number else 1
        fault = fault_in("\n".join([*run.evidence.lines.get("device_error", []), raised.message]), status)
        return f"device_{fault.name}" if fault and (fault.expression or fault.codes) else "device_error"
    if place not in (None, "unknown", "device_error"):
        return place
    stage = (
        "script"
        if run.loading_script and raised.message
        else run.stage or ("compile" if run.evidence.final else None)
    )
    return f"in_{stage}" if stage else None


def _ended_in_noise_analysis(run: Run) -> bool:
    place = run.evidence.raised.place
    moved_on = place in ("in_parse", "in_script", "in_emulate", "in_compile", "outside_compiler")
    return place == NOISE_ANALYSIS or (run.in_noise_analysis and not moved_on)


def _layer(run: Run, kind: str) -> str | None:
    named = (layer for cause, layer in run.evidence.layers.items() if cause and kind_of(cause) == kind)
    return next(named, run.suspect if kind == "no_valid_partition" else None)


def _decisive_lines(reader: LogReader, kind: str) -> list[str]:
    evidence = reader.run.evidence
    named = [found for cause, found in evidence.lines.items() if cause and kind_of(cause) == kind]
    # A script line among the decisive ones stands for a proposal, so an echoed one is left out.
    last = [line[:300] for line in reader.last_lines[-5:] if not usable(line[:300])]
    own = [evidence.raised.message] if evidence.raised.message else last
    return [line for found in named for line in found][:6] or own


def _first_reason(lines: list[str]) -> str:
    """HailoRT gives the cause first. Each caller then adds a line with only the status."""
    return next((line for line in lines if not _ONLY_A_STATUS.search(line)), lines[0])


def _success_summary(run: Run, measured_fps: float | None) -> str:
    if measured_fps:
        return f"The HEF ran on the device at {measured_fps:.1f} FPS."
    if not run.succeeded:
        return "The optimization finished. The log shows no compile."
    contexts = f" in {run.contexts} context{'s' * (run.contexts != 1)}" if run.contexts else ""
    estimate = f", at an estimated {run.estimated_fps:.1f} FPS" if run.estimated_fps else ""
    return f"The network compiled{contexts}{estimate}."


def _summary(
    run: Run, name: str, cause: str | None, meaning: Kind, layer: str | None, lines: list[str]
) -> str:
    sentence = meaning.summary
    if name == "no_verdict" and run.saved_hef:
        return "This client log says that a HEF was saved, but not whether the compile succeeded."
    if name == "killed_silently" and not lines:
        return "The log stops inside a progress bar: the run is still going, or was killed, often for memory."
    if name == "device_error" and lines:
        return f"{sentence}: {_first_reason(lines)}"
    if (name in _QUOTED_IN_SUMMARY or cause == run.evidence.raised.place) and lines:
        return f"{sentence}: {lines[-1]}"
    needs = [f"{n} needs {need} of {has}" for n, (need, has) in list(run.evidence.resources.items())[:3]]
    details = "; ".join(filter(None, [layer, *needs]))
    return f"{sentence} ({details})." if details else f"{sentence}."


def _warnings(run: Run) -> list[str]:
    warnings = list(run.warnings)
    if run.lowered_because is not None:
        warnings.append(
            f"The DFC lowered the optimization level to {run.optimization_level}{run.lowered_because}. "
            "This can cost accuracy. Give it a GPU and 1024 calibration images, or set the level in the "
            "script: model_optimization_flavor(optimization_level=2)."
        )
    if run.snr_db and min(run.snr_db.values()) < LOW_SNR_DB:
        worst = min(run.snr_db, key=run.snr_db.__getitem__)
        warnings.append(f"{worst} has an SNR of {run.snr_db[worst]:g} dB; Hailo advises at least 10.")
    return warnings


def size_advice(line: str, *, in_nms: bool) -> list[str]:
    line = re.sub(r"^.*\[error\]|\[[^]]*\]|HAILO_\w+\(\d+\)", "", line)  # times, places and statuses
    expected = _WANTED.search(line)
    numbers = [int(text) for text in re.findall(_NUMBER, line)]
    if not expected or not (wanted := int(expected[1])) or len(set(numbers) - {wanted}) != 1:
        return []
    given = (set(numbers) - {wanted}).pop()
    ratio = Fraction(given, wanted)
    times = f"{float(ratio):.3g} times as many"
    if in_nms:
        setting = "regression_length" if ", reg " in line else "classes"
        return [
            f"The HEF's NMS settings expect {wanted} bytes, but its own layer gives {given}, {times}. "
            f"That suggests a wrong channel count: check `{setting}`, and which layers the NMS file names."
        ]
    other = "That suggests another resolution"
    if ratio.denominator == 1:
        other = "That suggests several frames in one buffer, or another resolution"
    sizes = f"The HEF takes {wanted} bytes, but the program's buffer has {given}, {times}."
    return [f"{sizes} {_RATIOS.get(ratio, other)}."]
