"""Mistakes in a model script that the DFC would report late, or never."""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from autotune.alls import settings
from autotune.alls.commands import CAP_KEYWORDS, COMMANDS, MADE_UP
from autotune.alls.nms_checks import check_nms_command
from autotune.alls.syntax import Script, ScriptSyntaxError, Statement, parse, position
from autotune.alls.value_rules import broken_rules
from autotune.errors import suggestion
from autotune.findings import Finding, Severity

_Fault = tuple[Severity, int, str]
_MOST_FINDINGS = 100
_TYPO_LIKENESS = 0.85  # high, because real names share long parts such as _param and _optimization
_POSITIVE = ("fps", "batch_size", "calibset_size", "dataset_size", "learning_rate")
_ALL_KEYWORDS = {
    word
    for known in COMMANDS.values()
    for word in " ".join([known.keywords, *known.features.values()]).split()
}
_CHOICES = {
    (settings.FLAVOR, "optimization_level"): ("-100", *settings.LEVELS),
    (settings.FLAVOR, "compression_level"): settings.COMPRESSIONS,
    ("performance_param", "compiler_optimization_level"): settings.EFFORTS,
    ("performance_param", "optimization_level"): settings.EFFORTS,
    ("context_switch_param", "mode"): ("allowed", "enabled", "disabled"),
    ("context_switch_param", "toposort_mode"): ("dfs", "depthwise", "pushdown", "automatic"),
    ("nms_postprocess", "engine"): ("cpu", "nn_core", "auto"),
    (settings.TUNING, "policy"): ("enabled", "disabled", "allowed"),
}
# Newer compilers add to these, so another value gets only a warning. None is the last positional one.
_USUAL_VALUES: dict[tuple[str, str | None], str] = {
    ("change_output_activation", None): "sigmoid linear tanh relu",
    ("input_conversion", None): "bgr_to_rgb yuv_to_rgb nv12_to_rgb yuy2_to_rgb nv12_to_hailo_yuv "
    "yuy2_to_hailo_yuv tf_rgbx_to_hailo_rgb",
    ("quantization_param", "precision_mode"): "a8_w8 a8_w4 a16_w16 a8_w8_a8 a8_w4_a8 a8_w8_a16 a16_w8 "
    "a16_w8_a16 a16_w16_a16",
    ("nms_postprocess", "meta_arch"): "yolov8 yolov5 yolov6 yolox yolo ssd centernet",
}


def check_script(text: str, source: str, folder: Path | None) -> list[Finding]:
    """`folder` is where a relative NMS path starts."""
    faults: list[_Fault] = []
    try:
        script = parse(text, source)
    except ScriptSyntaxError as error:
        return [Finding("error", str(error))]
    warned = set()  # a generated script repeats a newer compiler's argument thousands of times
    unknown = {s.command: s for s in reversed(script.statements) if s.command not in COMMANDS}  # each once
    statements = [s for s in script.statements if unknown.get(s.command, s) is s]
    for fault in (fault for statement in statements for fault in _check_statement(statement)):
        if fault[2] not in warned:
            faults.append(fault)
        if fault[0] == "warning":
            warned.add(fault[2])
        if len(faults) > _MOST_FINDINGS * 10:
            break
    faults += _check_conflicts(script)
    at = next((statement.start for statement in script.find("nms_postprocess")), 0)
    faults += [(found.severity, at, found.message) for found in check_nms_command(script, folder)]
    faults.sort(key=lambda fault: fault[0] != "error")  # the cut below must drop warnings first
    return [
        Finding(severity, f"{source}:{':'.join(map(str, position(text, offset)))}: {message}")
        for severity, offset, message in sorted(faults[:_MOST_FINDINGS], key=lambda fault: fault[1])
    ]


@functools.lru_cache(maxsize=256)
def _keywords(command: str, feature: str) -> list[str]:
    return f"{COMMANDS[command].keywords} {COMMANDS[command].features.get(feature, '')}".split()


@functools.lru_cache(maxsize=_MOST_FINDINGS * 20)
def _hint(word: str, valid: tuple[str, ...]) -> str:
    return suggestion(word, valid)


def _is_typo(word: str, valid: Iterable[str]) -> bool:
    """Any other unknown word may belong to a newer compiler."""
    return bool(difflib.get_close_matches(word.lower()[:200], list(valid), n=1, cutoff=_TYPO_LIKENESS))


def _unknown_command(name: str) -> tuple[Severity, str]:
    if (name, "") in MADE_UP:
        return "error", f"There is no command '{name}'. {MADE_UP[name, '']}"
    if homes := [command for command, known in COMMANDS.items() if name in known.features]:
        return "error", f"There is no command '{name}'. Use {homes[0]}({name}, ...)."
    hint = suggestion(name, COMMANDS)
    if _is_typo(name, COMMANDS):
        return "error", f"There is no command '{name}'.{hint}"
    return "warning", f"autotune does not know the command '{name}', and passes it on unchecked.{hint}"


def _check_statement(statement: Statement) -> Iterator[_Fault]:
    name, at, feature = statement.command, statement.name.start, statement.feature
    if name not in COMMANDS:
        severity, message = _unknown_command(name)
        yield severity, at, message
        return
    command = COMMANDS[name]
    for problem in broken_rules(statement):
        yield "error", at, problem
    if command.features and feature not in command.features:
        homes = [other for other, known in COMMANDS.items() if feature in known.features]
        fix = f" Use {homes[0]}({feature}, ...)." if homes else _hint(feature, tuple(command.features))
        if homes or _is_typo(feature, command.features) or not feature:
            yield "error", at, f"{name} has no feature '{feature}'.{fix}"
        else:
            yield "warning", at, f"'{feature}' is not a known feature of {name}.{fix}"
        return
    if name == settings.TUNING and feature == "finetune" and not statement.get("policy"):
        yield "error", at, "finetune is rejected without a policy. Add policy=enabled."
    if name == "normalization":
        yield from _check_normalization(statement)
    yield from _check_usual_values(statement)
    yield from _check_arguments(statement, _keywords(name, feature if command.features else ""))


def _check_arguments(statement: Statement, known: list[str]) -> Iterator[_Fault]:
    name, seen = statement.command, set[str]()
    for argument in statement.arguments:
        keyword, value, at = argument.keyword, argument.value.text, argument.start
        if keyword is None:
            if seen and re.fullmatch(r"\d+", value):
                yield "error", at, f"Unexpected value '{value}'. Decimals need a point, as in 0.75."
            continue
        if keyword in seen:
            yield "error", at, f"{keyword} is given twice. Keep one of the two."
        elif made_up := next((word for word in (keyword, value) if word and (name, word) in MADE_UP), None):
            yield "error", at, f"{name} has no '{made_up}'. {MADE_UP[name, made_up]}"
        elif keyword not in known:
            # A real argument of another command is no typo, and a similar one is another setting.
            hint = "" if keyword in _ALL_KEYWORDS else _hint(keyword, tuple(known))
            yield "warning", at, f"'{keyword}' is not a known argument of {name}.{hint}"
        elif value not in _CHOICES.get((name, keyword), (value,)):
            yield "error", at, f"{keyword} cannot be '{value}'.{suggestion(value, _CHOICES[name, keyword])}"
        elif keyword in CAP_KEYWORDS.values() or keyword.endswith("_weights_ratio"):
            share = settings.number(value)
            if share is None or not 0 <= share <= (1 if keyword.endswith("_ratio") else 2):
                example = share / 100 if share and 2 < share <= 100 else 0.75
                yield "error", at, f"{keyword} is a fraction. Write e.g. {example:g}, not '{value}'."
        elif keyword in _POSITIVE and not (settings.number(value) or 0) > 0:
            yield "error", at, f"{keyword} must be a number above 0, not '{value}'."
        seen.add(keyword)


def _check_usual_values(statement: Statement) -> Iterator[_Fault]:
    for (command, keyword), usual in _USUAL_VALUES.items():
        if command != statement.command:
            continue
        value = statement.get(keyword) if keyword else next(reversed(statement.positional), None)
        if (
            value
            and value.kind == "word"
            and value.text not in usual.split()
            and (command, value.text) not in MADE_UP
        ):
            hint = _hint(value.text, tuple(usual.split()))
            yield (
                "warning",
                value.start,
                f"'{value.text}' is not a known {keyword or 'value'} of {command}.{hint}",
            )


def in_unit_range(mean: list[float], std: list[float]) -> bool:
    """Whether these look meant for pixels of 0-1, as PyTorch's are, where the chip takes 0-255."""
    return max(std) <= 1 and max(map(abs, mean)) < 1 and (any(mean) or min(std) < 1)


def _check_normalization(statement: Statement) -> Iterator[_Fault]:
    found = settings.normalizations(Script("", (statement,)))
    if not found or len(found[0][0]) != len(found[0][1]) or 0 in found[0][1]:
        fix = "two lists of numbers, one mean and one non-zero std per channel, with decimal points"
        yield "error", statement.name.start, f"normalization takes {fix}."
    elif in_unit_range(*found[0][:2]):
        yield "warning", statement.name.start, "These look like 0-1 units. For photos, multiply each by 255."


def _check_conflicts(script: Script) -> Iterator[_Fault]:
    inputs = [layer for _, _, layer in settings.normalizations(script)]
    if len(set(inputs)) < len(inputs):
        at = script.find("normalization")[-1].start
        yield "error", at, "One input is normalized twice. Keep one normalization line for each."
    effort = settings.effort_in(script)
    if effort in settings.EXHAUSTIVE_EFFORTS and settings.utilization_in(script):
        certain = effort == "max"
        message = (
            f"resources_param caps with compiler_optimization_level={effort} "
            f"{'fail' if certain else 'probably fail'} in compile(), after optimizing. Remove one of the two."
        )
        yield "error" if certain else "warning", script.find("resources_param")[0].start, message
