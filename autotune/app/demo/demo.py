"""The demo's inputs, and what it does and says after its search."""

import json
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from autotune.app.demo.mobilenet import MobileNetV3
from autotune.builder.compilers.registry import COMPILERS
from autotune.builder.config.flags import Options
from autotune.errors import AutotuneError
from autotune.output.export.runnable import SCRIPT
from autotune.output.export.trial import export_trial
from autotune.output.text import commands
from autotune.output.text.lines import Command
from autotune.search.results.ranking import Ranking
from autotune.search.study.reader import Study
from autotune.values import rounded_down

MODEL = "timm/mobilenetv3_small_100.lamb_in1k"
_NAMES_FROM = "microsoft/resnet-50"  # it has the same ImageNet classes, and timm's files name none
# From scikit-image, which lists each as CC0. Each shows one of the model's classes.
PHOTOS = ("coffee.png", "chelsea.png", "camera.png")
WHOLE_PHOTO = PHOTOS[0]
_CROPS_EACH = 64
_SEARCH = """\
model: mobilenetv3.onnx
arch: {arch}
calibration:
  data: photos
  mean: [123.675, 116.28, 103.53]
  std: [58.395, 57.12, 57.375]
  fit: crop
space:
  resolution: [native, 160x160, 128x128, 96x96]
  compression_level: [0, 2, 4]
budget:
  trials: {trials}
"""
_CLASSES_SHOWN = 3


def write_demo(folder: Path, arch: str, trials: int) -> Path:
    """Returns the search file."""
    skimage = find_spec("skimage")
    if not (skimage and skimage.origin and find_spec("huggingface_hub") and find_spec("safetensors")):
        raise AutotuneError(
            'The demo needs a few more packages. In the autotune checkout, run: pip install ".[demo]"'
        )
    from safetensors.numpy import load_file

    weights = load_file(_download(MODEL, "model.safetensors"))
    synonyms = json.loads(_download(_NAMES_FROM, "config.json").read_bytes())["id2label"]
    names = [synonyms[str(number)].partition(",")[0] for number in range(len(synonyms))]
    source = Path(skimage.origin).with_name("data")
    (folder / "photos").mkdir(parents=True, exist_ok=True)
    onnx.save(MobileNetV3(weights).model(names), folder / "mobilenetv3.onnx")
    _write_crops(source, folder / "photos")
    shutil.copyfile(source / WHOLE_PHOTO, folder / WHOLE_PHOTO)
    (folder / "search.yaml").write_text(_SEARCH.format(arch=arch, trials=trials))
    return folder / "search.yaml"


def _download(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # the hub's client raises many types for a network fault
        reason = str(error).partition("\n")[0][:200]
        raise AutotuneError(
            f"{repository} could not be fetched from Hugging Face ({reason}). Check the network."
        ) from None


def _write_crops(source: Path, folder: Path) -> None:
    random = np.random.default_rng(0)
    for name in PHOTOS:
        with Image.open(source / name) as photo:
            for index in range(_CROPS_EACH):
                side = int(min(photo.size) * random.uniform(0.5, 1))
                left, top = (int(random.integers(extent - side + 1)) for extent in photo.size)
                crop = photo.convert("RGB").crop((left, top, left + side, top + side)).resize((256, 256))
                crop.save(folder / f"{Path(name).stem}-{index}.jpg", quality=92)


def hand_over(study: Study, ranking: Ranking, folder: Path) -> Iterator[str]:
    """Export the winner into the demo's folder, and run the export on a photo."""
    export = folder / "winner"
    yield "The demo now exports the winner, and runs its float model on a photo:"
    yield commands.export(study, ranking.goal, str(export))
    export_trial(study, ranking, export, Options())
    arguments = [str(export / SCRIPT), "--cpu", str(folder / WHOLE_PHOTO)]
    yield Command(f"  python3 {shlex.join(arguments)}")
    ran = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if ran.returncode:
        raise AutotuneError(f"{arguments[0]} failed: {ran.stderr.strip()}")
    best = json.loads(ran.stdout)[:_CLASSES_SHOWN]
    yield "It answers: " + ", ".join(f"{each['label']} {each['score']:.0%}" for each in best)


def limits(study: Study, ranking: Ranking) -> Iterator[str]:
    yield f"The accuracy is an estimate, from the top class on crops of only {len(PHOTOS)} photos."
    if ranking.winner and (agreement := ranking.winner.score.agreement) is not None:
        yield f"Over all scores, the winner's agreement with the float model is {rounded_down(agreement, 3)}."
    if not COMPILERS[study.spec.compiler].makes_hef:
        yield "autotune's own quantizer rounded the model. Hailo's may lose more or less."
        yield (
            "No HEF was built. The FPS is a rough estimate, which jumps when 4-bit weights "
            "make a model small enough for one context."
        )
