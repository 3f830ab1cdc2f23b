from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from autotune.cli import options, printing
from autotune.config.flags import Flags


def init(
    model: Annotated[Path, Argument(metavar="MODEL", help="An ONNX or float TFLite file.")],
    output: Annotated[
        Path, Option("-o", "--output", metavar="FILE", help="The search file to write.")
    ] = Path("search.yaml"),
    zoo: Annotated[
        Path | None, Option(metavar="NETWORK.yaml", help="A Model Zoo network to start from.")
    ] = None,
    calib: options.Calib = None,
    val: options.Val = None,
    arch: options.Arch = None,
    script: options.ScriptOption = None,
    resolution: options.Resolution = None,
    device: options.DeviceOption = None,
    force: options.Force = False,
) -> None:
    """Write a commented search file, fitted to the model."""
    from autotune.preflight.init import write_search_file
    from autotune.render import commands

    flags = Flags.of(locals())
    to_do = write_search_file(model, output.expanduser(), flags, force=force, zoo=zoo and zoo.expanduser())
    then = [commands.line(name, output) for name in ("check", "run")]
    printing.say([f"Wrote {output}.", *to_do, "Then:", *then])
