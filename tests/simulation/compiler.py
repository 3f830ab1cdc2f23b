"""How a simulated compiler responds. Its durations, speeds and failures follow public logs.

Each seed draws another model of a kind, with every effect scattered.
"""

from __future__ import annotations

import hashlib
import itertools
import math
import random
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from autotune.builder.config.schema import Budget, Device, Goal, Limits
from autotune.builder.recipe import knobs
from autotune.builder.recipe.knobs import (
    COMPILER_EFFORT,
    COMPRESSION_LEVEL,
    END_NODES,
    FPS_TARGET,
    MAX_UTILIZATION,
    OPTIMIZATION_LEVEL,
    RESOLUTION,
)
from autotune.builder.spec import KeptFile
from autotune.runtime.inputs import InputSpec
from autotune.runtime.tasks.base import Layout, TaskSpec
from autotune.search.study.reader import Study
from autotune.search.study.spec import RunSettings, StudySpec

MINUTE, HOUR = 60, 3600
SPACE = {
    OPTIMIZATION_LEVEL: ["0", "1", "2"],
    COMPRESSION_LEVEL: ["0", "1", "2"],
    MAX_UTILIZATION: ["default", "0.8", "0.9", "1.0"],
    COMPILER_EFFORT: ["1", "0", "max"],
    FPS_TARGET: ["none", "120"],
    RESOLUTION: ["640x640", "480x640", "512x512", "384x512", "416x416", "320x416", "320x320", "256x320"],
    END_NODES: ["heads", "activated", "outputs"],
}
SEVERAL_CONTEXTS = {"default": 165.4, "0.8": 182.4, "0.9": 201.6, "1.0": 195.3}  # a YOLO on a Hailo-8L
ONE_CONTEXT = {"default": 5059, "0.8": 5130, "0.9": 7212, "1.0": 8569}  # YOLOv8n-cls on a Hailo-8L
ON_GPU = {"0": 57, "1": 10 * MINUTE, "2": 14 * MINUTE}
ON_CPU = {"0": 75, "1": 13 * MINUTE, "2": 29 * MINUTE}
PARSE, EMULATE, SCREEN = 15, 40, 10


@dataclass(frozen=True)
class Kind:
    compile_seconds: float = 12 * MINUTE
    optimize_seconds: dict = field(default_factory=lambda: ON_GPU)
    by_cap: dict = field(default_factory=lambda: SEVERAL_CONTEXTS)
    contexts: int = 4  # when it does not fit one
    level_0_loss: float = 0.02  # of agreement
    float_loss: float = 0.06  # at half the side
    last_cut_fails: str | None = "layer_infeasible"
    least_cap: float = 0  # under it, too many tensors cross between contexts
    hopeless_share: float = 0  # of compiles with no valid partition, unless contexts are forced
    crash_share: float = 0.03
    size_exponent: tuple = (0.3, 1.2)  # like the next two, the range that a model's is drawn from
    compression_gain: tuple = (0, 0.08)
    at_effort_0: tuple = (0.7, 0.95)
    fps_by_cut: dict = field(default_factory=lambda: {"heads": 1, "activated": 0.99, "outputs": 0.9})
    loss_by_level: dict = field(default_factory=lambda: {"0": 1, "1": 0.65, "2": 0.3})
    # Ranges. What one context takes at the native size, in chips: control, compute and memory.
    needs: tuple = ((1.7, 2.4), (0.8, 1.4), (0.8, 1.4))
    need_exponents: tuple = ((0, 0.15), (0, 0.3), (0.1, 0.4))  # of the share of pixels
    step: tuple = (1.6, 6.7)  # the gain of one context: the Zoo's 10th and 90th percentiles at batch size 1
    batch_size: int = 1
    link: float = 1  # the time of loading a context, against the Zoo's host. A Pi 5 has 2, and 4 with Gen2


KINDS = {
    "nano YOLO": Kind(),
    "one-context classifier": Kind(
        45,
        ON_GPU,
        ONE_CONTEXT,
        1,
        level_0_loss=0.01,
        float_loss=0.12,
        last_cut_fails=None,
        needs=((0.3, 0.5),) * 3,
    ),
    "segmenter that needs high caps": Kind(13 * MINUTE, ON_CPU, least_cap=0.9),
    "partitions that time out": Kind(15 * MINUTE, hopeless_share=0.5),
    "hard to quantize, no GPU": Kind(8 * MINUTE, ON_CPU, level_0_loss=0.08),
    "large YOLOv10": Kind(31 * MINUTE, contexts=8, last_cut_fails="parse_unsupported_op", hopeless_share=0.1),
    # No log shows this. It is here because the forecast expects the opposite.
    "slower at higher caps": Kind(by_cap={"default": 200, "0.8": 185, "0.9": 160, "1.0": 140}),
}
_CONTROL_BOUND = ((0.91, 0.99), (0.5, 0.7), (0.4, 0.6))
_MEMORY_BOUND = ((0.7, 0.85), (0.5, 0.7), (0.98, 1.1))
_SMALLER = {
    "needs": ((1.1, 1.25), (0.6, 0.9), (0.6, 0.9)),
    "need_exponents": ((0.3, 0.5),) * 3,
    "float_loss": 0.025,
}
STEP_KINDS = {
    "one context at the highest caps": Kind(
        contexts=2, needs=_CONTROL_BOUND, need_exponents=((0, 0.03),) * 3
    ),
    "one context with 4-bit weights": Kind(contexts=2, needs=_MEMORY_BOUND, need_exponents=((0, 0.1),) * 3),
    "one context at a smaller size": Kind(contexts=3, **_SMALLER),
    "the same, at batch size 8 on a Pi 5": Kind(contexts=3, batch_size=8, link=2, **_SMALLER),
    "4-bit weights, no GPU, PCIe Gen2": Kind(
        optimize_seconds=ON_CPU, contexts=2, needs=_MEMORY_BOUND, need_exponents=((0, 0.1),) * 3, link=4
    ),
}
NO_STEP_KINDS = {
    "one context just out of reach": Kind(
        contexts=2, needs=((1.15, 1.3), (0.6, 0.9), (0.6, 0.9)), need_exponents=((0, 0.05),) * 3
    ),
    "one context only at sizes that miss the goal": Kind(contexts=3, **{**_SMALLER, "float_loss": 0.3}),
    # As for the Zoo's stereonet, and its YOLOv5 with NMS on the chip.
    "one context is no faster": Kind(contexts=2, needs=_CONTROL_BOUND, step=(0.55, 1.05)),
}
# No log shows any of these. Each contradicts the forecast on two knobs.
CONTRARY_KINDS = {
    "slower when smaller or compressed": Kind(size_exponent=(-0.6, -0.2), compression_gain=(-0.15, -0.05)),
    "fastest at effort 0 and the second cut": Kind(
        at_effort_0=(1.15, 1.4), fps_by_cut={"heads": 1, "activated": 1.25, "outputs": 0.9}
    ),
    "less accurate at higher levels, fastest at caps of 0.8": Kind(
        by_cap={"default": 170, "0.8": 205, "0.9": 165, "1.0": 150},
        level_0_loss=0.01,
        loss_by_level={"0": 1, "1": 2.5, "2": 5},
    ),
}


class Model:
    def __init__(self, kind, seed):
        self.kind, self.seed = kind, seed
        self._uniform = cache(lambda bounds, *about: self._draw(*about).uniform(*bounds))
        self._gauss = cache(lambda about: random.Random(about).gauss(0, 1))

    def _draw(self, *about):
        return random.Random(repr((self.seed, *about)))

    def _scatter(self, spread, *about):
        return math.exp(spread * self._gauss(repr((self.seed, *about))))

    def _share(self, params):
        return math.prod(map(int, params[RESOLUTION].split("x"))) / 640**2

    def float_agreement(self, size):
        shrunk = 1 - max(map(int, size.split("x"))) / 640
        loss = self.kind.float_loss * self._scatter(0.5, "float") * (2 * shrunk) ** 1.5
        return 1 - loss - 0.004 * self._draw(size).random() * (size != "640x640")

    def agreement(self, params):
        level, compression = params[OPTIMIZATION_LEVEL], int(params[COMPRESSION_LEVEL])
        by_level = self.kind.loss_by_level[level] * self._scatter(0.2, "level", level)
        by_compression = ((1.6 if level == "2" else 2.3) * self._scatter(0.2, "compression")) ** compression
        by_cut = {"heads": 1, "activated": 1.2, "outputs": 8 if self.kind.last_cut_fails else 1.5}[
            params[END_NODES]
        ]
        own = self._scatter(
            0.15, *(params[knob] for knob in (*knobs.GRAPH, COMPRESSION_LEVEL, OPTIMIZATION_LEVEL))
        )
        loss = self.kind.level_0_loss * self._scatter(0.3, "loss") * by_level * by_compression * by_cut * own
        return max(0, self.float_agreement(params[RESOLUTION]) - loss)

    def needs(self, params):
        """What one context takes of each resource, in chips."""
        ranges = enumerate(zip(self.kind.needs, self.kind.need_exponents, strict=True))
        needs = [
            self._uniform(need, "need", at) * self._share(params) ** self._uniform(exponent, "growth", at)
            for at, (need, exponent) in ranges
        ]
        needs[2] *= 1 - 0.1 * int(params[COMPRESSION_LEVEL]) * self._uniform((0.6, 1), "weights")
        return [need * {"heads": 1, "activated": 1.01, "outputs": 1.15}[params[END_NODES]] for need in needs]

    def loads(self, params):
        """The same, over what the caps allow."""
        cap = (
            1
            if params[COMPILER_EFFORT] == "max"
            else float(params[MAX_UTILIZATION].replace("default", "0.75"))
        )
        return [
            need / allowed
            for need, allowed in zip(self.needs(params), (cap, cap, min(cap, 0.9)), strict=True)
        ]

    def contexts(self, params):
        fits = max(self.loads(params)) <= 1 and "forced_contexts" not in params.get("repair", "")
        return 1 if fits else self.kind.contexts

    def _of_regime(self, params):
        """Several contexts are loaded for each batch: 60% of the time at batch size 1, in the Zoo."""
        if self.kind.contexts == 1:
            return 1
        if self.contexts(params) > 1:
            return 1 / (0.4 + 0.6 * self.kind.link / self.kind.batch_size)
        return math.exp(self._uniform(tuple(map(math.log, self.kind.step)), "step"))

    def fps(self, params):
        """max is a sweep over the caps."""
        if params[COMPILER_EFFORT] == "max":
            swept = (
                {**params, COMPILER_EFFORT: "1", MAX_UTILIZATION: caps} for caps in SPACE[MAX_UTILIZATION]
            )
            return max(map(self.fps, swept))
        caps, graph = params[MAX_UTILIZATION], (params[RESOLUTION], params[END_NODES])
        fps = self.kind.by_cap[caps] * self._scatter(0.05, "caps", caps) * self._scatter(0.03, graph, caps)
        fps *= self._share(params) ** -self._uniform(self.kind.size_exponent, "exponent")
        gain = self._uniform(self.kind.compression_gain, "compression gain")
        fps *= (1 + gain * (self.contexts(params) > 1)) ** int(params[COMPRESSION_LEVEL]) * self._of_regime(
            params
        )
        fps *= self._uniform(self.kind.at_effort_0, "effort") if params[COMPILER_EFFORT] == "0" else 1
        fps *= self.kind.fps_by_cut[params[END_NODES]] * self._scatter(0.02, "cut", params[END_NODES])
        return (
            min(fps, 1.05 * float(params[FPS_TARGET]))
            if self.contexts(params) == 1 and params[FPS_TARGET] != "none"
            else fps
        )

    def optimize_seconds(self, params):
        return (self.kind.optimize_seconds[params[OPTIMIZATION_LEVEL]] + EMULATE) * self._share(params) ** 0.7

    def parses(self, params):
        return params[END_NODES] != "outputs" or self.kind.last_cut_fails != "parse_unsupported_op"

    def compile(self, params):
        """Its seconds, and its kind of failure or None."""
        kind, effort = self.kind, params[COMPILER_EFFORT]
        about = [params[knob] for knob in (*knobs.GRAPH, COMPRESSION_LEVEL, MAX_UTILIZATION, COMPILER_EFFORT)]
        seconds = kind.compile_seconds * {"0": 0.45, "1": 1, "max": 6}[effort] * self._share(params) ** 0.3
        seconds *= self._scatter(0.25, "time", about)
        if params[END_NODES] == "outputs" and kind.last_cut_fails:
            return 10, "no_valid_partition" if effort == "max" else "layer_infeasible"
        if self.contexts(params) > 1 and "one_context" in params.get("repair", ""):
            return 15 * self._scatter(0.8, "miss"), "single_context_overflow"
        if self.contexts(params) == 1 < kind.contexts:
            seconds *= 0.2
        if effort != "max" and float(params[MAX_UTILIZATION].replace("default", "0.6")) < kind.least_cap:
            return seconds, "context_io_overflow"
        hopeless = (
            self._draw("hopeless", params[RESOLUTION], params[END_NODES], params[MAX_UTILIZATION]).random()
            < kind.hopeless_share
        )
        cured = "forced_contexts" in params.get("repair", "") and self._draw("cure", about).random() < 0.5
        if hopeless and effort != "0" and not cured:
            return 3 * HOUR + 43 * MINUTE, "mapping_timeout"
        return seconds, "compiler_crash" if self._draw("crash", about).random() < kind.crash_share else None

    def best_fps(self, floor):
        variants = (dict(zip(SPACE, labels, strict=True)) for labels in itertools.product(*SPACE.values()))
        accurate = (
            v for v in variants if not knobs.conflict(v) and self.parses(v) and self.agreement(v) >= floor
        )
        usable = (v for v in accurate if (compiled := self.compile(v))[1] is None and compiled[0] < 2 * HOUR)
        return max(map(self.fps, usable), default=None)


def simulated_study(*, space=None, baseline=None, goal=None, script="", seed=0, trials=None, batch_size=1):
    space = {**SPACE, **(space or {})}
    nothing = KeptFile(name="source", sha256=hashlib.sha256().hexdigest(), origin="", fingerprint="")
    spec = StudySpec(
        name="simulated",
        arch="hailo8l",
        compiler="dfc",
        compiler_version="simulated",
        seed=seed,
        goal=Goal.model_validate({"min_agreement": 0.95, **(goal or {})}),
        score_folder="",
        model=nothing,
        exports={},
        data=nothing,
        script_file=nothing if script else None,
        calibration_count=1024,
        held_out_count=128,
        inputs=[InputSpec("images", (640, 640, 3), channels_first=True)],
        native="640x640",
        start_nodes=[],
        chip_inputs=["images"],
        has_front=False,
        cuts={cut: [cut] for cut in space[END_NODES]},
        heads={},
        task=TaskSpec(Layout("yolov8", ()), 0.2, 0.7),
        script=script,
        nms_config=None,
        net_name="net",
        space=space,
        baseline={knob: labels[0] for knob, labels in space.items()} | (baseline or {}),
    )
    budget = Budget.model_validate({"hours": 8, "trials": trials})
    return Study(
        Path("simulated.db"),
        spec,
        RunSettings(budget=budget, limits=Limits(compile="2h"), device=Device(batch_size=batch_size)),
    )
