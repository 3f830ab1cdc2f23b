"""The programs that can run a HEF, and their limits."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

ULTRALYTICS = "ultralytics"
_BRANCH = re.compile(r"cv([234])\.(\d)/")  # of a head: boxes, classes or extras, and its level
_MOST_CLASSES = 255  # the label library of rpicam-apps and hailo-apps counts in 8 bits

_LABEL_BUFFER = 4096  # that library crashes on a file of this many bytes


def _frigate_problems(names: list[str]) -> Iterator[str]:
    if len(names) == 1:
        yield "Frigate takes the boxes of a single class for a batch, and fails. Keep a second class."


def _label_library_problems(names: list[str]) -> Iterator[str]:
    if len(names) > _MOST_CLASSES:
        yield f"It has {len(names)} classes. Search a model with at most {_MOST_CLASSES}."
    elif (size := len(labels_json(names).encode()) + 1) >= _LABEL_BUFFER:
        yield (
            f"Its class names take {size} bytes, and that program crashes from {_LABEL_BUFFER}. Shorten the "
            "names in the model and in the data set."
        )


@dataclass(frozen=True)
class Program:
    """A program that can run an export. Its files are the templates in the folder of its name."""

    folder: str  # in the export
    fit: str  # how it resizes frames
    usage: str
    class_problems: Callable[[list[str]], Iterable[str]] = lambda names: ()
    needs_hailo8: bool = False

    def problems(self, arch: str, names: list[str]) -> list[str]:
        of_chip = f"That program does not run on a {arch}. Use --arch hailo8 or hailo8l."
        return [of_chip] * (self.needs_hailo8 and not arch.startswith("hailo8")) + [
            *self.class_problems(names)
        ]


PROGRAMS = {
    "frigate": Program(
        "frigate",
        "square",
        "For Frigate, copy this folder to /config/autotune in its container. frigate/config.yml replaces "
        "`detectors` and `model` in your configuration. It shows at most 20 boxes, from a score of 0.4.",
        _frigate_problems,
        needs_hailo8=True,
    ),
    "rpicam": Program(
        "rpicam",
        "stretch",
        "For rpicam-apps, run this in the folder. It shows boxes from a score of 0.5, and needs a sensor of "
        "at least twice the model's height and width:\n"
        "  rpicam-hello -t 0 --post-process-file rpicam/detect.json",
        _label_library_problems,
    ),
    "hailo-apps": Program(
        "hailo-apps",
        "letterbox",
        "For hailo-apps, run this in the folder, with `--input usb` for a USB camera. It uses its own "
        "thresholds: a score of 0.3 and an IoU of 0.45.\n"
        '  hailo-detect --hef-path "$PWD/model.hef" --labels-json "$PWD/hailo-apps/labels.json" --input rpi',
        _label_library_problems,
    ),
    ULTRALYTICS: Program(
        "ultralytics_hailo_model",  # it knows a Hailo model by this name
        "letterbox",
        "For Ultralytics, run this in the folder:\n  yolo predict model=ultralytics_hailo_model source=PHOTO",
        needs_hailo8=True,
    ),
}


def labels_json(names: list[str]) -> str:
    """Class k is looked up at k + 1."""
    return json.dumps({"labels": ["unlabeled", *names]}, ensure_ascii=False, separators=(",", ":"))


def by_position(end_nodes: Sequence[str]) -> tuple[list[str], list[str]] | None:
    """A raw head's ends as Ultralytics takes them, and those of them that it expects a sigmoid after."""
    places = {node: match.groups() for node in end_nodes if (match := _BRANCH.search(node))}
    roles, prototypes = (
        {role for role, _ in places.values()},
        [node for node in end_nodes if node not in places],
    )
    if not roles >= {"2", "3"} or len(prototypes) > ("4" in roles):
        return None
    if "4" not in roles:
        return (sorted(places, key=places.__getitem__), []) if "one2one" in end_nodes[0] else None
    ordered = sorted(places, key=lambda node: places[node][::-1])
    return ordered + prototypes, [node for node in ordered if places[node][0] == "3"]
