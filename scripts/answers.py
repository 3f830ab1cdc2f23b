"""Real models' answers on labelled photos, in float and in the preview's quantizer, for the benchmarks.

Everything goes through the product's own decoders. The answers are kept in a folder, since they take long.
"""

import csv
import json
import pickle
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw
from safetensors.numpy import load_file

from autotune import values
from autotune.app.demo.mobilenet import MobileNetV3
from autotune.builder.compilers.rough_fps import estimator
from autotune.model import onnx_file
from autotune.model.cuts import cut_at, propose_cuts
from autotune.model.graph import Graph, fold
from autotune.model.quantization.layers import Network, Precision
from autotune.model.quantization.quantizer import Quantizer
from autotune.model.quantization.ranges import measure
from autotune.model.resize import at_size
from autotune.model.runner import Runner
from autotune.model.workload import Workload
from autotune.runtime import photos
from autotune.runtime.tasks import boxes, registry
from autotune.runtime.tasks.base import Labels, Prediction, TaskSpec, View

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
# COCO's category ids of the 20 VOC classes, and the ids that COCO leaves out.
VOC = (5, 2, 16, 9, 44, 6, 3, 17, 62, 21, 67, 18, 19, 4, 1, 64, 20, 63, 7, 72)
COCO_IDS = [number for number in range(1, 91) if number not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
STEM, RESNET = "stem", "resnet18"
PRECISIONS = {
    "8 bits": {},
    "20% in 4 bits": {"share_4bit": 0.2},
    "40% in 4 bits": {"share_4bit": 0.4},
    "60% in 4 bits": {"share_4bit": 0.6},
    "bias correction": {"correct_bias": True},
    "clipping": {"layers_clipped": ("{*}",)},
    "16-bit stem": {"layers_16bit": STEM},
    "16-bit stem, clipping": {"layers_16bit": STEM, "layers_clipped": ("{*}",)},
    "16-bit stem, 20% in 4 bits": {"layers_16bit": STEM, "share_4bit": 0.2},
}


@dataclass
class Case:
    file: str
    task: str
    sizes: list[str]  # the first counts as native
    variants: list[tuple[int, str]]  # a place in `sizes`, and a precision
    is_for_tuning: bool = False
    most: int | None = None  # photos
    cache: Path = Path("results/answers")

    @cached_property
    def samples(self) -> list[tuple[Image.Image, Labels]]:
        if self.task == "classification":
            rows = csv.DictReader((DATA / "imagenet" / "labels.csv").read_text().splitlines())
            found = [(_photo(DATA / "imagenet" / "photos" / row["file"]), int(row["class"])) for row in rows]
            return [(image, Labels(size, np.array([number]))) for (image, size), number in found]
        read = _with_boxes if self.task == "detection" else self._with_polygons
        return list(filter(None, map(read, sorted(DATA.glob("coco/images/*/*.jpg")))))[: self.most]

    def _with_polygons(self, file: Path) -> tuple[Image.Image, Labels] | None:
        (image, size), rows = _photo(file), _rows("polygons", file)
        outlines = [(int(row[0]), np.reshape(row[1:], (-1, 2))) for row in rows]
        if self.task == "segmentation":
            places = [[*points.min(0), *points.max(0)] for _, points in outlines]
            masks = [[(points * size[::-1]).ravel().tolist()] for _, points in outlines]
            classes = np.array([COCO_IDS.index(number) for number, _ in outlines], int)
            return (image, Labels(size, classes, np.array(places), masks=masks)) if rows else None
        drawn = Image.new("L", image.size)
        for number, points in (each for each in outlines if each[0] in VOC):
            ImageDraw.Draw(drawn).polygon((points * size[::-1]).ravel().tolist(), VOC.index(number) + 1)
        class_map = np.asarray(drawn)
        return (image, Labels(size, np.unique(class_map), class_map=class_map)) if class_map.any() else None

    def graph(self, size: str) -> Graph:
        graph = fold(resnet18() if self.file == RESNET else onnx_file.read_onnx(DATA / "models" / self.file))
        return graph if str(graph.size) == size else at_size(graph, values.size(size))

    def inputs(self, graph: Graph, view: View | None = None, count: int | None = None):
        index = map(json.loads, (DATA / "models" / "index.jsonl").read_text().splitlines())
        file = "mobilenetv3_small.onnx" if self.file == RESNET else self.file  # which takes the same input
        steps = next(each for each in index if each["file"] == file)["preprocessing"]
        for image, labels in self.samples[:count]:
            pixels = photos.fitted(image, labels.size, graph.size, steps["fit"], view)
            pixels = pixels[..., :: -1 if steps["channels"] == "bgr" else 1]
            pixels = (pixels - np.float32(steps["mean"])) / np.float32(steps["std"])
            pixels = pixels.transpose(2, 0, 1) if graph.shapes[graph.inputs[0]][1] == 3 else pixels
            yield (
                {graph.inputs[0]: pixels[None]},
                photos.placement(labels.size, graph.size, steps["fit"], view),
            )

    def answers(
        self, size: str, precision: str = "", view: View | None = None
    ) -> tuple[list[Prediction], float]:
        """The predictions, in float if no precision is named, and the rough FPS on a Hailo-8L."""
        view = None if view == View() else view
        path = self.cache / f"{self.file} {size} {precision} {view and view.scale}.pickle"
        if not path.exists():
            self.cache.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pickle.dumps(self._answers(self.graph(size), precision, view)))
        return pickle.loads(path.read_bytes())

    def _answers(self, graph: Graph, precision: str, view: View | None) -> tuple[list[Prediction], float]:
        run, fps = Runner(graph.whole()), 0.0
        shape, metadata = (*graph.size, 3), onnx_file.metadata(graph.origin)
        layout = registry.recognize_layout(run(next(self.inputs(graph))[0]), shape, metadata)
        task = registry.task_for(TaskSpec(layout, 0.2, 0.7))
        if precision:
            run, fps = self.quantized(graph, dict(PRECISIONS[precision]))
        found = [task.decode(run(inputs), graph.size, place) for inputs, place in self.inputs(graph, view)]
        if self.task == "semantic":  # only the classes are scored
            found = [Prediction(each.values[:1], each.parts) for each in found]
        return found, fps

    def quantized(self, graph: Graph, settings: dict):
        network = Network(cut_at(graph, next(iter(propose_cuts(graph).values()))))
        if settings.get("layers_16bit") == STEM:
            settings["layers_16bit"] = tuple(layer.name for layer in network.layers if layer.weights)[:8]
        precision, cut = Precision(equalize=True, **settings), network.cut
        samples = (inputs for inputs, _ in self.inputs(graph, count=32))
        quantizer = Quantizer(
            network, measure(graph, cut.ends, samples, 32, precision.layers_clipped), precision
        )
        body, tail = Runner(quantizer.body(), optimize=False), Runner(cut.tail()) if cut.tail_nodes else dict
        wide = network.named(precision.layers_16bit)
        operations = graph.cost(cut.body_nodes)[1] + network.extra_operations(
            wide, network.wide_tensors(wide)
        )
        weight_bytes = sum(count * quantizer.bits[name] / 8 for name, count in network.weight_counts.items())
        variant = Workload("plain", weight_bytes, operations, 3 * graph.size.height * graph.size.width)
        fps = estimator("hailo8l").estimate(Workload("detector", 3e6, 9e9, 1.2e6), variant, 1).fps
        return lambda inputs: tail(body(inputs)), fps


def resnet18() -> onnx.ModelProto:
    """timm's ResNet-18, built with the demo's helpers."""
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    net = MobileNetV3(weights)
    tensor = net._conv("images", "conv1", "bn1", "Relu", 2)
    tensor = net._op("MaxPool", "maxpool", tensor, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for name in (f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)):
        shrinks = f"{name}.downsample.0.weight" in weights
        inner = net._conv(tensor, f"{name}.conv1", f"{name}.bn1", "Relu", 2 if shrinks else 1)
        inner = net._conv(inner, f"{name}.conv2", f"{name}.bn2")
        tensor = (
            net._conv(tensor, f"{name}.downsample.0", f"{name}.downsample.1", "", 2) if shrinks else tensor
        )
        tensor = net._op("Relu", f"{name}.act", net._op("Add", f"{name}.add", tensor, inner))
    return net.finished(tensor, 224, (weights["fc.weight"], weights["fc.bias"]))


def _photo(file: Path) -> tuple[Image.Image, values.Size]:
    return photos.decode(file.read_bytes())


def _rows(folder: str, photo: Path) -> list[list[float]]:
    text = DATA / "coco" / folder / photo.parent.name / f"{photo.stem}.txt"
    lines = text.read_text().splitlines() if text.exists() else []
    return [list(map(float, line.split())) for line in lines if line.strip()]


def _with_boxes(file: Path) -> tuple[Image.Image, Labels]:
    (image, size), rows = _photo(file), np.reshape(_rows("labels", file), (-1, 5))
    return image, Labels(size, rows[:, 0].astype(int), boxes.corners(rows[:, 1:]))


_USUAL = [
    (0, "8 bits"),
    (0, "clipping"),
    (0, "20% in 4 bits"),
    (1, "8 bits"),
    (1, "40% in 4 bits"),
    (2, "8 bits"),
]
_FRAGILE = [
    *(
        (0, name)
        for name in ("clipping", "16-bit stem", "16-bit stem, clipping", "16-bit stem, 20% in 4 bits")
    ),
    *((size, "16-bit stem, clipping") for size in (1, 2)),
]
_AT_ONE_SIZE = [(0, "8 bits"), (0, "20% in 4 bits"), (0, "60% in 4 bits")]
CASES = [
    Case("nanodet_m_320.onnx", "detection", ["320x320", "256x320", "288x288"], _USUAL, is_for_tuning=True),
    Case(
        "mobilenetv3_small.onnx",
        "classification",
        ["224x224", "192x192", "160x160"],
        _FRAGILE,
        is_for_tuning=True,
    ),
    Case(RESNET, "classification", ["224x224", "192x192"], [*_AT_ONE_SIZE, (1, "8 bits")]),
    Case("fastestdet.onnx", "detection", ["352x352", "320x352", "320x320"], _USUAL),
    Case("yolov5n_fp16.onnx", "detection", ["416x416", "320x416", "384x384"], _USUAL, is_for_tuning=True),
    Case("yolox_nano.onnx", "detection", ["416x416", "320x416", "384x384"], _FRAGILE),
    Case("yolov8n.onnx", "detection", ["320x320", "256x320", "288x288"], _USUAL),
    Case("yolov8n-seg.onnx", "segmentation", ["320x320"], _AT_ONE_SIZE),
    Case("deeplabv3_mnv2.onnx", "semantic", ["257x257"], _AT_ONE_SIZE, most=80),
]
