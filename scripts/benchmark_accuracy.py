"""Compare the true share of mAP50-95 that a smaller size keeps with its agreement and its estimate.

Three real detectors run in float on labelled COCO photos. The estimate never sees the labels.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from autotune import values
from autotune.data.metrics.measures import estimate_for, labelled_measure
from autotune.model import onnx_file
from autotune.model.graph import Graph, fold
from autotune.model.resize import at_size
from autotune.model.runner import Runner
from autotune.runtime import photos
from autotune.runtime.tasks import boxes, registry
from autotune.runtime.tasks.base import AGREEMENT, Labels, Placement, Prediction, TaskSpec, Tensors, View

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
SIZES = {
    "yolov5n_fp16.onnx": ["480x640", "512x512", "416x416", "320x320"],
    "yolox_nano.onnx": ["320x416", "352x352", "320x320", "256x256"],
    "nanodet_m_320.onnx": ["256x320", "288x288", "256x256", "192x192"],
}
MOST_ERROR = 0.03
USUAL_VIEW = View()


def read_sample(file: Path) -> tuple[Image.Image, Labels]:
    image, size = photos.decode(file.read_bytes())
    text = DATA / "coco" / "labels" / file.parent.name / f"{file.stem}.txt"
    rows = np.array(text.read_text().split() if text.exists() else [], float).reshape(-1, 5)
    return image, Labels(size, rows[:, 0].astype(int), boxes.corners(rows[:, 1:]))


def outputs_of(
    graph: Graph, images: list[Image.Image], steps: dict, view: View
) -> Iterator[tuple[Tensors, Placement]]:
    run, size = Runner(graph.between(graph.inputs, graph.outputs)), graph.size
    for image in images:
        place = view.placed(photos.placement(values.Size(image.height, image.width), size, steps["fit"]))
        canvas = Image.new("RGB", size[::-1], (114, 114, 114))
        canvas.paste(image.resize(place[2:], Image.Resampling.BILINEAR), place[:2])
        pixels = np.asarray(canvas, np.float32)[..., :: -1 if steps["channels"] == "bgr" else 1]
        pixels = (pixels - np.float32(steps["mean"])) / np.float32(steps["std"])
        yield run(dict.fromkeys(graph.inputs, pixels.transpose(2, 0, 1)[None])), place


def compare(entry: dict, images: list[Image.Image], truth: list[Labels], nms: list[float]) -> Iterator[list]:
    """Yield the true share kept, the agreement and the estimate of each size."""
    model, steps = onnx_file.read_onnx(DATA / "models" / entry["file"]), entry["preprocessing"]
    native = fold(model)
    first, _ = next(outputs_of(native, images, steps, USUAL_VIEW))
    spec = TaskSpec(registry.recognize_layout(first, (*native.size, 3), onnx_file.metadata(model)), *nms)
    if not registry.detects(spec):
        sys.exit(f"{entry['file']} is not recognized as a detector.")
    task, measure, estimate = (
        registry.task_for(spec),
        labelled_measure("detection", truth[0]),
        estimate_for("detection"),
    )

    def predict(graph: Graph, view: View = USUAL_VIEW) -> list[Prediction]:
        return [task.decode(each, graph.size, at) for each, at in outputs_of(graph, images, steps, view)]

    views = zip(*(predict(native, view) for view in estimate.views), strict=True)
    guessed = [estimate.reference(each, labels.size) for each, labels in zip(views, truth, strict=True)]

    def scores(found: list[Prediction]) -> np.ndarray:
        return np.array(
            [by.value(by.tally(found, labels)) for by, labels in ((measure, truth), (estimate, guessed))]
        )

    usual = predict(native)
    whole = scores(usual)
    print(f"{entry['file']} at {native.size}: mAP50-95 {whole[0]:.3f}")
    for size in SIZES[entry["file"]]:
        found = predict(at_size(native, values.size(size)))
        kept, estimated = scores(found) / whole
        row = [kept, task.score(found, usual)[AGREEMENT], estimated]
        print("  {}  true {:.3f}  agreement {:.3f}  estimate {:.3f}".format(size, *row), flush=True)
        yield row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=256)
    parser.add_argument("--nms", type=float, nargs=2, default=[0.01, 0.6], metavar=("SCORE", "IOU"))
    options = parser.parse_args()
    if not DATA.is_dir():
        sys.exit(f"This benchmark needs the reference data in {DATA}.")
    images, truth = zip(
        *map(read_sample, sorted(DATA.glob("coco/images/*/*.jpg"))[: options.photos]), strict=True
    )
    index = {
        each["file"]: each
        for each in map(json.loads, (DATA / "models" / "index.jsonl").read_text().splitlines())
    }
    rows = np.array([row for name in SIZES for row in compare(index[name], images, truth, options.nms)])
    agreement, estimate = np.abs(rows[:, 1:] - rows[:, :1]).mean(axis=0)
    print(f"Mean absolute error on {len(images)} photos: agreement {agreement:.3f}, estimate {estimate:.3f}")
    return int(estimate > MOST_ERROR)


if __name__ == "__main__":
    sys.exit(main())
