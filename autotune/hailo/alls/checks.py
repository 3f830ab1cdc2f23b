"""Mistakes in a model script or its NMS file, which the DFC would report late, or not at all."""

import difflib
import fnmatch
import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from autotune.errors import AutotuneError, suggestion
from autotune.files import read_text
from autotune.findings import Finding, Severity
from autotune.hailo.alls import nms, settings
from autotune.hailo.alls.commands import CAP_KEYWORDS, COMMANDS, MADE_UP
from autotune.hailo.alls.layer_names import bare
from autotune.hailo.alls.settings import number
from autotune.hailo.alls.syntax import Script, ScriptSyntaxError, Statement, Value, parse, position
from autotune.runtime.inputs import FROM_YUV, PACKED

FORCED_RANGES = ("force_range_in", "force_range_out")
_ONE_FOR_EACH_LOSS = ("loss_layer_names", "loss_types", "loss_factors")
# How many positional arguments a command has when it names its layer.
_WITH_LAYER = {"normalization": 3, "input_conversion": 2, "resize": 1, "logits_layer": 1}
_NMS_KEY = re.compile(r"\b(?:bbox_decoders|nms_scores_th|nms_iou_th|max_proposals_per_class|image_dims)\b")
_WRONG_LAYER_NAMES = (
    (re.compile(r"(?:^|/)output_layer\d+$"), "an output layer. Name the convolution before it"),
    (re.compile(r"^/"), "an ONNX name. Use the name that the parser gave it, such as conv41"),
)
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


def broken_rules(statement: Statement) -> Iterator[str]:
    yield from _name_problems(statement)
    for argument in statement.arguments:
        if problem := _pair_problem(statement, argument.keyword, numbers_in(argument.value)):
            yield f"{argument.keyword} {problem}."
    lengths = {key: len(value.items) for key in _ONE_FOR_EACH_LOSS if (value := statement.get(key))}
    if len(set(lengths.values()) - {0}) > 1:
        counts = ", ".join(f"{key} has {length}" for key, length in lengths.items())
        yield f"These lists need one entry for each loss layer, but {counts}."


def numbers_in(value: Value) -> list[float]:
    """It is empty unless the value holds only numbers."""
    found = [number(leaf.text) for leaf in value.leaves()]
    return [] if None in found else [each or 0.0 for each in found]


def _name_problems(statement: Statement) -> Iterator[str]:
    """A command returns one name for each layer that it adds."""
    name, given, names = statement.command, statement.positional, len(statement.targets)
    if name == "defuse" and len(given) == 2 and (parts := int(number(given[1].text) or 0)):
        least = parts if statement.get("defuse_type") else parts + 1  # the last layer joins the parts
        if not least <= names <= parts + 2:
            yield f"defuse into {parts} parts needs {least} to {parts + 2} names on its left, not {names}."
    if not COMMANDS[name].assigned:
        return
    kind = given[-1].text if name == "input_conversion" and given else name
    if name == "input_conversion" and kind not in (*PACKED, *FROM_YUV, "bgr_to_rgb"):
        wanted = names or 1  # a newer compiler's conversion
    else:
        wanted = 2 if kind in PACKED and kind in FROM_YUV else 1  # one layer unpacks, and one converts
    # Without a layer, the command is applied to each of the network's inputs.
    is_for_one = len(given) >= _WITH_LAYER[name] and given[_WITH_LAYER[name] - 1].kind == "word"
    if not names or names % wanted or (is_for_one and names != wanted):
        count, left = ("a name", f"my_{name}") if wanted == 1 else ("two names", "unpack1, to_rgb1")
        yield f"{kind} needs {count} on its left, not {names}: write `{left} = {name}(...)`."


def _pair_problem(statement: Statement, keyword: str | None, numbers: list[float]) -> str | None:
    if keyword in ("resize_shapes", "division_factors"):
        if len(numbers) != 2 or any(side < 1 or side % 1 for side in numbers):
            return "takes two whole numbers above 0: [height, width]"
    elif keyword in (*FORCED_RANGES, "clipping_values"):
        if not numbers or len(numbers) % 2:
            return "takes two numbers, with decimal points: [lowest, highest]"
        for low, high in zip(numbers[::2], numbers[1::2], strict=True):
            if low >= high:
                return f"must go from the lower number to the higher, not from {low:g} to {high:g}"
            if keyword in FORCED_RANGES and not low <= 0 <= high:
                return f"must hold 0. Write [{min(low, 0):g}, {max(high, 0):g}]"
            if (statement.word("mode") or "").startswith("percentile") and (low < 0 or high > 100):
                return "are percentiles, from 0 to 100. For the values themselves, write mode=manual"
    return None


def is_nms_file(path: Path) -> bool:
    """A search file may be JSON too, so the keys decide."""
    if path.suffix.lower() != ".json":
        return False
    text = read_text(path, "file", most_bytes=nms.MOST_BYTES)
    return bool(_NMS_KEY.search(text)) and '"model"' not in text


def check_nms_file(path: Path) -> list[Finding]:
    try:
        config = nms.read_config(path)
    except AutotuneError as error:
        return [Finding("error", str(error))]
    note = f"{path} is an NMS file. To check it together with its script, run `autotune check SCRIPT.alls`."
    problems = [*_file_problems(config), *_value_problems(config)]
    return [Finding("note", note), *(Finding("error", f"{path}: {problem}") for problem in problems)]


def check_nms_command(script: Script, folder: Path | None) -> Iterator[Finding]:
    """Without `folder`, the file is not read."""
    try:
        path = nms.config_path(script, folder) if folder else None
        config = nms.read_config(path) if path else None
        settings = nms.settings_in(script, config)
    except AutotuneError as error:
        yield Finding("error", str(error))
        path, config, settings = None, None, {}
    for statement in script.find("nms_postprocess"):
        yield from _check_engine(statement, config)
        if config and statement.word("engine") != "nn_core":
            yield from _check_widths(script, config)
    if path and config is not None:
        yield from (Finding("error", f"{path.name}: {problem}") for problem in _file_problems(config))
    yield from (Finding("error", problem) for problem in _value_problems(settings))


def _check_engine(statement: Statement, config: nms.NmsConfig | None) -> Iterator[Finding]:
    if statement.word("engine") != "nn_core":
        return
    named = {statement.word("meta_arch"), *(value.text for value in statement.positional)}
    # The Model Zoo's files for the chip have input_division_factor, so there the engine is a choice.
    by_mistake = "input_division_factor" not in config if config else not nms.path_argument(statement)
    if "yolov8" in named:
        yield Finding("error", "The NMS of yolov8 cannot run on the chip. Write engine=cpu.")
    elif "yolov5" in named and by_mistake:
        yield Finding(
            "warning",
            "For yolov5, engine=nn_core applies the score threshold but not the IoU one, "
            "so each object gets several boxes. Write engine=cpu.",
        )


def _check_widths(script: Script, config: nms.NmsConfig) -> Iterator[Finding]:
    """A head is widened by its own name, or by that of its output layer."""
    count = sum(key in decoder for decoder in config.get("bbox_decoders", []) for key in nms.LAYER_KEYS)
    outputs = [f"output_layer{number + 1}" for number in range(count)]
    names, is_wide = [*map(bare, nms.layer_names(config)), *outputs], dict[str, bool]()
    for statement in script.find("quantization_param"):
        if (mode := statement.word("precision_mode")) and statement.positional:
            for leaf in statement.positional[0].leaves():
                # A mode may end with the width of the output, as a8_w8_a16 does.
                matches = fnmatch.filter(names, bare(leaf.text.strip("{} ")))
                is_wide |= dict.fromkeys(matches, re.findall(r"a(\d+)", mode)[-1:] == ["16"])
    if 0 < len(wide := [name for name in is_wide if is_wide[name]]) < count:
        yield Finding(
            "warning",
            f"Only some of the {count} NMS heads get 16 bits: {', '.join(wide)}. HailoRT refuses NMS over "
            "heads of mixed widths. Give 16 bits to all of them, or to none.",
        )


def _file_problems(config: nms.NmsConfig) -> Iterator[str]:
    if "bbox_decoders" not in config:
        yield "'bbox_decoders' is missing. Add it: a list with the stride and layer names of each scale."
    for form, problem in _WRONG_LAYER_NAMES:
        if name := next(filter(form.search, nms.layer_names(config)), None):
            yield f"'{name}' is {problem}."


def _value_problems(settings: nms.NmsConfig) -> Iterator[str]:
    for key in ("nms_scores_th", "nms_iou_th"):
        if not 0 <= settings.get(key, 0) <= 1:
            yield f"{key} must be between 0 and 1, not {settings[key]:g}."
    for key in ("classes", "max_proposals_per_class"):
        if settings.get(key, 1) < 1:
            yield f"{key} must be at least 1, not {settings[key]:g}."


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
