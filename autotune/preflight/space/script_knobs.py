"""The script knobs' choices, the baseline and the remedies, fitted to the script and the model."""

from collections.abc import Iterator
from dataclasses import dataclass

from autotune.builder.compilers.rough_fps import estimator
from autotune.builder.config.schema import SearchFile
from autotune.builder.context import Compiler
from autotune.builder.recipe import knobs, remedies, repairs
from autotune.builder.recipe.knobs import COMPILER_EFFORT, COMPRESSION_LEVEL, FPS_TARGET, OPTIMIZATION_LEVEL
from autotune.builder.recipe.remedies import can_apply, has_attention
from autotune.errors import AutotuneError
from autotune.findings import Finding
from autotune.hailo.alls import settings, syntax
from autotune.hailo.alls.checks import check_script
from autotune.hailo.alls.commands import placements, stage_of
from autotune.hailo.alls.syntax import Script, parse
from autotune.model.cuts import Cut
from autotune.model.graph import label
from autotune.model.heads import recognize_head
from autotune.model.workload import Workload
from autotune.search.study.trial import LAYERS_4BIT, LAYERS_16BIT, LAYERS_CLIPPED, LEVELS
from autotune.values import ARCHS_OF_DFC_3

IMAGES_OF_LEVEL = {"3": 256, "4": 1024}
_IMAGES_TO_TUNE = 1024
_USUAL_BATCH = 8
_LARGE_MODEL = 20_000_000  # parameters; the DFC compresses larger ones by default
SpaceLists = dict[str, list[str]]
_PLAIN_BOX, _BINNED_BOX = 4, 64  # channels of a box map, without and with DFL


@dataclass(frozen=True)
class SpaceContext:
    images: int
    parameters: int
    workload: Workload | None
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
    target, model = search.goal.min_fps, known.workload
    if model and not target:
        target = float(f"{estimator(search.arch).estimate(model, model, 1).fps:.2g}")
    defaults[FPS_TARGET] += [f"{target:g}"] if target else []
    if knobs.OPTIMIZE_FOR_BATCH in defaults:
        size = search.device.batch_size
        defaults[knobs.OPTIMIZE_FOR_BATCH].append(str(_USUAL_BATCH if size == "auto" else size))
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
        return space, baseline, [*findings, Finding("detail", note)]
    return space, baseline, findings + _script_warnings(script, space, known.images)


def default_script(normalization: str, cut: Cut | None) -> Script:
    """Return the script of a search that has none of its own."""
    return syntax.append(parse(normalization), remedies.DEFAULT_WIDE_OUTPUTS * has_one_to_one_head(cut))


def _knobs_in_use(search: SearchFile, script: Script, known: SpaceContext) -> list[knobs.Knob]:
    """An optional knob joins unasked only if the user has left both it and the compile knobs open."""
    listed = [knob for name, knob in knobs.SCRIPT_KNOBS.items() if getattr(search.space, name)]
    extras = (parse(lines) for choices in search.space.extra.values() for lines in choices)
    tunes_compiling = any(knob.affects == "compile" for knob in listed) or any(
        stage_of(statement) != "optimize" for extra in extras for statement in extra.statements
    )
    # Placement lines fit only the allocator settings that they were made with.
    suited = allocator_knobs(known.cut) + [knobs.OPTIMIZE_FOR_BATCH] * (search.device.batch_size != 1)
    if knobs.PARTIAL_ROW_BUFFERS in suited and search.arch not in ARCHS_OF_DFC_3:
        suited += [knobs.PARTITION] * (not script.find("context_switch_param"))
    suited = [] if tunes_compiling or placements(script) else suited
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
    for knob, choice in knobs.read_settings(script).items():
        if knob in searched and choice != unset.get(knob):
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
        f"{knob} {len(labels) if knob.startswith(knobs.EXTRA) else ' or '.join(labels)}"
        for knob, labels in searched.items()
    )


def allowed_remedies(search: SearchFile, script: Script, space: SpaceLists, known: SpaceContext) -> list[str]:
    if search.remedies == "off":
        return []
    # The user's own choices may set the same things as the script.
    extra = [lines for knob, choices in space.items() if knob.startswith(knobs.EXTRA) for lines in choices]
    script = parse("\n".join([script.text, *extra]))
    tunes = known.compiler.makes_hef and not search.space.optimization_level
    tunes = tunes and settings.level_in(script) is None and not settings.is_tuned(script)
    applies = {
        repairs.WIDE_OUTPUTS: True,
        repairs.MORE_CALIBRATION: True,
        repairs.TRANSFORMER_LINES: known.compiler.makes_hef and known.cut and has_attention(known.cut.graph),
        repairs.LONGER_TUNING: tunes,
    }
    allowed = [name for name, does in applies.items() if does and can_apply(script, name, known.images)]
    allowed += [name for name, level in LEVELS.items() if tunes and known.images >= IMAGES_OF_LEVEL[level]]
    if known.cut:  # only an ONNX model's layers can be ranked
        allowed += [
            LAYERS_16BIT,
            LAYERS_CLIPPED,
            *[LAYERS_4BIT] * (settings.compression_in(script) in (None, "0")),
        ]
    return allowed


def allocator_knobs(cut: Cut | None) -> list[str]:
    """Return the knobs that the Zoo sets for this kind of model. It does so for old and new chips alike."""
    if cut is None:
        return []
    if _has_box_maps(cut, _PLAIN_BOX) or _has_box_maps(cut, _BINNED_BOX) or recognize_head(cut):
        return [knobs.WIDTH_SPLITTER_DEFUSE]
    return [knobs.PARTIAL_ROW_BUFFERS] if has_attention(cut.graph) else []


def has_one_to_one_head(cut: Cut | None) -> bool:
    """Return whether the model ends like YOLO26: boxes without DFL, and the best cells in place of NMS."""
    if cut is None or not _has_box_maps(cut, _PLAIN_BOX):
        return False
    tail = {node.op_type for node in cut.tail_nodes}
    named_so = any("one2one" in label(cut.graph.producers[end]) for end in cut.ends)
    return ("TopK" in tail or named_so) and "NonMaxSuppression" not in tail


def _has_box_maps(cut: Cut, channels: int) -> bool:
    """Return whether several scales each end in a map with these channels, and in another map."""
    by_scale: dict[tuple[int, ...], list[int]] = {}
    for shape in (cut.graph.shapes[end] for end in cut.ends):
        if len(shape) == 4:
            by_scale.setdefault(shape[2:], []).append(shape[1])
    return sum(channels in maps and len(maps) > 1 for maps in by_scale.values()) > 1
