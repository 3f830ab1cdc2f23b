"""The demo's inputs, and what it does and says after its search."""

import json
import subprocess
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from autotune.app.demo.mobilenet import MobileNetV3
from autotune.builder.config.flags import Options
from autotune.errors import AutotuneError
from autotune.model.runner import Runner
from autotune.output.export.runnable import SCRIPT
from autotune.output.export.trial import export_trial
from autotune.runtime.tasks.base import Array
from autotune.search.results.ranking import Ranking
from autotune.search.study.reader import Study

MODEL = "timm/mobilenetv3_small_100.lamb_in1k"
PHOTO = "digit.png"
_SIDES = (128, 112, 96, 80)  # the first is the model's own
_TO_VALIDATE, _TO_CALIBRATE = 640, 128
_NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
_SHARPNESS = 3  # turns the fitted scores, about -1 to 1, into logits
_MEAN, _STD = 114.0, 58.0
_SEARCH = f"""\
model: digits.onnx
arch: {{arch}}
calibration:
  data: train
  mean: {_MEAN}
  std: {_STD}
  fit: stretch
validation: val
space:
  resolution: [{", ".join(f"{side}x{side}" for side in _SIDES)}]
  compression_level: [0, 2]
budget:
  trials: {{trials}}
"""


def write_demo(folder: Path, arch: str, trials: int) -> Path:
    """Teach a pretrained network's last layer handwritten digits. Returns the search file."""
    if not all(map(find_spec, ("sklearn", "huggingface_hub", "safetensors"))):
        raise AutotuneError(
            'The demo needs a few more packages. In the autotune checkout, run: pip install ".[demo]"'
        )
    from safetensors.numpy import load_file
    from sklearn.datasets import load_digits

    weights, digits = load_file(_download(MODEL, "model.safetensors")), load_digits()
    order = np.random.RandomState(0).permutation(len(digits.target))
    shades = (255 - digits.images * 255 / 16).astype(np.uint8)
    images = {at: Image.fromarray(shades[at]).resize((128, 128), Image.Resampling.BICUBIC) for at in order}
    validating, training = order[:_TO_VALIDATE], order[_TO_VALIDATE:]
    for part, chosen in (("val", validating), ("train", training[:_TO_CALIBRATE])):
        for at in chosen:
            (own := folder / part / _NAMES[digits.target[at]]).mkdir(parents=True, exist_ok=True)
            images[at].save(own / f"{at}.png")
    images[validating[0]].save(folder / PHOTO)
    head = _fitted_head(weights, [images[at] for at in training], digits.target[training])
    model = MobileNetV3(weights).model(_SIDES[0], head)
    onnx.helper.set_model_props(model, {"names": json.dumps(_NAMES)})
    onnx.save(model, folder / "digits.onnx")
    (folder / "search.yaml").write_text(_SEARCH.format(arch=arch, trials=trials))
    return folder / "search.yaml"


def _fitted_head(
    weights: Mapping[str, Array], images: list[Image.Image], classes: Array
) -> tuple[Array, Array]:
    """It is fitted at several sizes, as training with random scales would."""
    from sklearn.linear_model import RidgeClassifier

    features = []
    for side in _SIDES:
        run = Runner(MobileNetV3(weights).model(side))
        for image in images:
            pixels = np.asarray(image.resize((side, side), Image.Resampling.BILINEAR), np.float32)
            [pooled] = run({"images": np.tile((pixels - _MEAN) / _STD, (1, 3, 1, 1))}).values()
            features.append(pooled[0])
    fitted = RidgeClassifier(alpha=30).fit(features, np.tile(classes, len(_SIDES)))
    return (_SHARPNESS * fitted.coef_).astype(np.float32), (_SHARPNESS * fitted.intercept_).astype(np.float32)


def _download(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # the hub's client raises many types for a network fault
        reason = str(error).partition("\n")[0][:200]
        raise AutotuneError(
            f"{repository} could not be fetched from Hugging Face ({reason}). Check the network."
        ) from None


def hand_over(study: Study, ranking: Ranking, folder: Path) -> str:
    """Export the winner into the demo's folder, run its float model on a photo, and say what it answers."""
    export = folder / "winner"
    export_trial(study, ranking, export, Options())
    command = [sys.executable, str(export / SCRIPT), "--cpu", str(folder / PHOTO)]
    ran = subprocess.run(command, capture_output=True, text=True)
    if ran.returncode:
        raise AutotuneError(f"{export / SCRIPT} failed: {ran.stderr.strip()}")
    best = json.loads(ran.stdout)[0]
    return f"Its export, winner/{SCRIPT}, reads {PHOTO} as: {best['label']} ({best['score']:.0%})."
