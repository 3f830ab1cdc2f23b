"""Write docs/reference.md from the code. Run it from the checkout: python -m scripts.write_reference"""

from pathlib import Path

import typer

from autotune.app.cli.main import app
from autotune.builder.config.recipe_file import RecipeFile
from autotune.builder.config.schema import Limits
from autotune.builder.recipe.knobs import SCRIPT_KNOBS
from autotune.hailo.diagnosis.kinds import KINDS
from autotune.preflight.init import search_schema
from autotune.values import format_seconds

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
HEAD = """# Reference

```sh
autotune rank yolo/study.db --min-fps 30 --json
```

`autotune COMMAND --help` lists one command's flags. `python -m scripts.write_reference` generates this page.
`STUDY` is a study's `.db` file or its folder,
or a batch's folder. Without it, the newest under `results/` is used. A resolution is height x width.

The exit status is 0 for success, 1 for no winner or a failed check, 2 for bad input or set-up, and 130 after
Ctrl-C.
"""


def quoted(names):
    return ", ".join(f"`{name}`" for name in names)


def commands_and_flags():
    commands, flags = typer.main.get_command(app).commands, {}
    yield "## Commands\n"
    for name, command in commands.items():
        arguments = [each.metavar for each in command.params if each.opts[0][0] != "-"]
        yield f"- `{' '.join([name, *arguments])}`: {command.help.splitlines()[0]}"
        for flag in (each for each in command.params if each.opts[0][0] == "-"):
            flags.setdefault((flag.opts[-1], flag.metavar == "FILE" and flag.help), {})[name] = flag
    yield "\n## Flags\n"
    for uses in flags.values():
        flag = uses.get("run") or uses.get("export") or next(iter(uses.values()))
        names = "/".join([*flag.opts, *flag.secondary_opts])
        yield f"- `{' '.join(filter(None, [names, flag.metavar]))}` ({', '.join(uses)}): {flag.help}"


def default_of(path, entry):
    section, _, key = path.rpartition(".")
    default = entry.get("default")
    if section == "space" and key in SCRIPT_KNOBS:
        return ", ".join(SCRIPT_KNOBS[key].defaults)
    if section == "limits" and isinstance(default, float):
        return format_seconds(default).split()[0]
    return f"{Limits().disk >> 30}GB" if path == "limits.disk" else default


def keys(schema, section, prefix=""):
    for key, entry in section["properties"].items():
        references = [each["$ref"] for each in [entry, *entry.get("anyOf", [])] if "$ref" in each]
        if references:
            yield from keys(schema, schema["$defs"][references[0].rpartition("/")[2]], f"{key}.")
        else:
            default = default_of(prefix + key, entry)
            line = f"- `{prefix}{key}`" + f" ({default})" * bool(default)
            meaning = entry.get("description") or quoted(entry.get("examples", []))
            yield f"{line}: {meaning}" if meaning else line


def text():
    lines = [
        HEAD,
        *commands_and_flags(),
        "\n## Keys of a search file\n",
        "Defaults are in brackets. `autotune init` fits those of `space` to your model.\n",
        *keys(search_schema(), search_schema()),
        f"\n## Keys of a recipe\n\nThe exported file explains them: {quoted(RecipeFile.model_fields)}.",
        "\n## Kinds of failure\n\n`autotune explain` gives the cause and the fixes.\n",
        *(f"- `{name}`: {kind.summary}" for name, kind in KINDS.items()),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text())
