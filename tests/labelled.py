"""A labelled set of the tiny detectors' scenes, as Ultralytics lays one out."""

import numpy as np
from PIL import Image

from tests import graphs

NAMES = ("class0", "class1", "class2")


def yolo_line(left, top, right, bottom, colour):
    return f"{colour} {(left + right) / 2} {(top + bottom) / 2} {right - left} {bottom - top}"


def write_set(folder, train=8, val=24, *, names=NAMES, line=yolo_line, size=(96, 128)):
    """`line` writes one label from its corners, in fractions, and its class."""
    random, scale = np.random.default_rng(0), (*size[::-1], *size[::-1])
    for split, count in (("train", train), ("val", val)):
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for index in range(count):
            pixels, blobs = graphs.scene(size, random)
            Image.fromarray(pixels).save(folder / "images" / split / f"{index}.png", compress_level=1)
            lines = (line(*np.divide(blob[:4], scale), blob[4]) for blob in blobs)
            (folder / "labels" / split / f"{index}.txt").write_text("\n".join(lines))
    (folder / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {list(names)}\n")
    return folder / "data.yaml"
