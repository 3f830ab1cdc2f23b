from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from autotune.cli import options, printing
from autotune.config.options import Options
from autotune.values import ARCHS


def build(
    recipe: Annotated[Path, Argument(metavar="RECIPE", help="An export's folder, or its recipe.yaml.")],
    model: Annotated[Path, Argument(metavar="MODEL", help="An ONNX or float TFLite file.")],
    output: Annotated[
        Path, Option("-o", "--output", metavar="DIR", help="The folder to write the new export to.")
    ],
    calib: Annotated[
        Path | None,
        Option(
            metavar="PATH",
            help=f"Calibration data: {options.SAMPLES}. Required: the build stops without it, "
            "since a recipe holds no data.",
        ),
    ] = None,
    val: options.Val = None,
    arch: Annotated[
        list[str] | None,
        Option(metavar="CHIP", help="Another chip than the recipe's.", autocompletion=lambda: list(ARCHS)),
    ] = None,
    preview: options.PreviewOption = False,
    dfc_python: options.DfcPython = None,
    device: options.DeviceOption = None,
    device_python: options.DevicePython = None,
    batch_size: options.BatchSize = None,
    limit: options.Limit = None,
    force: options.Force = False,
    with_data: options.WithData = False,
    trust: options.Trust = False,
) -> None:
    """Build an exported recipe on a retrained model, with no search."""
    from autotune.api.single_build import build_recipe
    from autotune.cli.live import plain_listener

    chosen = Options.of(locals())
    printing.say(
        build_recipe(recipe.expanduser(), model.expanduser(), output.expanduser(), chosen, plain_listener())
    )
