"""The recipe that a trial's parameters stand for. A trial stores it, so these rules may change."""

from autotune.builder.recipe import knobs, repairs
from autotune.builder.recipe.knobs import Params
from autotune.builder.recipe.recipe import Recipe
from autotune.hailo.alls import settings, syntax
from autotune.hailo.alls.commands import placements, stage_of
from autotune.hailo.alls.syntax import Script, parse
from autotune.search.study import trial
from autotune.search.study.spec import StudySpec

MOST_MEMORY = 0.9  # of the chip's; the compiler's own exhaustive search goes no higher
_SAMPLES_AT_LEVEL_1 = 64  # bias correction keeps each on the disk, about 90 MB for a YOLO


def recipe_for(spec: StudySpec, params: Params) -> Recipe:
    if _level(params) != "1":
        return without_needless_work(spec, plain_recipe(spec, params))
    remedies = (each for each in trial.remedies_of(params) if each != repairs.MORE_CALIBRATION)
    recipe = without_needless_work(spec, plain_recipe(spec, trial.with_remedies(params, remedies)))
    script = parse(recipe.script)
    if states_level_1(spec) or _samples_of(spec, script) <= _SAMPLES_AT_LEVEL_1:
        return recipe
    note = f"Level 1 uses {_SAMPLES_AT_LEVEL_1} samples, since it keeps each one on the disk."
    return recipe.model_copy(
        update={"script": _with_few_samples(script).text, "notes": [*recipe.notes, note]}
    )


def states_level_1(spec: StudySpec) -> bool:
    """Whether the user's own script asks for level 1, and so for its own number of samples there."""
    return settings.level_in(parse(spec.script)) == "1"


def bias_correction_samples(spec: StudySpec) -> int:
    """The most samples that a trial at level 1 keeps on the disk."""
    return _samples_of(spec, parse(recipe_for(spec, {**spec.baseline, knobs.OPTIMIZATION_LEVEL: "1"}).script))


def plain_recipe(spec: StudySpec, params: Params) -> Recipe:
    """The user's script and the trial's choices, without the lines that would work against those."""
    params, remedies = {**params, knobs.OPTIMIZATION_LEVEL: _level(params)}, trial.remedies_of(params)
    script, dropped = parse(spec.script), spec.overriding_lines(params)
    notes = [
        f"Dropped `{' '.join(script.source(line).split())}`: "
        f"it would override {knobs.OPTIMIZATION_LEVEL} {params[knobs.OPTIMIZATION_LEVEL]}."
        for line in dropped
    ]
    extra = "\n".join(lines for knob, lines in params.items() if knob.startswith(knobs.EXTRA) and lines)
    own = _own_choices(spec)
    requantized = (
        dropped
        or remedies
        or any(params[knob] != own[knob] for knob in (knobs.OPTIMIZATION_LEVEL, knobs.COMPRESSION_LEVEL))
        or "optimize" in map(stage_of, parse(extra).statements)
        or set(trial.repairs_of(params)) - {repairs.FORCED_CONTEXTS, repairs.NO_PLACEMENTS}
    )
    script = syntax.append(syntax.without(script, dropped), extra)
    if (placed := placements(script)) and (requantized or trial.graph_of(params) != spec.base_graph):
        script = syntax.without(script, placed)
        notes.append(
            f"Dropped {len(placed)} placement lines. They fit only the graph and quantization that they "
            "were made for."
        )
    return Recipe(
        arch=spec.arch,
        net_name=spec.net_name,
        resolution=params[knobs.RESOLUTION],
        start_nodes=spec.start_nodes,
        end_nodes=spec.cuts[params[knobs.END_NODES]],
        parts=spec.splits.get(params[knobs.END_NODES], []),
        on_host=repairs.host_nodes(trial.repairs_of(params)),
        rewrites=spec.rewrites,
        sigmoid_after=spec.sigmoid_after,
        settings={knob: params[knob] for knob in knobs.SCRIPT_KNOBS if knob in params},
        script=script.text,
        nms_config=spec.nms_config,
        add_nms=params[knobs.END_NODES] in spec.heads,
        repairs=[
            *(each for each in trial.repairs_of(params) if not repairs.host_nodes([each])),
            *(each for each in remedies if each in repairs.REMEDIES),
        ],
        **trial.recipe_fields(remedies),
        script_end_nodes=spec.cuts[spec.base_graph[1]] if spec.script_file or extra else None,
        notes=notes,
    )


def without_needless_work(spec: StudySpec, recipe: Recipe) -> Recipe:
    """Set what the script leaves open."""
    script, chosen, notes = parse(recipe.script), dict(recipe.settings), list(recipe.notes)
    has_count = repairs.MORE_CALIBRATION in recipe.repairs or _stated_samples(script)
    if chosen[knobs.OPTIMIZATION_LEVEL] == "1" and not has_count:
        script = _with_few_samples(script)
    # Without NMS the emulator gives the SNR, and the noise analysis can use up the machine's memory.
    if not (recipe.add_nms or settings.has_nms(script) or settings.noise_analysis_policy(script)):
        script = repairs.apply_repair(script, repairs.NO_NOISE_ANALYSIS, {})
    share = knobs.utilization_of(chosen[knobs.MAX_UTILIZATION])
    is_high = share.keys() == {"all"} and share["all"] > MOST_MEMORY
    if is_high and chosen[knobs.MAX_UTILIZATION] != _own_choices(spec)[knobs.MAX_UTILIZATION]:
        chosen[knobs.MAX_UTILIZATION] = knobs.utilization_label({**share, "memory": MOST_MEMORY})
        notes.append(f"The chip's memory is limited to {MOST_MEMORY}, as in the compiler's own search.")
    return recipe.model_copy(update={"script": script.text, "settings": chosen, "notes": notes})


def _level(params: Params) -> str:
    return next(
        (trial.LEVELS[each] for each in trial.remedies_of(params) if each in trial.LEVELS),
        params[knobs.OPTIMIZATION_LEVEL],
    )


def _own_choices(spec: StudySpec) -> dict[str, str]:
    return {**spec.baseline, **knobs.read_settings(parse(spec.script))}


def _stated_samples(script: Script) -> str | None:
    return script.setting(settings.CONFIG, "calibset_size", "calibration")


def _samples_of(spec: StudySpec, script: Script) -> int:
    return min(spec.calibration_count, int(settings.number(_stated_samples(script)) or _SAMPLES_AT_LEVEL_1))


def _with_few_samples(script: Script) -> Script:
    return syntax.set_argument(
        script, settings.CONFIG, "calibset_size", str(_SAMPLES_AT_LEVEL_1), "calibration"
    )
