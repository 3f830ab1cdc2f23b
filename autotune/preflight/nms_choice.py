"""What a user must know before a search about the NMS that autotune adds, or does not add."""

from __future__ import annotations

from autotune.builder.spec import BuildSpec
from autotune.findings import Finding
from autotune.model.cuts import has_inexact_bins
from autotune.model.heads import Head
from autotune.preflight.source_model import SourceModel
from autotune.tasks.detection import Detection
from autotune.tasks.registry import detects, task_name
from autotune.tasks.tables import TOP_K

_NOTICEABLE = 0.03  # of an anchor's size
_NO_NMS = "The HEF will have no NMS"
_COST = "infer.py does it on the host, but `export --for` needs it in the HEF."


def nms_findings(model: SourceModel, spec: BuildSpec, *, is_off: bool) -> list[Finding]:
    """For a search whose script has no NMS of its own."""
    if not model.for_chip or not detects(spec.task):
        return []
    if spec.heads:
        return _rounded_anchors(next(iter(spec.heads.values())))
    if is_off:
        return [Finding("note", f"{_NO_NMS}, since nms is off.")]
    if task_name(spec.task) != Detection.name:
        return [Finding("note", f"{_NO_NMS}, since it would drop the masks, keypoints or angles.")]
    if spec.task.layout.kind in (TOP_K, "detr"):
        return [Finding("note", f"{_NO_NMS}, since the model chooses its boxes itself.")]
    if model.heads(spec.task.layout):
        why = "your script has no nms_postprocess line. To add it, set `nms: on` in a search file"
    elif model.first_cut and has_inexact_bins(model.first_cut):
        why = (
            "the weights of the model's DFL layer are not exactly 0, 1, 2 and so on, as after an earlier "
            "quantization. Export it again from the float checkpoint"
        )
    else:
        why = "the DFC's NMS cannot decode the layers at these end nodes in the way that the model does"
    return [Finding("warning", f"{_NO_NMS}, since {why}. {_COST}")]


def _rounded_anchors(head: Head) -> list[Finding]:
    moved = max(branch.rounded_by for branch in head.branches)
    note = (
        f"A HEF holds only whole anchors. Rounding changes one by {moved:.0%}, and so the size of its boxes. "
        "To avoid that, set nms: off."
    )
    return [Finding("note", note)] if moved > _NOTICEABLE else []
