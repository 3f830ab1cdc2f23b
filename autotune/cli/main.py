"""The `autotune` command."""

import sys
from importlib import import_module
from typing import Annotated

import typer

from autotune.cli import exits, printing
from autotune.errors import AutotuneError, NoWinner

app = typer.Typer(
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
_COMMANDS = (
    *("demo", "init", "check", "run", "resume", "status", "rank", "show", "measure", "export", "build"),
    *("eval", "report", "explain", "inspect", "clean"),
)
for _name in _COMMANDS:
    app.command()(getattr(import_module(f"autotune.cli.commands.{_name}"), _name))


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        printing.say([f"autotune {version('hailo-autotune')}"])
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Search Hailo model scripts, and rank the HEFs that build."""


def main() -> None:
    try:
        app(prog_name="autotune")
    except NoWinner as error:
        printing.say(error.lines, sys.stderr)
        sys.exit(exits.NO_WINNER)
    except AutotuneError as error:
        printing.complain(f"error: {error}")
        sys.exit(exits.BAD_INPUT)
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        printing.complain(
            f"error: {error.strerror or error}{where}. Check the path, its permissions and the free space."
        )
        sys.exit(exits.BAD_INPUT)
