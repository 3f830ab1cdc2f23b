"""Flags that several commands share. Values stay text, for the search file's reader to judge."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from autotune.app.cli import printing
from autotune.errors import AutotuneError
from autotune.values import AIMS, ARCHS

SAMPLES = "a data.yaml, photos, videos, an .npy or an .npz"

STUDY = "A study's .db file or folder, or a batch's folder. By default, the newest under results/."
StudyOrBatch = Annotated[Path | None, Argument(metavar="[STUDY]", help=STUDY)]
AsJson = Annotated[bool, Option("--json", help="Print only JSON.")]
Force = Annotated[bool, Option("--force", help="Replace the earlier output.")]
WithData = Annotated[
    bool, Option("--with-data", help="Add rebuild.py, and the files that hold your own photos or samples.")
]
Trust = Annotated[
    bool,
    Option("--trust", help="Allow a stored command or program that you have not stated on this machine."),
]

Calib = Annotated[Path | None, Option(metavar="PATH", help=f"Calibration data: {SAMPLES}.")]
Val = Annotated[
    Path | None,
    Option(
        metavar="PATH", help="Validation data: a data.yaml, a COCO JSON, class folders, photos or videos."
    ),
]
Arch = Annotated[
    list[str] | None,
    Option(
        metavar="CHIP", help="The chip: hailo8, hailo8l, hailo10h, ...", autocompletion=lambda: list(ARCHS)
    ),
]
Archs = Annotated[
    list[str] | None,
    Option(
        metavar="CHIP,...",
        help="The chips: one or more of hailo8, hailo8l, hailo10h, ...",
        autocompletion=lambda: list(ARCHS),
    ),
]
ScriptOption = Annotated[Path | None, Option(metavar="FILE", help="Your own .alls script, as the baseline.")]
Resolution = Annotated[
    list[str] | None, Option(metavar="HxW,...", help="Resolutions to try, as height x width, or native.")
]
PreviewOption = Annotated[
    bool,
    Option(
        "--preview",
        help="Use no Hailo software: accuracy from autotune's own quantizer, a rough FPS, and no HEF.",
    ),
]
DfcOption = Annotated[
    str | None,
    Option(metavar="PLACE", help="Where the compiler is: docker://IMAGE, podman://IMAGE, user@box or local."),
]
DfcPython = Annotated[
    str | None, Option(metavar="PATH", help="The Python of the compiler's environment, in that place.")
]
DeviceOption = Annotated[
    str | None,
    Option(
        metavar="HOST",
        help="The machine with the Hailo chip: local, or an SSH destination such as pi@raspberrypi.",
    ),
]
DevicePython = Annotated[
    str | None, Option(metavar="PATH", help="The Python on the device that has hailo_platform.")
]
BatchSize = Annotated[
    str | None, Option(metavar="N|auto", help="The batch size to measure at. auto finds each HEF's best.")
]
FrameOption = Annotated[
    str | None, Option(metavar="HxW", help="The camera's size, for timing a program. By default 1080x1920.")
]
ForProgram = Annotated[
    str | None,
    Option("--for", metavar="PROGRAM", help="What will run it: frigate, rpicam, hailo-apps or ultralytics."),
]
Classes = Annotated[str | None, Option(metavar="NAME,...", help="Keep only these classes of a detector.")]

Trials = Annotated[
    str | None,
    Option(
        metavar="N",
        help="Stop at this many trials in total. A resolution that is ruled out in float does not count.",
    ),
]
Hours = Annotated[str | None, Option(metavar="H", help="Hours to search, from now.")]
Until = Annotated[str | None, Option(metavar="HH:MM", help="Stop at this time of day.")]
Limit = Annotated[
    list[str] | None,
    Option(
        metavar="NAME=VALUE",
        help="A limit for each stage, such as compile=4h or memory=24GB. Repeat it for several.",
    ),
]
Isolate = Annotated[
    bool | None,
    Option("--isolate/--no-isolate", help="Run the compiler in a bubblewrap sandbox, with no network."),
]
Jobs = Annotated[int | None, Option(metavar="N", help="How many trials run at the same time.")]
Scheduler = Annotated[
    str | None,
    Option(
        metavar="ADDRESS", help="Run the compiler on the Dask cluster at this address. `none` runs it here."
    ),
]

Sampler = Annotated[
    str | None, Option(metavar="auto|tpe|random", help="The sampler that chooses the next trial.")
]

Maximize = Annotated[
    str | None,
    Option(metavar="AIM", help=f"What to rank by: {', '.join(AIMS)}.", autocompletion=lambda: list(AIMS)),
]
MaxLatency = Annotated[str | None, Option(metavar="MS", help="The longest latency that meets the goal.")]
MinFps = Annotated[str | None, Option(metavar="FPS", help="The minimum FPS that meets the goal.")]
MinSnr = Annotated[
    str | None, Option(metavar="DB", help="The minimum signal-to-noise ratio of the worst output, in dB.")
]
MinKept = Annotated[
    str | None, Option(metavar="0-1", help="The minimum share of the float model's accuracy, or `none`.")
]
MinAgreement = Annotated[
    str | None, Option(metavar="0-1", help="The minimum agreement with the float model, or `none`.")
]


def or_newest(study: Path | None) -> Path:
    from autotune.search.study.reader import RESULTS, newest_study

    if study is None and (study := newest_study()):
        printing.complain(f"Using {study}")
    if study is None:
        raise AutotuneError(
            f"There is no study under {RESULTS}/. Name one, or start one with `autotune run`."
        )
    return study.expanduser()
