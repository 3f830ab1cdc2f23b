"""Every command, the Python functions and infer.py, on a small and a large detector."""

import itertools
import os
import shutil
import sys

import cv2
import numpy as np
import onnx
import yaml
from onnx import helper, numpy_helper

from autotune.model import onnx_file
from autotune.model.graph import fold
from autotune.model.resize import at_size
from autotune.values import Size
from scripts.speed.timing import AUTOTUNE, DATA, bare_loop, show, timed
from tests.standins.device import StandinDevice
from tests.standins.dfc import StandinDfc

WIDE, DEEP = 512, 8


def large_model(path):
    """YOLOv8n at 640, with a side branch that brings it to YOLO11m's weights and operations.

    The branch adds almost nothing to its tensor, so the model still finds objects.
    """
    graph = at_size(fold(onnx_file.read_onnx(DATA / "models" / "yolov8n.onnx")), Size(640, 640))
    model, dice = graph.whole(), np.random.default_rng(0)
    nodes = list(model.graph.node)
    at = next(i for i, n in enumerate(nodes) if n.op_type == "Mul" and graph.shapes[n.output[0]][2] == 40)
    tensor, branch = nodes[at].output[0], []
    source = nodes[at].output[0] = "before"
    widths = [graph.shapes[tensor][1], *[WIDE] * DEEP, graph.shapes[tensor][1]]
    for depth, (taken, given) in enumerate(itertools.pairwise(widths)):
        scale = (1e-3 if depth == DEEP else 1) * np.sqrt(2 / (9 * taken))
        weights = dice.normal(0, scale, (given, taken, 3, 3)).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weights, f"w{depth}"))
        conv = helper.make_node("Conv", [source, f"w{depth}"], [f"c{depth}"], f"c{depth}", pads=[1] * 4)
        branch += [conv, helper.make_node("Relu", [f"c{depth}"], [source := f"r{depth}"], source)]
    nodes[at + 1 : at + 1] = [*branch, helper.make_node("Add", ["before", source], [tensor], "join")]
    result = helper.make_graph(nodes, "large", model.graph.input, model.graph.output, model.graph.initializer)
    model.graph.CopyFrom(result)
    for entry in model.metadata_props:
        entry.value = "[640, 640]" if entry.key == "imgsz" else entry.value
    onnx.save(model, path)


def write_photos(folder, count):
    """The COCO photos, saved at as many qualities as it takes."""
    photos = sorted(DATA.glob("coco/images/*/*.jpg"))
    for kind in ("images", "labels"):
        (folder / kind).mkdir()
    for number in range(count):
        photo, quality = photos[number % len(photos)], 95 - number // len(photos)
        cv2.imwrite(
            str(folder / f"images/{number}.jpg"), cv2.imread(str(photo)), [cv2.IMWRITE_JPEG_QUALITY, quality]
        )
        if (labels := DATA / "coco/labels" / photo.parent.name / f"{photo.stem}.txt").exists():
            shutil.copyfile(labels, folder / f"labels/{number}.txt")
    names = yaml.safe_load((DATA / "coco/data.yaml").read_text())["names"]
    (folder / "data.yaml").write_text(yaml.safe_dump({"train": "images", "val": "images", "names": names}))


def cases(dfc, device):
    """Each case with its yardstick: the loop on all photos, on a trial's 128, or on one."""
    data, python = ("--calib", "data.yaml"), (sys.executable, "-c")
    search = ("model.onnx", *data, "--arch", "hailo8l", "--resolution", "native")
    any_accuracy = ("--min-accuracy-kept", "none")
    commands = [
        ("one", "--help"),
        ("one", "inspect", "model.onnx"),
        ("one", "init", *search),
        ("one", "check", "search.yaml", *dfc),
        ("all", "eval", "model.onnx", "--val", "data.yaml", "--resolution", "native"),
        ("trial", "run", *search, *any_accuracy, *dfc, "--trials", 1, "--study", "study"),
        ("one", "resume", "study", "--trials", 2),
        ("all", "measure", "study", *device),
        *(("one", name, "study") for name in ("status", "rank", "report", "export")),
        ("one", "show", "study", 0),
        ("one", "explain", max(DATA.glob("logs/*.log"), key=lambda log: log.stat().st_size)),
        ("all", "build", "winner", "model.onnx", *data, *dfc, "-o", "release"),
        ("one", "clean", "study"),
    ]
    for yardstick, *arguments in commands:
        yield arguments[0], yardstick, (*AUTOTUNE, *arguments)
    for yardstick, call in (
        ("all", "evaluate('model.onnx', val='data.yaml', resolution='native')"),
        ("one", "results('study')"),
        ("one", "export('study', 'again')"),
    ):
        yield (
            f"autotune.{call.partition('(')[0]}()",
            yardstick,
            (*python, f"import autotune; autotune.{call}"),
        )
    yield "infer.py --cpu", "all", (sys.executable, "winner/infer.py", "--cpu", "images")


def run(scratch, options):
    dfc = ("--dfc-python", StandinDfc.create(scratch / "dfc").python)
    chip = StandinDevice.create(scratch / "device")
    device = ("--device", "local", "--device-python", chip.install_python())
    os.environ["PATH"] = f"{chip.bin}{os.pathsep}{os.environ['PATH']}"
    for size, count in itertools.product(options.models, options.photos):
        print(f"The {size} model, on {count} photos")
        (folder := scratch / f"{size}-{count}").mkdir()
        write_photos(folder, count)
        if size == "large":
            large_model(folder / "model.onnx")
        else:
            shutil.copyfile(DATA / "models" / "yolov8n.onnx", folder / "model.onnx")
        counts = {"one": 1, "trial": 128, "all": count}
        bare = {name: bare_loop(folder / "model.onnx", folder, each) for name, each in counts.items()}
        for name, yardstick, command in cases(dfc, device):
            if name in (options.only or [name]):
                show(name, timed(folder, *command), f"a loop on {counts[yardstick]}", bare[yardstick])
