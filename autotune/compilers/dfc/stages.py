"""The requests and replies of the DFC's stages. worker.py sees them as plain JSON."""

from __future__ import annotations

from autotune.alls.retarget import Layer
from autotune.stages.stage import Request, Stored


class LogFacts(Stored):
    """What the stage's logs say. The executor adds them to the reply."""

    contexts: int | None = None
    estimated_fps: float | None = None
    snr_db: dict[str, float] = {}
    optimization_level: int | None = None
    warnings: list[str] = []


class DfcReply(Stored):
    notes: list[str] = []
    log: LogFacts = LogFacts()


class Parse(Request):
    stage = "parse"
    model: str
    arch: str
    net_name: str
    start_nodes: list[str]
    end_nodes: list[str]


class Parsed(DfcReply):
    layers: dict[str, Layer]
    outputs: list[str]  # the layers that feed the outputs
    scope: str | None = None  # the network's name

    def input_layers(self, tensors: list[str]) -> list[str]:
        """The layer of each of the chip's inputs: the one made from it, or else the next in order."""
        inputs = sorted(name for name, layer in self.layers.items() if layer.type == "input_layer")
        in_order = [*inputs, *(f"input_layer{number}" for number in range(len(inputs) + 1, len(tensors) + 1))]
        return [
            next((name for name in inputs if tensor in self.layers[name].nodes), default)
            for tensor, default in zip(tensors, in_order, strict=False)
        ]

    def input_shapes(self, tensors: list[str]) -> list[list[int] | None]:
        return [
            self.layers[name].shape if name in self.layers else None for name in self.input_layers(tensors)
        ]


class Emulate(Request):
    stage = "emulate"
    data: dict[str, str]  # the file for each input layer
    outer_size: list[int] | None


class Emulated(DfcReply):
    outputs: int


class Optimize(Emulate):
    stage = "optimize"
    snr_layers: list[str]


class Optimized(DfcReply):
    share_4bit: float | None
    snr_db: dict[str, float]


class Analyze(Emulate):
    stage = "analyze"


class Analyzed(DfcReply):
    snr_db: dict[str, float]  # by layer of the optimized graph


class Compile(Request):
    stage = "compile"


class Profiled(DfcReply):
    fps: float | None = None
    contexts: float | None = None
