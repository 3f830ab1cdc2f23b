"""The recipe: everything that defines a build, except the model's weights and the data."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from autotune.hailo.alls.layer_names import ParsedLayer
from autotune.model.parts import Division, Part


class Recipe(BaseModel):
    """It does not say why it was chosen, so equal recipes give equal builds."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    arch: str
    net_name: str
    resolution: str
    start_nodes: list[str]
    end_nodes: list[str]
    rewrites: list[str] = []  # that the model was given before any stage
    settings: dict[str, str]  # a choice for each script knob
    script: str  # the lines that the settings and repairs are applied to
    nms_config: dict[str, Any] | None = None  # the file that the script names
    add_nms: bool = False  # generate NMS for the model's head
    repairs: list[str] = []
    # These name ONNX nodes, so they need no parse and outlive retraining.
    layers_16bit: list[str] = []
    layers_4bit: list[str] = []  # in place of the DFC's own choice
    layers_clipped: list[str] = []
    sigmoid_after: list[str] = []
    # The DFC numbers layers as it parses, so `conv42` needs one of these two to keep its meaning.
    layers: dict[str, ParsedLayer] | None = None  # the ONNX nodes of each layer that is named
    script_end_nodes: list[str] | None = None  # the names are those of this cut, at the native resolution
    parts: list[Part] = []  # none for one ordinary HEF
    on_host: list[str] = []  # nodes that the compiler refused; the build then plans the parts around them

    calibration_samples: int | None = None  # that the compiler gets, if not those that the script uses
    notes: list[str] = []  # on the user's lines that it leaves out

    @property
    def division(self) -> Division:
        return Division(self.start_nodes, self.end_nodes, self.parts)

    @property
    def is_split(self) -> bool:
        return bool(self.parts or self.on_host)
