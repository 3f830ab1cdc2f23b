import sys
from pathlib import Path
from typing import Annotated

from typer import Argument

from autotune.cli import options, printing
from autotune.config.flags import Flags


def eval(
    model: Annotated[
        Path,
        Argument(
            metavar="MODEL|EXPORT",
            help="An ONNX file or a search file. Or an export's folder, with --device.",
        ),
    ],
    val: options.Val = None,
    calib: options.Calib = None,
    resolution: options.Resolution = None,
    device: options.DeviceOption = None,
    device_python: options.DevicePython = None,
    trust: options.Trust = False,
    as_json: options.AsJson = False,
) -> None:
    """Score the float model at each resolution, or an export on the chip. No compiler is needed."""
    from autotune.api.evaluation import score_resolutions
    from autotune.cli.live import plain_listener
    from autotune.render.float_scores import json_rows, score_lines

    flags = Flags.of(locals())
    spec, scores = score_resolutions(model.expanduser(), flags, plain_listener(sys.stderr), trust=trust)
    if as_json:
        printing.say_json(json_rows(spec, scores))
    else:
        printing.say(score_lines(spec, scores, printing.width()))
