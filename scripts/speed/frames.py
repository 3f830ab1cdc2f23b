"""The host's time for one 1080p frame: an export's runtime beside Ultralytics' own, on one thread.

It needs `pip install ultralytics`, which is no dependency. The chip's outputs are rounded from the float
model's beforehand. Ultralytics gets the decoded table, so only autotune's time includes the model's tail.
"""

import statistics
import time
from functools import partial

import cv2
import numpy as np
import torch
from ultralytics.data.augment import LetterBox
from ultralytics.utils import nms, ops

from autotune.model import onnx_file
from autotune.model.cuts import cut_at, propose_cuts
from autotune.model.graph import fold
from autotune.model.heads import raw_layout
from autotune.model.resize import at_size
from autotune.model.runner import Runner
from autotune.runtime import chip
from autotune.runtime.frames import sample_of
from autotune.runtime.inputs import BILINEAR, InputSpec
from autotune.runtime.model import objects
from autotune.runtime.tasks.base import Layout, TaskSpec
from autotune.runtime.tasks.detection import NMS_OUTPUT
from autotune.runtime.tasks.registry import recognize_layout, task_for
from autotune.values import Size
from scripts.speed.timing import DATA

SIZE, SCORE, IOU = Size(640, 640), 0.25, 0.7
TAKEN = InputSpec(
    "images", (*SIZE, 3), True, (0,) * 3, (255,) * 3, True, fit="letterbox", resampling=BILINEAR
)


def as_integers(values):
    scale = np.ptp(values) / 255
    whole = ((values - values.min()) / scale).round().astype(np.uint8)
    last = np.ascontiguousarray(whole.transpose(0, 2, 3, 1)).view(chip.Quantized)
    last.scale, last.zero = float(scale), float(-values.min() / scale)
    return last.transpose(0, 3, 1, 2)


def packed(prediction, classes):
    """What HailoRT's NMS gives."""
    own = (prediction.values[prediction.values[:, 5] == each][:, [1, 0, 3, 2, 4]] for each in range(classes))
    return np.concatenate([[len(rows), *rows.ravel()] for rows in own]).astype(np.float32)


def by_tail(tail, integers):
    return tail({name: chip.real(values) for name, values in integers.items()})


def ours(frame, task, outputs):
    sample = sample_of(frame, [TAKEN], bgr=True)
    return objects(task.decode(outputs(), SIZE, sample.placement), sample.photo, str, SCORE)


def theirs(frame, layout, outputs):
    boxed = LetterBox(SIZE, auto=False)(image=frame)
    torch.from_numpy(np.ascontiguousarray(boxed[None, ..., ::-1].transpose(0, 3, 1, 2))).float().div_(255)
    [found] = nms.non_max_suppression(
        torch.from_numpy(outputs[layout.outputs[0]]), SCORE, IOU, nc=layout.classes
    )
    if layout.prototypes:
        prototypes = torch.from_numpy(outputs[layout.prototypes][0])
        ops.process_mask(prototypes, found[:, 6:], found[:, :4], SIZE, upsample=True)
    if layout.keypoints:
        ops.scale_coords(SIZE, found[:, 6:].view(len(found), layout.keypoints, 3), frame.shape)
    return ops.scale_boxes(SIZE, found[:, :4], frame.shape)


def milliseconds(work, *arguments):
    times = []
    for _ in range(9):
        started = time.process_time()
        work(*arguments)
        times.append(time.process_time() - started)
    return 1000 * statistics.median(times)


def compare(file, frames):
    graph = at_size(fold(model := onnx_file.read_onnx(DATA / "models" / file)), SIZE)
    cut, times = cut_at(graph, propose_cuts(graph)["heads"]), {}
    body, tail = Runner(graph.assemble(cut.body_nodes, graph.inputs, cut.ends)), Runner(cut.tail())
    for frame in frames:
        heads = body({"images": TAKEN.for_model(sample_of(frame, [TAKEN], bgr=True).arrays["images"])})
        layout = recognize_layout(whole := tail(heads), TAKEN.shape, onnx_file.metadata(model))
        raw = raw_layout(cut, layout)
        task = task_for(TaskSpec(raw or layout, SCORE, IOU))
        integers = {name: as_integers(values) for name, values in heads.items()}
        cases = (
            {"raw heads": (task, integers.copy)}
            if raw
            else {"tail.onnx": (task, partial(by_tail, tail, integers))}
        )
        if not (layout.prototypes or layout.keypoints):
            buffer = packed(task.decode(integers, SIZE, (0, 0, *SIZE)), layout.classes)
            cases["NMS in the HEF"] = (
                task_for(TaskSpec(Layout(NMS_OUTPUT, (NMS_OUTPUT,)), SCORE, IOU)),
                lambda flat=buffer, count=layout.classes: {
                    NMS_OUTPUT: chip._unpack_nms(flat, (count, 5, 100))
                },
            )
        for name, case in cases.items():
            pair = milliseconds(ours, frame, *case), milliseconds(theirs, frame, layout, whole)
            times.setdefault(name, []).append(pair)
    for name, pairs in times.items():
        own, peer = np.mean(pairs, axis=0)
        print(f"{file:18} {name:15} {own:5.2f} ms, Ultralytics {peer:5.2f} ms, ratio {own / peer:.2f}")


def run(folder, options):
    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    photos = sorted(DATA.glob("coco/images/*/*.jpg"))[:12]
    for each in ("yolov8n.onnx", "yolov8n-seg.onnx", "yolo11n-pose.onnx"):
        compare(each, [cv2.resize(cv2.imread(str(photo)), (1920, 1080)) for photo in photos])
