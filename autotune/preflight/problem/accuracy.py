"""How a model's accuracy is scored, and which minimum applies when the user states none."""

from collections.abc import Sequence

from autotune.builder.config.schema import ACCURACY_MINIMUMS, DEFAULT_MINIMUM, Goal, SearchFile
from autotune.builder.scoring.score import OWN_SCORE, AccuracySpec
from autotune.builder.scoring.stage import measure_with_labels
from autotune.data.dataset import Dataset
from autotune.data.metrics.labelled import MeanAveragePrecision
from autotune.data.metrics.measures import estimate_for
from autotune.errors import AutotuneError
from autotune.findings import Finding
from autotune.preflight.problem.source_model import OnnxSource, SourceModel
from autotune.runtime.inputs import InputSpec
from autotune.runtime.tasks.base import Labels, TaskSpec
from autotune.runtime.tasks.registry import detects, task_name


def usable_labels(
    search: SearchFile, model: SourceModel, dataset: Dataset, spec: InputSpec
) -> tuple[Sequence[Labels] | None, list[Finding]]:
    """The labels to score on. Raises if they do not fit the float model."""
    if search.goal.score_command or not (dataset.labels and isinstance(model, OnnxSource)):
        return None, []
    labelled = model.with_labels(dataset)
    if not (why := labelled.why_other_classes(spec, len(model.class_names)) or labelled.why_near_zero(spec)):
        return dataset.labels, []
    # Labels that merely lie in a folder of calibration photos may be for another model.
    if search.validation or not search.calibration.data.is_dir() or not model.for_chip:
        raise AutotuneError(why, key=("validation",) if search.validation else ())
    return None, [Finding("warning", f"The labels are not used. {why}")]


def choose_accuracy(
    goal: Goal,
    model: SourceModel,
    dataset: Dataset,
    inputs: list[InputSpec],
    task: TaskSpec,
    labels: Sequence[Labels] | None,
) -> tuple[AccuracySpec | None, list[Finding]]:
    name = task_name(task)
    if not isinstance(model, OnnxSource):
        return None, [Finding("warning", "Labels cannot score a TFLite model.")] if dataset.labels else []
    if goal.score_command:
        return AccuracySpec(basis="score_command", task=name, metric=OWN_SCORE), []
    if labels and (measure := measure_with_labels(name, labels)):
        only_boxes = (
            isinstance(measure, MeanAveragePrecision) and measure.kinds == ("box",) and name != "detection"
        )
        warning = Finding(
            "warning", f"The labels hold only boxes, so the rest of the task '{name}' is not scored."
        )
        return AccuracySpec(basis="labels", task=name, metric=measure.name), [warning] * only_boxes
    findings = (
        [Finding("warning", f"The labels cannot score the task '{name}', so they are not used.")]
        if labels
        else []
    )
    if not (estimate := estimate_for(name)):
        return None, findings
    if detects(task) and not model.has_sure_boxes(dataset, inputs, task):
        why = "The float model is sure of too few boxes for an estimate. Give labels with --val."
        return None, [*findings, Finding("warning", why)]
    return AccuracySpec(basis="estimate", task=name, metric=estimate.name), findings


def with_default_minimum(goal: Goal, accuracy: AccuracySpec | None) -> tuple[Goal, str | None, list[Finding]]:
    """The goal that applies, and the key of its minimum if the user did not state that."""
    stated = {key: getattr(goal, key) for key in ACCURACY_MINIMUMS if key in goal.model_fields_set}
    has_measure, findings = accuracy and accuracy.basis != "score_command", []
    default = None if stated else "min_accuracy_kept" if has_measure else "min_agreement"
    if accuracy is None and (minimum := stated.pop("min_accuracy_kept", None)) is not None:
        stated.setdefault("min_agreement", min(minimum, 1))
        why = "This search has no measure of accuracy, so min_accuracy_kept does not apply."
        findings.append(Finding("warning", f"{why} The goal has min_agreement: {stated['min_agreement']}."))
    minimums = dict.fromkeys(ACCURACY_MINIMUMS) | ({default: DEFAULT_MINIMUM} if default else stated)
    return goal.model_copy(update=minimums), default, findings
