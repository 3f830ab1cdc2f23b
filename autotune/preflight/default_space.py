"""The script knobs' choices and the baseline, fitted to the script, the data and this machine."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from autotune.alls import editing, settings
from autotune.alls.checks import check_script
from autotune.alls.commands import placements, stage_of
from autotune.alls.syntax import Script, parse
from autotune.builder.compiler import Compiler
from autotune.config.schema import SearchFile
from autotune.errors import AutotuneError
from autotune.findings import Finding
from autotune.model.cuts import Cut
from autotune.preflight.model_kinds import allocator_knobs, has_one_to_one_head
from autotune.recipe import knobs, remedies
from autotune.recipe.knobs import (
    COMPILER_EFFORT,
    COMPRESSION_LEVEL,
    FPS_TARGET,
    OPTIMIZATION_LEVEL,
)

IMAGES_OF_LEVEL = {"3": 256, "4": 1024}
_IMAGES_TO_TUNE = 1024
_LARGE_MODEL = 20_000_000  # parameters; the DFC compresses larger ones by default

SpaceLists = dict[str, list[str]]


@dataclass(frozen=True)
class SpaceContext:
    images: int
    parameters: int
    rough_fps: float | None
    has_gpu: bool
    compiler: Compiler
    cut: Cut | None = None  # the first, of an ONNX model


def script_knobs(
    search: SearchFile, script: Script, known: SpaceContext
) -> tuple[SpaceLists, dict[str, str], list[Finding]]:
    """The choices, the baseline and findings. A knob with a single choice has it in the baseline too."""
    baseline, findings = _own_settings(script, known)
    of_extras = list(_check_extras(search))
    defaults = {knob.name: [*knob.defaults] for knob in _knobs_in_use(search, script, known)}
    target = search.goal.min_fps or (known.rough_fps and float(f"{known.rough_fps:.2g}"))
    defaults[FPS_TARGET] += [f"{target:g}"] if target else []
    baseline = {name: baseline.get(name, usual[0]) for name, usual in defaults.items()}
    space = {
        name: list(dict.fromkeys(getattr(search.space, name) or [*usual, baseline[name]]))
        for name, usual in defaults.items()
    }
    space[OPTIMIZATION_LEVEL], removed = _levels_with_enough_images(space[OPTIMIZATION_LEVEL], known.images)
    findings += [*removed, *of_extras]
    for name, choices in search.space.extra.items():
        space[knobs.EXTRA + name], baseline[knobs.EXTRA + name] = list(dict.fromkeys(choices)), ""
    fixed = {knob: labels[0] for knob, labels in space.items() if len(labels) == 1}
    if not fixed.items() <= baseline.items():
        baseline = _nearest_legal(baseline | fixed, space)
    _nearest_legal({knob: labels[0] for knob, labels in space.items()}, space)  # raises if there is none
    if held := [knob.name for knob in knobs.knobs_of(space) if not known.compiler.responds_to(knob)]:
        space |= {knob: [baseline[knob]] for knob in held}
        note = f"These knobs stay fixed, since the {known.compiler.name} ignores them: {', '.join(held)}."
        return space, baseline, [*findings, Finding("note", note)]
    return space, baseline, findings + _script_warnings(script, space, known.images)


def default_script(normalization: str, cut: Cut | None) -> Script:
    """Return the script of a search that has none of its own."""
    return editing.append(parse(normalization), remedies.DEFAULT_WIDE_OUTPUTS * has_one_to_one_head(cut))


def _knobs_in_use(search: SearchFile, script: Script, known: SpaceContext) -> list[knobs.Knob]:
    """An optional knob joins unasked only if the user has left both it and the compile knobs open."""
    listed = [knob for name, knob in knobs.SCRIPT_KNOBS.items() if getattr(search.space, name)]
    extras = (parse(lines) for choices in search.space.extra.values() for lines in choices)
    tunes_compiling = any(knob.affects == "compile" for knob in listed) or any(
        stage_of(statement) != "optimize" for extra in extras for statement in extra.statements
    )
    # Placement lines fit only the allocator settings that they were made with.
    suited = [] if tunes_compiling or placements(script) else allocator_knobs(known.cut)
    return [
        knob
        for knob in knobs.SCRIPT_KNOBS.values()
        if not knob.is_optional or knob in listed or (knob.name in suited and knob.read(script) == "default")
    ]


def _own_settings(script: Script, known: SpaceContext) -> tuple[dict[str, str], list[Finding]]:
    """The script's settings, and where it has none, the levels that the DFC would choose."""
    own, findings = knobs.read_settings(script), []
    level_with_gpu = "2" if known.images >= _IMAGES_TO_TUNE else "1"
    level = own.setdefault(OPTIMIZATION_LEVEL, level_with_gpu if known.has_gpu else "0")
    if known.images < IMAGES_OF_LEVEL.get(level, 0):
        needs = f"The script's level {level} needs {IMAGES_OF_LEVEL[level]} calibration images"
        findings.append(Finding("warning", f"{needs}, so the baseline uses level 2."))
        own[OPTIMIZATION_LEVEL] = "2"
    own.setdefault(COMPRESSION_LEVEL, "1" if int(level) > 1 and known.parameters > _LARGE_MODEL else "0")
    return own, findings


def _levels_with_enough_images(levels: list[str], images: int) -> tuple[list[str], list[Finding]]:
    short = [level for level in levels if images < IMAGES_OF_LEVEL.get(level, 0)]
    needs = [
        f"level {level} needs {IMAGES_OF_LEVEL[level]} calibration images, and there are {images}"
        for level in short
    ]
    if short == levels:
        raise AutotuneError(
            f"Optimization {needs[0]}. Add images, or use level 2.", key=("space", OPTIMIZATION_LEVEL)
        )
    removed = [Finding("warning", f"Removed from the search: optimization {need}.") for need in needs]
    return [level for level in levels if level not in short], removed


def _check_extras(search: SearchFile) -> Iterator[Finding]:
    searched = [
        n for n, knob in knobs.SCRIPT_KNOBS.items() if not knob.is_optional or getattr(search.space, n)
    ]
    for name, choices in search.space.extra.items():
        for index, lines in enumerate(choices):
            found = check_script(lines, name, None)
            if fault := _fault_of_extra(lines, found, searched):
                raise AutotuneError(fault, key=("space", "extra", name, index))
            yield from found


def _fault_of_extra(lines: str, found: list[Finding], searched: list[str]) -> str | None:
    if errors := [finding.message for finding in found if finding.severity == "error"]:
        is_split = lines.count("(") != lines.count(")")
        return "\n".join(errors) + " Inside [ ], a line that holds a comma needs quotes." * is_split
    script, unset = parse(lines), knobs.read_settings(parse(""))
    for knob, label in knobs.read_settings(script).items():
        if knob in searched and label != unset.get(knob):
            return f"This line sets {knob}, and would cancel that knob. List its values under space.{knob}."
    if script.find("nms_postprocess") or script.find("normalization"):
        return "This line changes what the model takes or gives. Put it in the script."
    return None


def _nearest_legal(params: dict[str, str], space: SpaceLists) -> dict[str, str]:
    legal = knobs.legal_combinations({knob: [params[knob], *labels] for knob, labels in space.items()})[1]
    if not legal:
        message = f"No variant is legal: {knobs.conflict(params)} Change one of them."
        raise AutotuneError(message, key=("space", COMPILER_EFFORT))
    return params | legal[0]


def _script_warnings(script: Script, space: SpaceLists, images: int) -> list[Finding]:
    warnings = []
    if "2" in space[OPTIMIZATION_LEVEL] and images < _IMAGES_TO_TUNE:
        warnings.append(
            f"Level 2 fine-tunes on the {images} calibration images that there are; Hailo advises "
            f"{_IMAGES_TO_TUNE}."
        )
    overriding = {
        line for level in space[OPTIMIZATION_LEVEL] for line in settings.overriding_lines(script, level)
    }
    for line in sorted(overriding if len(space[OPTIMIZATION_LEVEL]) > 1 else (), key=lambda line: line.start):
        warnings.append(
            f"The script's {settings.TUNING}({line.feature}) would cancel the searched {OPTIMIZATION_LEVEL}. "
            "Variants drop it where it overrides; the baseline keeps it."
        )
    if len(space[COMPRESSION_LEVEL]) > 1 and _sets_every_precision(script):
        warnings.append(
            f"The script sets every layer's precision, which cancels the searched {COMPRESSION_LEVEL}. Fix "
            "that knob at 0."
        )
    return [Finding("warning", warning) for warning in warnings]


def _sets_every_precision(script: Script) -> bool:
    by_wildcard = any(
        line.get("precision_mode") and line.feature.strip("{}").rpartition("/")[2] in ("*", "conv*")
        for line in script.find("quantization_param")
    )
    return by_wildcard or script.setting(settings.CONFIG, "auto_16bit_weights_ratio") in ("1", "1.0")


def describe(space: SpaceLists) -> str:
    searched = {knob: labels for knob, labels in space.items() if len(labels) > 1}
    return "; ".join(
        f"{knob} {len(labels) if knob.startswith(knobs.EXTRA) else ' '.join(labels)}"
        for knob, labels in searched.items()
    )
