"""The `autotune` command."""

import atexit
import gc
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from autotune.app.cli import prepare, printing, results, search
from autotune.errors import AutotuneError, NoWinner

_COMMANDS_BY_TASK = {
    "Start": {
        "demo": "See a whole search on a trained model.",
        "inspect": "Show what is in a model or a HEF.",
        "eval": "Score a model at each resolution, or an export.",
        "init": "Write a search file that fits your model.",
    },
    "Search": {
        "run": "Start a search.",
        "status": "Say whether a search is running, and where it stands.",
        "resume": "Continue after a stop or a crash.",
        "measure": "Measure a study's HEFs on a device.",
    },
    "Results": {
        "rank": "List the trials, best first.",
        "show": "Show one trial, with its logs and its script.",
        "report": "Write the results as one HTML file.",
    },
    "Use the winner": {
        "export": "Write its HEF, script, model, recipe and infer.py.",
        "build": "Build its recipe on a retrained model.",
    },
    "Fix a problem": {
        "check": "Find mistakes in a file, or in the installation.",
        "explain": "Say what a compiler log means, and how to fix it.",
        "clean": "Free disk space. Results, logs and HEFs stay.",
    },
}


class _OneScreenHelp(TyperGroup):
    """Headings on lines of their own, or a line for each option, would not fit in 24 lines."""

    def format_help(self, ctx: Any, formatter: Any) -> None:  # their types differ between Typer's releases
        self.format_usage(ctx, formatter)
        lines = [self.help, ""]
        for task, commands in _COMMANDS_BY_TASK.items():
            for index, (name, summary) in enumerate(commands.items()):
                lines.append(f"{'' if index else task:<16}{name:<9}{summary}")
        flags = ", ".join(max(option.opts, key=len) for option in self.get_params(ctx))
        lines += ["", f"Options: {flags}", "For the options of a command: autotune COMMAND --help"]
        formatter.write("".join(f"{line}\n" for line in lines))


class _PlainArguments(TyperCommand):
    """Shows each argument as its metavar is written. Typer would add braces, dots and a Python type."""

    def _of_kind(self, ctx: Any, kind: str) -> list[Any]:
        return [each for each in self.get_params(ctx) if each.param_type_name == kind]

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(each.metavar for each in self._of_kind(ctx, "argument"))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = {
            "Arguments": [(each.metavar, each.help) for each in self._of_kind(ctx, "argument")],
            "Options": [each.get_help_record(ctx) for each in self._of_kind(ctx, "option")],
        }
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


app = typer.Typer(
    cls=_OneScreenHelp,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
_FUNCTIONS = vars(prepare) | vars(search) | vars(results)
for _commands in _COMMANDS_BY_TASK.values():
    for _name, _summary in _commands.items():
        _function = _FUNCTIONS[_name]
        app.command(cls=_PlainArguments, short_help=_summary)(_function)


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
    atexit.register(gc.freeze)  # Python would spend a while collecting the modules as it exits
    try:
        app(prog_name="autotune")
    except NoWinner as error:
        printing.say(error.lines, sys.stderr)
        sys.exit(printing.NO_WINNER)
    except AutotuneError as error:
        printing.complain(f"error: {error}")
        sys.exit(printing.BAD_INPUT)
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        printing.complain(
            f"error: {error.strerror or error}{where}. Check the path, its permissions and the free space."
        )
        sys.exit(printing.BAD_INPUT)
