"""The script knobs' choices and the baseline, fitted to the script, the data and this machine."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from autotune.alls import settings
from autotune.alls.checks import check_script
from autotune.alls.syntax import Script, parse
from autotune.config.schema import SearchFile
from autotune.errors import AutotuneError
from autotune.findings import Finding
from autotune.recipe import knobs
from autotune.recipe.knobs import CAPS, COMPRESSION, EFFORT, FPS_TARGET, LEVEL
from autotune.render.wording import short_name

_IMAGES_OF_LEVEL = {"3": 256, "4": 1024}
_IMAGES_TO_TUNE = 1024
_LARGE_MODEL = 20_000_000  # parameters; the DFC compresses larger ones by default
_HELD_BY_PREVIEW = (LEVEL, CAPS, EFFORT, FPS_TARGET)

Choices = dict[str, list[str]]


@dataclass(frozen=True)
class SpaceContext:
    images: int
    parameters: int
    rough_fps: float | None
    has_gpu: bool
    preview: bool


def script_knobs(
    search: SearchFile, script: Script, known: SpaceContext, findings: list[Finding]
) -> tuple[Choices, dict[str, str]]:
    """The choices, and the baseline. A knob with a single choice has it in the baseline too."""
    baseline = _own_recipe(script, known, findings)
    target = search.goal.min_fps or (known.rough_fps and float(f"{known.rough_fps:.2g}"))
    defaults = {
        LEVEL: ["0", "1", "2"],
        COMPRESSION: ["0", "1", "2"],
        CAPS: ["default", "0.8", "0.9", "1.0"],
        EFFORT: ["1", "0", "max"],
        FPS_TARGET: ["none", *([f"{target:g}"] if target and target > 0 else [])],
    }
    space = {
        knob: list(dict.fromkeys(getattr(search.space, knob) or [*usual, baseline[knob]]))
        for knob, usual in defaults.items()
    }
    space[LEVEL] = _levels_with_enough_images(space[LEVEL], known.images, findings)
    space |= _extras(search, findings)
    baseline |= {knob: "" for knob in space if knob.startswith(knobs.EXTRA)}
    fixed = {knob: labels[0] for knob, labels in space.items() if len(labels) == 1}
    if not fixed.items() <= baseline.items():
        baseline = _nearest_legal(baseline | fixed, space)
    _nearest_legal({knob: labels[0] for knob, labels in space.items()}, space)  # raises if there is none
    if known.preview:
        held = [*_HELD_BY_PREVIEW, *(knob for knob in space if knob.startswith(knobs.EXTRA))]
        space |= {knob: [baseline[knob]] for knob in held}
        note = f"The preview searches resolution, end nodes and compression. It holds {', '.join(held)}."
        findings.append(Finding("note", note))
    else:
        findings += _script_warnings(script, space, known.images)
    return space, baseline


def _own_recipe(script: Script, known: SpaceContext, findings: list[Finding]) -> dict[str, str]:
    """The script's settings, and where it has none, the levels that the DFC would choose."""
    own = settings.knobs_in(script)
    level_with_gpu = "2" if known.images >= _IMAGES_TO_TUNE else "1"
    own.setdefault(LEVEL, level_with_gpu if known.has_gpu else "0")
    if known.images < _IMAGES_OF_LEVEL.get(own[LEVEL], 0):
        findings.append(
            Finding(
                "warning",
                f"The script's level {own[LEVEL]} needs {_IMAGES_OF_LEVEL[own[LEVEL]]} calibration "
                "images, so the baseline uses level 2.",
            )
        )
        own[LEVEL] = "2"
    own.setdefault(COMPRESSION, "1" if int(own[LEVEL]) > 1 and known.parameters > _LARGE_MODEL else "0")
    return own


def _levels_with_enough_images(levels: list[str], images: int, findings: list[Finding]) -> list[str]:
    short = [level for level in levels if images < _IMAGES_OF_LEVEL.get(level, 0)]
    needs = [
        f"level {level} needs {_IMAGES_OF_LEVEL[level]} calibration images, and there are {images}"
        for level in short
    ]
    if short == levels:
        raise AutotuneError(f"Optimization {needs[0]}. Add images, or use level 2.", key=("space", LEVEL))
    findings += [Finding("warning", f"Removed from the search: optimization {need}.") for need in needs]
    return [level for level in levels if level not in short]


def _extras(search: SearchFile, findings: list[Finding]) -> Choices:
    for name, choices in search.space.extra.items():
        for index, lines in enumerate(choices):
            found = check_script(lines, name, None)
            if fault := _fault_of_extra(lines, found):
                raise AutotuneError(fault, key=("space", "extra", name, index))
            findings += found
    return {knobs.EXTRA + name: list(dict.fromkeys(choices)) for name, choices in search.space.extra.items()}


def _fault_of_extra(lines: str, found: list[Finding]) -> str | None:
    if errors := [finding.message for finding in found if finding.severity == "error"]:
        is_split = lines.count("(") != lines.count(")")
        return "\n".join(errors) + " Inside [ ], a line that holds a comma needs quotes." * is_split
    script, unset = parse(lines), settings.knobs_in(parse(""))
    for knob, label in settings.knobs_in(script).items():
        if label != unset.get(knob):
            return f"This line sets {knob}, and would cancel that knob. List its values under space.{knob}."
    if script.find("nms_postprocess") or script.find("normalization"):
        return "This line changes what the model takes or gives. Put it in the script."
    return None


def _nearest_legal(params: dict[str, str], space: Choices) -> dict[str, str]:
    names = (EFFORT, CAPS, FPS_TARGET)
    for labels in itertools.product(*([params[knob], *space[knob]] for knob in names)):
        if knobs.is_legal(changed := params | dict(zip(names, labels, strict=True))):
            return changed
    raise AutotuneError(
        "Compiler effort max or 2 chooses its own caps and FPS target, so no variant is legal. "
        "Add default to max_utilization and none to fps_target, or allow a lower effort.",
        key=("space", EFFORT),
    )


def _script_warnings(script: Script, space: Choices, images: int) -> list[Finding]:
    warnings = []
    if "2" in space[LEVEL] and images < _IMAGES_TO_TUNE:
        warnings.append(
            f"Level 2 fine-tunes on the {images} calibration images that there are; Hailo advises "
            f"{_IMAGES_TO_TUNE}."
        )
    overriding = {line for level in space[LEVEL] for line in settings.overriding_lines(script, level)}
    for line in sorted(overriding if len(space[LEVEL]) > 1 else (), key=lambda line: line.start):
        warnings.append(
            f"The script's {settings.TUNING}({line.feature}) would cancel the searched {LEVEL}. "
            "Variants drop it where it overrides; the baseline keeps it."
        )
    if len(space[COMPRESSION]) > 1 and _sets_every_precision(script):
        warnings.append(
            f"The script sets every layer's precision, which cancels the searched {COMPRESSION}. Fix "
            "that knob at 0."
        )
    conversions = {line.positional[-1].text for line in script.find("input_conversion") if line.positional}
    if conversions - {"bgr_to_rgb"}:
        warnings.append(
            "The script converts its input. autotune feeds three full channels, as BT.601 YUV where "
            "the script converts from YUV; that the DFC expects this is unconfirmed."
        )
    return [Finding("warning", warning) for warning in warnings]


def _sets_every_precision(script: Script) -> bool:
    by_wildcard = any(
        line.get("precision_mode") and line.feature.strip("{}").rpartition("/")[2] in ("*", "conv*")
        for line in script.find("quantization_param")
    )
    return by_wildcard or script.setting(settings.CONFIG, "auto_16bit_weights_ratio") in ("1", "1.0")


def describe(space: Choices) -> str:
    searched = {knob: labels for knob, labels in space.items() if len(labels) > 1}
    return "; ".join(
        f"{short_name(knob)} {len(labels) if knob.startswith(knobs.EXTRA) else ' '.join(labels)}"
        for knob, labels in searched.items()
    )
