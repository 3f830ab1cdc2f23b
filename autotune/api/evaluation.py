"""`autotune eval`: the float model's accuracy at each resolution, with no compiler and no study."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from autotune.api.export_evaluation import score_export
from autotune.api.signals import stopping_on_signals
from autotune.builder.spec import BuildSpec
from autotune.compilers.build import Builder
from autotune.config.flags import Flags
from autotune.config.loader import is_model, load_search
from autotune.config.other_files import refuse_other_file
from autotune.errors import AutotuneError
from autotune.files import scratch_folder_here
from autotune.findings import Finding
from autotune.preflight.float_model import examine
from autotune.preflight.source_model import OnnxSource
from autotune.render.float_scores import Scores
from autotune.search.session import Listener
from autotune.stages.stage import StageProgress
from autotune.values import ARCHS


def score_resolutions(
    source: Path, flags: Flags, listener: Listener, *, trust: bool = False
) -> tuple[BuildSpec, Scores]:
    """Score the float model on all the validation data. `source` is a model or a search file.

    For an export's folder, score its HEF on the chip.
    """
    if source.is_dir():
        return score_export(source, flags, listener, trust=trust)
    if flags.device or flags.device_python:
        raise AutotuneError("--device needs an export's folder. A model is scored in float, on this machine.")
    refuse_other_file(source)
    if is_model(source) and not (flags.val or flags.calib):
        raise AutotuneError(
            "Name the data with --val: a data.yaml, a COCO JSON file, class folders or photos."
        )
    # Neither a chip nor calibration data is used, but a search must name both.
    search, origin = load_search(source, replace(flags, arch=ARCHS[0], calib=flags.calib or flags.val))
    if flags.val:
        origin.flags["calibration", "data"] = "--val"
    if search.model.suffix.lower() == ".tflite":
        raise AutotuneError("Only the DFC can run a TFLite model. Export it to ONNX for `autotune eval`.")
    model = OnnxSource(search, origin, for_chip=False)
    with stopping_on_signals(listener), scratch_folder_here() as files:
        (files / "inputs").mkdir()
        examined = examine(search, origin, model, files / "inputs")
        for finding in examined.findings:
            listener.notify(finding)
        spec, scores = examined.spec, {}
        builder = Builder(spec, files, search.limits)
        for resolution in examined.resolutions:
            listener.notify(Finding("note", f"Scoring {resolution}."))
            scores[resolution] = score = builder.score_in_float(
                resolution, StageProgress(), [spec.held_out_count]
            )
            if score.failure:
                raise AutotuneError(f"The model could not be scored at {resolution}. {score.failure.summary}")
    return spec, scores
