"""The requests and replies of the DFC's stages. worker.py sees them as plain JSON."""

from autotune.builder.result import ParsedModel
from autotune.builder.stages.stage import LogFacts, Request, Stored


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


class Parsed(DfcReply, ParsedModel):
    pass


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
