from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from autotune.cli import options, printing
from autotune.errors import AutotuneError


def inspect(
    file: Annotated[Path, Argument(metavar="FILE", help="An ONNX, TFLite or HEF file.")],
    as_json: options.AsJson = False,
    resolution: Annotated[
        str | None, Option(metavar="HxW", help="Describe the model at this height x width.")
    ] = None,
) -> None:
    """Show a model's inputs, end nodes and warnings, or a HEF's contexts and streams."""
    from autotune import values
    from autotune.preflight.inspection import inspect_file
    from autotune.render.details import inspection_lines

    try:
        size = values.size(resolution) if resolution and values.word(resolution) != "native" else None
    except ValueError as error:
        raise AutotuneError(f"--resolution: {error}") from None
    facts = inspect_file(file.expanduser(), size)
    printing.say_json(facts) if as_json else printing.say(inspection_lines(facts))
