"""Reading an export's recipe.yaml."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, create_model

from autotune import values
from autotune.builder.config.flags import Flags
from autotune.builder.config.loader import Origin, is_model, refuse_other_file, validate
from autotune.builder.config.schema import ClassNames, Goal, Names, Outputs, Preprocessing, Section, UserPath
from autotune.builder.config.yaml_reader import read_yaml
from autotune.builder.recipe import knobs
from autotune.builder.recipe.recipe import Recipe
from autotune.builder.recipe.repairs import parse_repair
from autotune.errors import AutotuneError
from autotune.hailo.alls import nms
from autotune.hailo.alls.layer_names import ParsedLayer
from autotune.hailo.alls.syntax import without_invisibles

RECIPE_FILE = "recipe.yaml"
RECIPE_FORMAT = 1
_CHOICES: dict[str, Any] = {
    name: (Annotated[str | None, BeforeValidator(knob.parse)], None)
    for name, knob in knobs.SCRIPT_KNOBS.items()
}
_Settings: Any = create_model("Settings", __base__=Section, **_CHOICES)
_Resolution = Annotated[str, BeforeValidator(knobs.KNOBS[knobs.RESOLUTION].parse)]


class _NamedLayer(Section):
    name: str
    type: str | None = None
    nodes: list[str] = []
    inputs: list[str] = []


class _Part(Section):
    starts_after: list[str] = Field(min_length=1)
    end_nodes: list[str] = Field(min_length=1)


class RecipeFile(Section):
    recipe_format: int
    arch: Annotated[str, BeforeValidator(values.arch)]
    resolution: _Resolution
    native_resolution: _Resolution
    net_name: str = Field(pattern=r"^\w+$")
    start_nodes: Names = []
    end_nodes: Names = []
    parts: list[_Part] = []
    rewrites: list[str] = []
    preprocessing: Preprocessing = Preprocessing()
    outputs: Outputs = Outputs()
    program: str | None = None
    classes: ClassNames = []
    settings: _Settings = _Settings()
    repairs: list[Annotated[str, BeforeValidator(parse_repair)]] = []
    layers_16bit: list[str] = []
    layers_4bit: list[str] = []
    layers_clipped: list[str] = []
    sigmoid_after: list[str] = []
    add_nms: bool = False
    script: Annotated[str, BeforeValidator(lambda text: without_invisibles(str(text)))] = ""
    nms_config: str | None = None
    layers: list[_NamedLayer] | None = None
    script_end_nodes: Names | None = None
    goal: Goal = Goal()
    score_folder: UserPath | None = None

    def recipe(self, origin: Origin) -> Recipe:
        with origin.blame("nms_config"):
            config = nms.parse_config(self.nms_config, "its JSON") if self.nms_config else None
        if both := [node for node in self.layers_4bit if node in self.layers_16bit]:
            raise AutotuneError(
                f"{origin.of(('layers_4bit',))}{both[0]!r} is also in layers_16bit. Keep it in one list."
            )
        layers = {each.name: ParsedLayer(each.type, each.nodes, each.inputs) for each in self.layers or ()}
        settings, named = self.settings.model_dump(exclude_none=True), None if self.layers is None else layers
        parts = [part.model_dump() for part in self.parts]
        return Recipe.model_validate(
            {**dict(self), "settings": settings, "nms_config": config, "layers": named, "parts": parts}
        )


def read_recipe_file(given: Path, flags: Flags) -> tuple[RecipeFile, Origin]:
    path = given / RECIPE_FILE if given.is_dir() else given
    if given.is_dir() and not path.exists():
        raise AutotuneError(f"{given} holds no {RECIPE_FILE}. `autotune export STUDY` writes one.")
    refuse_other_file(path)
    if path.suffix == ".db":
        raise AutotuneError(f"{path} is a study. `autotune export STUDY` writes the recipe of its winner.")
    if is_model(path):
        raise AutotuneError(f"{path} is a model. Name the recipe first: `autotune build RECIPE MODEL`.")
    raw, lines = read_yaml(path, "recipe")
    if not isinstance(raw, dict) or "recipe_format" not in raw:
        raise AutotuneError(f"{path} is not a recipe. Name a folder that `autotune export` wrote.")
    if raw["recipe_format"] != str(RECIPE_FORMAT):
        raise AutotuneError(
            f"{path} has recipe_format '{raw['recipe_format']}', and this autotune reads only "
            f"{RECIPE_FORMAT}. If a newer autotune wrote it, upgrade autotune."
        )
    origin = Origin(path, lines, {("arch",): "--arch"} if flags.arch else {})
    raw |= {"arch": flags.arch} if flags.arch else {}
    return validate(RecipeFile, raw, origin, (), path.absolute().parent), origin
