"""Measure the true mAP that a COCO detector keeps when the ranking chooses its 16-bit or 4-bit layers.

The ranking runs as the product's own stages, on the training photos. pycocotools scores the other photos.
"""

import argparse
import contextlib
import io
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from autotune.builder.builder import Builder
from autotune.builder.compilers.registry import PREVIEW
from autotune.builder.config.loader import load_search
from autotune.builder.executors.local import LocalExecutor
from autotune.builder.recipe import knobs
from autotune.builder.scoring.samples import preprocessed
from autotune.builder.stages.cache import StageCache
from autotune.builder.stages.runner import StageRunner
from autotune.builder.stages.stage import StageProgress
from autotune.data.dataset import Dataset
from autotune.model.cuts import cut_at
from autotune.model.graph import fold
from autotune.model.onnx_file import read_onnx
from autotune.model.quantization.layers import Network, Precision
from autotune.model.quantization.quantizer import Quantizer
from autotune.model.quantization.ranges import CALIBRATION_SAMPLES, measure
from autotune.model.runner import Runner
from autotune.preflight.resolve import resolve
from autotune.runtime import photos
from autotune.runtime.tasks.registry import task_for
from autotune.search.study.recipes import recipe_for
from autotune.values import Size

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
SHARE_4BIT = 0.6
SWITCHES = {
    "off": "pre_quantization_optimization(equalization, policy=disabled)\n"
    "post_quantization_optimization(bias_correction, policy=disabled)\n",
    "on": "post_quantization_optimization(bias_correction, policy=enabled)\n",
}


class Validation:
    """The validation photos as the model takes them, with their true boxes."""

    def __init__(self, coco: Path, count: int, spec) -> None:
        self.spec, self.photos, boxes = spec, [], []
        for number, path in enumerate(sorted((coco / "images" / "val2017").iterdir())[:count]):
            image, first = Image.open(path).convert("RGB"), spec.inputs[0]
            size, labels = Size(image.height, image.width), coco / "labels" / "val2017" / f"{path.stem}.txt"
            pixels = photos.fitted(image, size, first.size, first.fit)
            self.photos.append((pixels[..., ::-1] if first.channels == "bgr" else pixels, size))
            for line in labels.read_text().splitlines() if labels.exists() else ():
                kind, x, y, width, height = map(float, line.split())
                box = np.array([x - width / 2, y - height / 2, width, height]) * (image.size * 2)
                place = {"image_id": number, "category_id": int(kind), "bbox": list(box), "iscrowd": 0}
                boxes.append({"id": len(boxes) + 1, "area": box[2] * box[3], **place})
        self.truth = COCO()
        images, kinds = ([{"id": at} for at in range(total)] for total in (len(self.photos), 80))
        self.truth.dataset = {"info": {}, "images": images, "categories": kinds, "annotations": boxes}

    def score(self, *steps: Runner) -> np.ndarray:
        """Return mAP50-95 and mAP50."""
        first, rows = self.spec.inputs[0], []
        task = task_for(replace(self.spec.task, least_score=0.01, iou=0.6))
        for number, (pixels, size) in enumerate(self.photos):
            tensors = {first.name: first.for_model(pixels)}
            for step in steps:
                tensors = step(tensors)
            found = task.decode(tensors, first.size, photos.placement(size, first.size, first.fit)).values[
                :100
            ]
            found[:, 2:4] -= found[:, :2]
            rows.append(np.insert(found * [*[size.width, size.height] * 2, 1, 1], 0, number, axis=1))
        with contextlib.redirect_stdout(io.StringIO()):
            self.truth.createIndex()
            scoring = COCOeval(self.truth, self.truth.loadRes(np.concatenate(rows)), "bbox")
            scoring.params.areaRng, scoring.params.maxDets = scoring.params.areaRng[:1], [100]
            scoring.evaluate()
            scoring.accumulate()
        precision = np.ma.masked_less(scoring.eval["precision"], 0)
        return np.array([precision.mean(), precision[0].mean()])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a file in the reference data's models/, such as yolox_nano.onnx")
    parser.add_argument("kind", choices=["activations", "4bit"])
    parser.add_argument("--resolution", default="native")
    parser.add_argument("--photos", type=int, default=128)
    parser.add_argument("--groups", type=int, nargs="*", default=[0, 1, 2, 3])
    parser.add_argument(
        "--switches",
        nargs="+",
        choices=SWITCHES,
        default=list(SWITCHES),
        help="equalization and bias correction",
    )
    options = parser.parse_args()
    if not DATA.is_dir():
        sys.exit(f"This benchmark needs the reference data in {DATA}.")
    index = map(json.loads, (DATA / "models" / "index.jsonl").read_text().splitlines())
    entry = next(each for each in index if each["file"] == options.model)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        (root / "inputs").mkdir()
        calibration = {"data": str(DATA / "coco" / "images" / "train2017"), **entry["preprocessing"]}
        space = {"resolution": options.resolution, "end_nodes": {"heads": entry["end_nodes"]}}
        written = {"model": str(DATA / "models" / options.model), "arch": "hailo8l"}
        (root / "search.yaml").write_text(json.dumps({**written, "calibration": calibration, "space": space}))
        search, origin = load_search(root / "search.yaml")
        spec = resolve(search, origin, root / "inputs", PREVIEW, lambda: PREVIEW.find(search.arch, None)).spec
        runner = StageRunner(StageCache(root), LocalExecutor(1, search.limits, None), search.limits.disk)
        builder = Builder(spec, PREVIEW, runner)
        size = spec.native if options.resolution == "native" else options.resolution
        recipe = recipe_for(spec, {**spec.baseline, knobs.RESOLUTION: size})
        graph = fold(read_onnx(root / builder.score_in_float(size, StageProgress()).folder / "model.onnx"))
        spec = spec.model_copy(update={"inputs": spec.inputs_at(size)})
        network, dataset = Network(cut_at(graph, recipe.end_nodes)), Dataset(root / spec.data.input.path)
        samples = preprocessed(dataset, dataset.calibration[:CALIBRATION_SAMPLES], spec.inputs)
        statistics = measure(graph, network.cut.ends, samples, CALIBRATION_SAMPLES)
        validation = Validation(DATA / "coco", options.photos, spec)
        exact = validation.score(Runner(graph.whole()))
        print(f"Float: mAP50-95 {exact[0]:.3f}, mAP50 {exact[1]:.3f}", flush=True)
        for switch in options.switches:
            before = sum(os.times()[2:4])
            changed = recipe.model_copy(update={"script": f"{recipe.script}\n{SWITCHES[switch]}"})
            ranking = builder.rank_layers(changed, StageProgress(), options.kind)
            print(
                f"Equalization and bias correction {switch}: "
                f"ranked in {sum(os.times()[2:4]) - before:.1f} CPU s"
            )
            if options.kind == "4bit":
                variants = {
                    "largest first": {"share_4bit": SHARE_4BIT},
                    "least sensitive first": {"layers_4bit": ranking.least_sensitive(SHARE_4BIT)},
                }
            else:
                for layer, left in list(zip(ranking.layers, ranking.error_left, strict=True))[:6]:
                    print(
                        f"  {layer.node}: error {layer.error:.3f}, cost {layer.cost:.2f}, "
                        f"left {left:.3f}, {layer.group}"
                    )
                variants = {
                    f"{count} groups": {
                        "layers_16bit": {node for each in ranking.layers[:count] for node in each.group}
                    }
                    for count in options.groups
                }
            for name, fields in variants.items():
                precision = Precision(**fields, equalize=switch == "on", correct_bias=switch == "on")
                quantizer = Quantizer(network, statistics, precision)
                kept = (
                    validation.score(Runner(quantizer.body(), optimize=False), Runner(network.cut.tail()))
                    / exact
                )
                print(
                    f"  {name}: {len(precision.layers_16bit)} layers in 16 bits, "
                    f"{quantizer.share_4bit:.2f} in 4 bits, "
                    f"keeps {kept[0]:.3f} of mAP50-95 and {kept[1]:.3f} of mAP50",
                    flush=True,
                )
    return 0


if __name__ == "__main__":
    sys.exit(main())
