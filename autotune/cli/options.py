"""Flags that several commands share. Values stay text, for the search file's reader to judge."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from autotune.values import ARCHS

StudyPath = Annotated[Path, Argument(metavar="STUDY", help="A study's .db file, or its folder.")]
StudyOrBatch = Annotated[Path, Argument(metavar="STUDY", help="A study, or a batch's folder.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON alone.")]
Force = Annotated[bool, Option("--force", help="Overwrite what is there.")]

Calib = Annotated[
    Path | None, Option(metavar="PATH", help="A data.yaml, a folder of photos, an .npy or an .npz.")
]
Val = Annotated[
    Path | None,
    Option(metavar="PATH", help="Validation data: a data.yaml, a COCO JSON, class folders or photos."),
]
Arch = Annotated[
    list[str] | None,
    Option(metavar="CHIP", help="hailo8, hailo8l, hailo10h, ...", autocompletion=lambda: list(ARCHS)),
]
Archs = Annotated[
    list[str] | None,
    Option(
        metavar="CHIP,...", help="One or more of hailo8, hailo8l, ...", autocompletion=lambda: list(ARCHS)
    ),
]
Script = Annotated[Path | None, Option(metavar="FILE", help="Your own .alls script, as the baseline.")]
Resolution = Annotated[
    list[str] | None, Option(metavar="HxW,...", help="Resolutions to try, as height x width, or native.")
]
Preview = Annotated[
    bool, Option("--preview", help="Use no Hailo software: real accuracy, rough FPS, no HEF.")
]
DfcPython = Annotated[
    str | None, Option(metavar="PATH", help="The python of the Dataflow Compiler's environment.")
]
Device = Annotated[str | None, Option(metavar="HOST", help="The device: local, or an SSH destination.")]
DevicePython = Annotated[
    str | None, Option(metavar="PATH", help="The Python on the device that has hailo_platform.")
]
BatchSize = Annotated[str | None, Option(metavar="N", help="The batch size to measure at.")]

Trials = Annotated[str | None, Option(metavar="N", help="The total that the study should hold.")]
Hours = Annotated[str | None, Option(metavar="H", help="Hours to search from now. A new study gets 8.")]
Until = Annotated[str | None, Option(metavar="HH:MM", help="The time of day to end at.")]
Limit = Annotated[
    list[str] | None, Option(metavar="NAME=VALUE", help="A limit, such as compile=4h or memory=24GB.")
]
Isolate = Annotated[bool | None, Option("--isolate/--no-isolate", help="Run the compiler in bubblewrap.")]
Jobs = Annotated[int | None, Option(metavar="N", help="Trials to run side by side.")]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run the compiler on a Dask cluster, or none.")
]

Sampler = Annotated[str | None, Option(metavar="auto|tpe|random", help="What proposes the variants.")]

Maximize = Annotated[
    str | None,
    Option(metavar="fps|accuracy", help="What to rank by.", autocompletion=lambda: ["fps", "accuracy"]),
]
MinFps = Annotated[str | None, Option(metavar="FPS", help="The minimum FPS that meets the goal.")]
MinSnr = Annotated[str | None, Option(metavar="DB", help="The minimum SNR of the worst output.")]
MinKept = Annotated[
    str | None, Option(metavar="0-1", help="The share of the float model's accuracy to keep, or none.")
]
MinAgreement = Annotated[
    str | None, Option(metavar="0-1", help="The minimum agreement with the float model, or none.")
]


def chips(typed: list[str] | None) -> str | None:
    """A repeated --arch adds a chip."""
    return ",".join(typed) if typed else None


def limits(typed: list[str] | None) -> dict[str, str]:
    return {name: value for name, _, value in (limit.partition("=") for limit in typed or ())}
