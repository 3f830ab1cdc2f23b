from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument

from autotune.cli import options, printing


def explain(
    log: Annotated[
        Path,
        Argument(metavar="LOG", help="A file with the output or a log of the compiler, hailomz or HailoRT."),
    ],
    as_json: options.AsJson = False,
) -> None:
    """Say what a compiler log means, and how to fix it."""
    from autotune import api
    from autotune.render.details import explanation_lines

    found = api.explain(log)
    printing.say_json(asdict(found)) if as_json else printing.say(explanation_lines(found))
