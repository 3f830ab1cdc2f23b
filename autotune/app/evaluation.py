"""`autotune eval`: the float model's accuracy at each resolution, or an export's on the chip."""

import json
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx

from autotune import values
from autotune.app.listener import Listener, stopping_on_signals
from autotune.app.single_build import as_search, own_script, require_own_command
from autotune.builder.builder import Builder
from autotune.builder.chip.check import CheckError, ChipChecker
from autotune.builder.config.flags import Flags
from autotune.builder.config.loader import is_model, load_search, refuse_other_file
from autotune.builder.config.recipe_file import RecipeFile, read_recipe_file
from autotune.builder.pipeline import numbered
from autotune.builder.recipe.recipe import Recipe
from autotune.builder.scoring.score import Score
from autotune.builder.spec import BuildSpec
from autotune.builder.stages.stage import Input, Interrupted
from autotune.errors import AutotuneError
from autotune.files import file_hash, require_file, scratch_folder_here
from autotune.findings import Finding
from autotune.hailo.alls import nms
from autotune.hailo.alls.settings import has_nms
from autotune.hailo.alls.syntax import Script, parse, read_script_text
from autotune.hailo.device.meter import connect
from autotune.hailo.device.remote_hef import find_python
from autotune.model import onnx_file
from autotune.model.cuts import AFTER_SIGMOID
from autotune.model.graph import HIGHEST_IR_VERSION, fold
from autotune.model.resize import at_size
from autotune.output.export.target import record_in
from autotune.output.text.terminal_table import Scores
from autotune.preflight.problem.float_model import examine, nms_thresholds
from autotune.preflight.problem.source_model import OnnxSource
from autotune.runtime.model import MANIFEST
from autotune.runtime.steps import Entry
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
            scores[resolution] = score = builder.score_in_float(
                resolution, listener.progress, [spec.held_out_count]
            )
            if score.failure:
                raise AutotuneError(f"The model could not be scored at {resolution}. {score.failure.summary}")
    return spec, scores


def score_export(
    folder: Path, flags: Flags, listener: Listener, *, trust: bool
) -> tuple[BuildSpec, dict[str, Score]]:
    """Score the export on all the validation data. The result has one entry, for its resolution."""
    file, origin = read_recipe_file(folder, flags)
    count = len(file.parts) or 1
    hefs = [folder / f"model{numbered(number, count)}.hef" for number in range(1, count + 1)]
    _require_usable(folder, hefs, flags)
    require_own_command(file, origin, trust=trust)
    recipe, script = file.recipe(origin), parse(read_script_text(hefs[0].with_suffix(".alls")))
    with stopping_on_signals(listener), scratch_folder_here() as files:
        (files / "inputs").mkdir()
        model = _native_model(folder / "model.onnx", file, files, listener)
        search, origin = as_search(
            file, recipe, origin, model, replace(flags, calib=flags.calib or flags.val)
        )
        origin.flags["calibration", "data"] = "--val" if flags.val else "--calib"
        meter = connect(search.device, recipe.arch, None, listener.stop)
        python = find_python(meter, listener.stop)
        source = OnnxSource(search, origin, for_chip=False)  # nothing is calibrated
        examined = examine(search, origin, source, files / "inputs", own_script(recipe, origin))
        spec = _with_own_nms(examined.spec, script, recipe)
        scoring = Finding(
            "note", f"Scoring {spec.held_out_count} samples on the chip. {spec.accuracy_measure}"
        )
        for finding in (
            *(each for each in examined.findings if each.severity == "warning"),
            *meter.findings(),
            scoring,
        ):
            listener.notify(finding)
        copies = [Path(shutil.copy(hef, files / "inputs")) for hef in hefs]
        inputs = {copy.name: Input(f"inputs/{copy.name}", file_hash(copy)) for copy in copies}
        recipe = recipe.model_copy(update={"resolution": examined.resolutions[0]})
        checker = ChipChecker(Builder(spec, files, search.limits), meter, python, listener.stop)
        try:
            chip = checker.backend(_chip_steps(folder, hefs), recipe.resolution, script)
            score = checker.score(recipe, script, lambda job: (chip, inputs), [spec.held_out_count])
        except CheckError as error:
            raise AutotuneError(f"{folder} could not be scored on the chip: {error}.") from None
        except Interrupted:
            raise KeyboardInterrupt from None
    return spec, {recipe.resolution: score}


def _with_own_nms(spec: BuildSpec, script: Script, recipe: Recipe) -> BuildSpec:
    """A HEF returns no boxes under its threshold, so the float model gets the same one."""
    score, iou = nms_thresholds(nms.settings_in(script, recipe.nms_config), has_nms=has_nms(script))
    return spec.model_copy(update={"task": replace(spec.task, least_score=score, iou=iou)})


def _require_usable(folder: Path, hefs: list[Path], flags: Flags) -> None:
    if not any(hef.exists() for hef in hefs):
        raise AutotuneError(
            f"{folder} has no {hefs[0].name}. A preview's export has no HEF. "
            f"`autotune eval {folder / 'model.onnx'}` scores its float model."
        )
    if (folder / "model.tflite").exists():
        raise AutotuneError(
            "Only the DFC can run a TFLite model, so its export has no float model to compare."
        )
    if flags.resolution:
        raise AutotuneError("An export has one resolution. Leave out --resolution.")
    if not flags.device:
        raise AutotuneError(
            "An export is scored on the chip. Name the device with --device: local, or an SSH destination."
        )
    if not (flags.val or flags.calib):
        raise AutotuneError(
            "Name the data with --val: a data.yaml, a COCO JSON file, class folders or photos."
        )
    for hef in hefs:
        require_file(hef, "HEF")
        if record_in(folder).get(hef.name) not in (None, file_hash(hef)):
            raise AutotuneError(
                f"{hef} is damaged or was replaced: it is not the HEF that {MANIFEST} records. "
                "Copy the export again."
            )
    require_file(folder / "model.onnx", "model")


def _native_model(exported: Path, file: RecipeFile, scratch: Path, listener: Listener) -> Path:
    """The accuracy kept is a share of that at the native resolution, and an export's model has the HEF's."""
    if file.native_resolution == file.resolution:
        return exported
    with suppress(AutotuneError, ValueError):
        source = onnx_file.read_onnx(exported)
        model = at_size(fold(source), size := values.size(file.native_resolution)).whole(with_shapes=True)
        model.ir_version = min(source.ir_version, HIGHEST_IR_VERSION)
        for entry in model.metadata_props:
            entry.value = str(list(size)) if entry.key == "imgsz" else entry.value
        onnx.save(model, scratch / exported.name)
        return scratch / exported.name
    compared = f"so the HEF is compared with the float model at {file.resolution}"
    listener.notify(
        Finding("warning", f"{exported} cannot be resized to {file.native_resolution}, {compared}.")
    )
    return exported


def _chip_steps(folder: Path, hefs: list[Path]) -> list[Entry]:
    """The manifest's steps on the chip, for a tail that does not undo a sigmoid by itself."""
    try:
        steps = [
            each for each in json.loads((folder / MANIFEST).read_bytes())["pipeline"] if each["on"] == "chip"
        ]
        for step, hef in zip(steps, hefs, strict=True):
            step["hef"] = hef.name
            for port in (each for each in step["outputs"] if each["tensor"].endswith(AFTER_SIGMOID)):
                port.update(tensor=port["tensor"].removesuffix(AFTER_SIGMOID), activation="sigmoid")
    except (OSError, ValueError, KeyError, TypeError):
        raise AutotuneError(f"{folder / MANIFEST} is missing or damaged. Copy the export again.") from None
    return steps
