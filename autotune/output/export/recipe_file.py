"""Writing recipe.yaml."""

import json
import os
from contextlib import suppress
from pathlib import Path

import yaml
from jinja2 import Environment, PackageLoader

from autotune.builder.config.recipe_file import RECIPE_FORMAT
from autotune.builder.recipe import knobs
from autotune.output.export.deployment import Build
from autotune.search.results.goal import minimums


def write_recipe_file(build: Build, path: Path, final_folder: Path) -> None:
    recipe, settings = build.portable_recipe(), {}
    for name, choice in recipe.settings.items():
        written = knobs.as_written({name: choice})[name]
        with suppress(ValueError):  # a choice that only a script can state is in the script
            settings[name] = (knobs.KNOBS[name].parse(written), written)[1]
    first = next((spec for spec in build.spec.inputs if spec.mean), build.spec.inputs[0])
    environment = Environment(
        loader=PackageLoader(__package__, "."), trim_blocks=True, keep_trailing_newline=True
    )
    text = environment.get_template("recipe.yaml.j2").render(
        format=RECIPE_FORMAT,
        title=" ".join(build.title.split()),
        recipe=recipe,
        native=build.spec.native,
        first=first,
        settings=settings,
        knobs=knobs.KNOBS,
        nms_config=recipe.nms_config and json.dumps(recipe.nms_config, indent=2),
        goal=build.goal,
        has_minimum=bool(minimums(build.goal)),
        outputs=build.spec.outputs,
        score_folder=os.path.relpath(Path(build.spec.score_folder).resolve(), final_folder.resolve()),
        flow=lambda value: yaml.safe_dump([value], default_flow_style=True, width=1e9, allow_unicode=True)[
            1:-2
        ],
        quoted=lambda text: yaml.safe_dump(text, default_style='"', width=1e9, allow_unicode=True).strip(),
        block=_block,
    )
    path.write_bytes(text.encode(errors="replace"))


def _block(text: str) -> str:
    """The text as a YAML block. PyYAML writes one only if no line ends in a space."""
    lines = "".join(f"{line.rstrip()}\n" for line in text.expandtabs(4).splitlines())
    return yaml.safe_dump(lines, default_style="|", allow_unicode=True).removesuffix("...\n").rstrip("\n")
