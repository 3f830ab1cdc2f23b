"""Rank variants of the trained toy YOLO by agreement and by true mAP, and correlate the two orders.

The variants (sizes, cuts and compression) go through the product's own preview stages. True mAP is the mean
over classes, from the same held-out photos' true boxes, by code that shares nothing with the agreement.
"""

import argparse
import itertools
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from autotune.builder.build import Builder
from autotune.compilers.registry import PREVIEW
from autotune.config.flags import Flags
from autotune.config.loader import load_search
from autotune.data.dataset import Dataset
from autotune.evaluation.evaluator import PREDICTIONS
from autotune.evaluation.storage import Predictions
from autotune.executors.local import LocalExecutor
from autotune.preflight.resolve import resolve
from autotune.recipe import knobs
from autotune.stages.cache import StageCache
from autotune.stages.runner import StageRunner
from autotune.stages.stage import StageProgress

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
SIZES = ["320x320", "256x320", "192x256", "160x192", "96x128"]
CUTS_AND_COMPRESSION = [("heads", "0"), ("heads", "5"), ("activated", "4"), ("outputs", "0")]
LEAST_CORRELATION = 0.9


def iou(first: np.ndarray, second: np.ndarray) -> float:
    common = np.prod((np.minimum(first[2:4], second[2:4]) - np.maximum(first[:2], second[:2])).clip(0))
    return common / (np.prod(first[2:4] - first[:2]) + np.prod(second[2:4] - second[:2]) - common)


def class_precision(found: list[np.ndarray], truth: list[list[np.ndarray]], least_iou: float) -> float:
    """COCO's 101-point average precision. Both lists have an entry for each photo."""
    free, hits = [list(boxes) for boxes in truth], []
    ranked = [(photo, box) for photo, boxes in enumerate(found) for box in boxes]
    for photo, box in sorted(ranked, key=lambda item: -item[1][4]):
        overlaps = [iou(box, wanted) for wanted in free[photo]]
        hits.append(max(overlaps, default=0) >= least_iou)
        if hits[-1]:
            del free[photo][int(np.argmax(overlaps))]
    recall = np.cumsum(hits) / sum(map(len, truth))
    precision = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    return float(np.mean([precision[recall >= step].max(initial=0) for step in np.linspace(0, 1, 101)]))


def true_map(predictions: list[np.ndarray], dataset: Dataset, labels: dict) -> tuple[float, float]:
    """mAP50 and mAP50-95."""
    table = []
    for kind in range(len(labels["classes"])):
        found, truth = [], []
        for index, boxes in enumerate(predictions):
            size, wanted = dataset.sizes[index], labels["boxes"][dataset.names[index]]
            found.append(boxes[boxes[:, 5] == kind] * [*[size.width, size.height] * 2, 1, 1])
            truth.append([np.array(box["xyxy"]) for box in wanted if box["class"] == kind])
        table.append([class_precision(found, truth, step / 100) for step in range(50, 100, 5)])
    return float(np.mean(table, axis=0)[0]), float(np.mean(table))


def correlate(which: str, rows: list[tuple[float, ...]]) -> float:
    """Rows hold agreement, SNR, mAP50 and mAP50-95."""
    agreement, snr = spearmanr(rows).statistic[:2]
    print(
        f"  {which} {len(rows)} variants: agreement with mAP50 {agreement[2]:.3f}, "
        f"with mAP50-95 {agreement[3]:.3f}; SNR with mAP50 {snr[2]:.3f}"
    )
    return agreement[2]


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not DATA.is_dir():
        sys.exit(f"This benchmark needs the reference data in {DATA}.")
    flags = Flags(calib=DATA / "images", arch="hailo8l", resolution=SIZES)
    search, origin = load_search(DATA / "models" / "toy_yolo11n_320x320.onnx", flags)
    labels, rows = json.loads((DATA / "images.json").read_text()), []
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        (root / "inputs").mkdir()
        spec = resolve(search, origin, root / "inputs", PREVIEW, lambda: PREVIEW.find(search.arch, None)).spec
        runner = StageRunner(StageCache(root), LocalExecutor(1, search.limits, None), search.limits.disk)
        dataset = Dataset(root / "inputs" / spec.data.name)
        print("size     cut        comp  agreement  SNR dB  mAP50  mAP50-95")
        for size, (cut, level) in itertools.product(SIZES, CUTS_AND_COMPRESSION):
            params = {
                **spec.baseline,
                knobs.RESOLUTION: size,
                knobs.END_NODES: cut,
                knobs.COMPRESSION_LEVEL: level,
            }
            result = Builder(spec, PREVIEW, runner).build(spec.recipe_for(params)[0], StageProgress())
            if result.failure:
                sys.exit(f"{size}, {cut}: {result.failure.summary}")
            predictions = [each.values for each in Predictions(root / result.stages[-1].folder / PREDICTIONS)]
            rows.append((result.agreement, result.snr_db, *true_map(predictions, dataset, labels)))
            print("{:8} {:10} {:>4} {:10.3f} {:7.1f} {:6.3f} {:9.3f}".format(size, cut, level, *rows[-1]))
    print(f"Spearman correlation on {len(dataset.held_out)} photos:")
    # Variants that find nothing are easy to rank, so the figure must also hold without them.
    working = [row for row in rows if row[2] > 0]
    return int(min(correlate("all", rows), correlate("working", working)) < LEAST_CORRELATION)


if __name__ == "__main__":
    sys.exit(main())
