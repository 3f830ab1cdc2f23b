"""Starting from an earlier search of the model: its winner is built first, and its results steer the rest."""

import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import onnx

from autotune.builder.config.flags import NO_FLAGS
from autotune.builder.config.recipe_file import RECIPE_FILE, read_recipe_file
from autotune.builder.recipe import knobs, repairs
from autotune.builder.recipe.knobs import END_NODES, MAX_UTILIZATION, OPTIMIZATION_LEVEL, RESOLUTION, Params
from autotune.builder.recipe.recipe import Recipe
from autotune.findings import Finding
from autotune.model.quantization.layers import is_glob
from autotune.search.results.ranking import quantization_loss
from autotune.search.rules.history import History
from autotune.search.study import trial
from autotune.search.study.reader import Study, read_study, studies_in
from autotune.search.study.spec import EarlierTrial, StudySpec

_MOST_TRIALS, _MOST_FAILED = 32, 12
_ALIKE = 0.5  # the share of weight shapes that two models of one network have in common, at least


@dataclass(frozen=True)
class Reused:
    """What `--reuse` names: a study, a batch of them, or a recipe."""

    studies: list[Study] = field(default_factory=list)
    recipe: Recipe | None = None


def read_reused(path: Path) -> Reused:
    if (path / RECIPE_FILE).exists() or path.suffix.lower() in (".yaml", ".yml"):
        file, origin = read_recipe_file(path, NO_FLAGS)
        return Reused(recipe=file.recipe(origin))
    return Reused([read_study(each) for each in studies_in(path) or [path]])


def seeded(spec: StudySpec, reused: Reused, inputs: Path) -> tuple[StudySpec, list[Finding]]:
    """`inputs` holds the study's copy of the model."""
    trials: list[EarlierTrial] = []
    winner: Params | None
    if reused.recipe:
        winner = _params_of(spec, reused.recipe)
    elif study := _same_network(spec, reused.studies, inputs):
        history = History(study)
        trials = _earlier_trials(spec, history)
        winner = _with_our_cut(spec, study, history.leader.result.params) if history.leader else None
    else:
        return spec, [
            Finding("note", "No earlier study is of this network, so none steers the search.")
        ] * bool(reused.studies)
    first, notes = _within(spec, winner, inputs) if winner else (None, [])
    notes += ["The earlier winner is built first."] * bool(first)
    notes += [f"{len(trials)} earlier trials steer the search. They are not listed as results."] * bool(
        trials
    )
    is_baseline = first == spec.with_own_tuning(spec.baseline)
    update = {"earlier_winner": None if is_baseline else first, "earlier_trials": trials}
    return spec.model_copy(update=update), [Finding("note", note) for note in notes]


def _graph(spec: StudySpec, inputs: Path) -> onnx.GraphProto:
    """Empty for a TFLite model, and for a study that was copied without its files."""
    path = inputs / spec.model.name
    is_readable = path.is_file() and not spec.is_tflite
    return onnx.load(path, load_external_data=False).graph if is_readable else onnx.GraphProto()


def _weight_shapes(spec: StudySpec, inputs: Path) -> Counter[tuple[int, ...]]:
    """Retraining keeps them, apart from those of a head with other classes."""
    return Counter(tuple(each.dims) for each in _graph(spec, inputs).initializer if len(each.dims) > 1)


def _same_network(spec: StudySpec, studies: list[Study], inputs: Path) -> Study | None:
    """Of a batch, the study that is closest in its model, its name and its chip."""
    ours = _weight_shapes(spec, inputs) if studies else Counter()

    def closeness(study: Study) -> tuple[float, ...]:
        other, theirs = study.spec, _weight_shapes(study.spec, study.files / "inputs")
        shared = (ours & theirs).total() / max(ours.total(), theirs.total()) if ours and theirs else _ALIKE
        same_file = other.model.sha256 == spec.model.sha256, other.model.origin == spec.model.origin
        return shared, *same_file, other.name == spec.name, other.arch == spec.arch

    alike = [(close, study) for study in studies if (close := closeness(study))[0] >= _ALIKE]
    return max(alike, key=lambda each: each[0])[1] if alike else None


def _cut_with(spec: StudySpec, nodes: list[str], name: str) -> str:
    return next((cut for cut, own in spec.cuts.items() if set(own) == set(nodes)), name)


def _with_our_cut(spec: StudySpec, study: Study, params: Params) -> dict[str, str]:
    return {**params, END_NODES: _cut_with(spec, study.spec.cuts[params[END_NODES]], params[END_NODES])}


def _earlier_trials(spec: StudySpec, history: History) -> list[EarlierTrial]:
    """Values from another chip or compiler would mislead, so they are left out."""
    study = history.study
    if (study.spec.arch, study.spec.compiler) != (spec.arch, spec.compiler):
        return []
    scored = {result.trial for result in history.scored}
    failed = [row for row in history.failures if row.status == "failed"][:_MOST_FAILED]
    unbuilt = [row for row in history.ended if row.status == "pruned" and row.result.trial in scored]
    trials = []
    for row in (*history.built[:_MOST_TRIALS], *unbuilt[:_MOST_TRIALS], *failed):
        params = {**spec.baseline, **_with_our_cut(spec, study, row.result.params)}
        losses = {
            metric: quantization_loss(study, row.result, metric) for metric in ("agreement", "accuracy_kept")
        }
        if all(params[knob] in labels for knob, labels in spec.labels.items()):
            trials.append(
                EarlierTrial(
                    params={knob: params[knob] for knob in spec.space},
                    has_failed=row.status == "failed",
                    log_fps=history.known_log_fps.get(row.result.trial),
                    contexts=row.result.contexts,
                    losses={
                        metric: loss for metric, loss in losses.items() if loss and row.result.trial in scored
                    },
                )
            )
    return trials


def _params_of(spec: StudySpec, recipe: Recipe) -> dict[str, str]:
    """The choices that give a recipe. Its script holds the lines of the user's own knobs."""
    params = {
        **recipe.settings,
        RESOLUTION: spec.native if recipe.resolution == "native" else recipe.resolution,
        END_NODES: _cut_with(spec, recipe.end_nodes, spec.baseline[END_NODES]),
    }
    for knob in (knob for knob in spec.space if knob.startswith(knobs.EXTRA)):
        present = (lines for lines in spec.labels[knob] if lines.strip() in recipe.script)
        params[knob] = max(present, key=len, default=spec.baseline[knob])
    caps = params.get(MAX_UTILIZATION, "default")
    if caps not in spec.labels[MAX_UTILIZATION] and "all" in (shares := knobs.utilization_of(caps)):
        params[MAX_UTILIZATION] = str(shares["all"])  # a search adds the cap on memory by itself
    remedies, level = trial.remedies_in(recipe), params.get(OPTIMIZATION_LEVEL)
    if level not in spec.labels[OPTIMIZATION_LEVEL] and (
        slow := [n for n, own in trial.LEVELS.items() if own == level]
    ):
        remedies, params[OPTIMIZATION_LEVEL] = remedies + slow, max(spec.space[OPTIMIZATION_LEVEL], key=int)
    own_repairs = (repair for repair in recipe.repairs if repair not in repairs.REMEDIES)
    return trial.with_remedies(trial.with_repairs(params, own_repairs), remedies)


def _within(spec: StudySpec, winner: Params, inputs: Path) -> tuple[dict[str, str] | None, list[str]]:
    """The winner's parameters, as far as this search has them, and a note on each change."""
    params, notes = {}, []
    for knob, labels in spec.labels.items():
        params[knob] = wanted = winner.get(knob, spec.baseline[knob])
        if wanted not in labels:
            params[knob] = _nearest_size(spec, wanted) if knob == RESOLUTION else spec.baseline[knob]
            notes.append(
                f"This search does not have the earlier winner's {knob}, so it gets {params[knob] or 'none'}."
            )
    if conflict := knobs.conflict(params):
        return None, [f"The earlier winner does not fit this search: {conflict}"]
    names = {node.name for node in _graph(spec, inputs).node}
    remedies = [
        remedy
        for remedy in trial.remedies_of(winner)
        if trial.name_of(remedy) in spec.remedies
        and all(node in names or is_glob(node) for node in trial.nodes_of(remedy))
    ]
    if left_out := dict.fromkeys(
        trial.name_of(each) for each in trial.remedies_of(winner) if each not in remedies
    ):
        notes.append(
            f"Left out of the earlier winner, since this search or model lacks them: {', '.join(left_out)}."
        )
    fitting = [repair for repair in trial.repairs_of(winner) if _carries_over(repair, names)]
    if dropped := [repair for repair in trial.repairs_of(winner) if repair not in fitting]:
        notes.append(f"Left out of the earlier winner, since its layers may differ: {', '.join(dropped)}.")
    params = trial.with_remedies(trial.with_repairs(params, fitting), remedies)
    return spec.with_own_tuning(params) if trial.OWN_TUNING in winner else params, notes


def _carries_over(repair: str, nodes: set[str]) -> bool:
    """The DFC numbers its layers anew for each model, so the search must find such a repair again."""
    on_host = repairs.host_nodes([repair])
    return nodes.issuperset(on_host) if on_host else not repairs.layer_of(repair)


def _nearest_size(spec: StudySpec, size: str) -> str:
    return min(
        spec.space[RESOLUTION], key=lambda own: abs(math.log(spec.pixel_share(own) / spec.pixel_share(size)))
    )
