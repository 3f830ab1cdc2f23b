"""The table of knobs. The search file, `init`, the script, the tables and the forecast all read it.

Every choice is a string, because Optuna changes other types on resume.
"""

import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np

from autotune import values
from autotune.hailo.alls import settings, syntax
from autotune.hailo.alls.commands import CAP_KEYWORDS, stage_of
from autotune.hailo.alls.syntax import Script, parse

OPTIMIZATION_LEVEL = "optimization_level"
COMPRESSION_LEVEL = "compression_level"
MAX_UTILIZATION = "max_utilization"
COMPILER_EFFORT = "compiler_effort"
FPS_TARGET = "fps_target"
WIDTH_SPLITTER_DEFUSE = "width_splitter_defuse"
PARTIAL_ROW_BUFFERS = "partial_row_buffers"
OPTIMIZE_FOR_BATCH = "optimize_for_batch"
PARTITION = "partition"
RESOLUTION = "resolution"
END_NODES = "end_nodes"
EXTRA = "extra."  # the start of the name of a user's own knob, whose choices are script lines
GRAPH = (RESOLUTION, END_NODES)

Params = Mapping[str, str]
Choices = Mapping[str, Sequence[str]]


class Distances(NamedTuple):
    """How much two choices differ for each forecast: 0 is not at all, and 1 is almost unrelated."""

    fps: float = 0.4
    building: float = 0.4
    accuracy: float = 0.4


@dataclass(frozen=True)
class Knob:
    name: str  # its key in the search file
    affects: Literal["graph", "quantization", "compile"]
    description: str = ""
    parse: Callable[[object], str] = str  # a typed value to a choice
    defaults: tuple[str, ...] = ()
    read: Callable[[Script], str | None] = lambda script: None
    write: Callable[[Script, str], Script] | None = None
    requires: Mapping[str, Params] = field(default_factory=dict)  # by choice, what other knobs must be
    takes_fractions: bool = False  # so that `0,8` is one value
    fps_effect: Callable[[str], float] = lambda choice: 0  # the logarithm of its usual effect
    position: Callable[[str], float] | None = None  # where choices are ordered
    distances: Distances = field(default_factory=Distances)
    is_optional: bool = False  # a space has it only if it is listed, or suits the model


def utilization_label(shares: Mapping[str, float]) -> str:
    if set(shares) == {"all"}:
        return str(shares["all"])
    order = ("all", "control", "compute", "memory", "compute_16bit", "input_aligner", "apu")
    return ",".join(f"{name}={shares[name]}" for name in order if name in shares) or "default"


def utilization_of(label: str) -> dict[str, float]:
    if label == "default":
        return {}
    pairs = (part.rpartition("=") for part in label.split(","))
    return {name or "all": float(share) for name, _, share in pairs}


def mean_utilization(label: str) -> float:
    return statistics.fmean(utilization_of(label).values() or [0.6])  # the DFC's own on several contexts


def _parse_utilization(value: object) -> str:
    if isinstance(value, dict):
        if any(name.isdigit() for name in value):
            raise ValueError("Inside { }, a comma separates entries, so decimals need a point.")
        names = tuple(CAP_KEYWORDS)
        return utilization_label({values.one_of(name, names): _share(each) for name, each in value.items()})
    return "default" if values.is_unset(value) or values.word(value) == "default" else str(_share(value))


def _share(value: object) -> float:
    share = round(values.fraction(value), 6)
    if not 0.05 <= share <= 1.5:
        raise ValueError(
            f"'{value}' is not a share of the chip. Write default, or a fraction such as 0.8. "
            "Inside [ ], a comma separates values, so decimals need a point."
        )
    return share


def _parse_fps_target(value: object) -> str:
    return "none" if values.is_unset(value) else f"{values.positive(values.without_unit(value, 'fps')):g}"


def _parse_resolution(value: object) -> str:
    return "native" if values.word(value) == "native" else str(values.size(value))


def _argument_knob(
    name: str, command: str, keyword: str, description: str, choices: tuple[str, ...], **more: Any
) -> Knob:
    """A knob for one argument, which `default` leaves out."""

    def read(script: Script) -> str:
        return script.setting(command, keyword) or "default"

    def write(script: Script, choice: str) -> Script:
        if choice == read(script):
            return script
        if choice == "default":
            return syntax.remove_arguments(script, command, [keyword])
        return syntax.set_argument(script, command, keyword, choice)

    more = {"parse": partial(values.one_of, valid=("default", "disabled", "enabled")), **more}
    return Knob(
        name,
        "compile",
        description,
        defaults=choices,
        read=read,
        write=write,
        distances=Distances(fps=0.15, building=0.2),
        is_optional=True,
        **more,
    )


_FPS_BY_UTILIZATION = ((0.3, 0.6, 0.8, 0.9, 1.0, 1.2), (-0.3, 0.0, 0.1, 0.17, 0.15, 0.0))
_TABLE = (
    Knob(
        OPTIMIZATION_LEVEL,
        "quantization",
        "Higher levels keep more accuracy, and take longer. 3 needs 256 images, and 4 needs 1,024.",
        parse=partial(values.one_of, valid=settings.LEVELS),
        defaults=("0", "1", "2"),
        read=settings.level_in,
        write=settings.with_level,
        distances=Distances(fps=0, building=0.1, accuracy=0.5),
    ),
    Knob(
        COMPRESSION_LEVEL,
        "quantization",
        "Each step puts 20% more of the weights in 4 bits.",
        parse=partial(values.one_of, valid=settings.COMPRESSIONS),
        defaults=("0", "1", "2"),
        read=settings.compression_in,
        write=settings.with_compression,
        fps_effect=lambda level: 0.03 * int(level),
        position=float,
        distances=Distances(fps=0.25, building=0.25, accuracy=0.5),
    ),
    Knob(
        MAX_UTILIZATION,
        "compile",
        "The share of the chip that the compiler may use, or {control: 0.9, memory: 0.8}.",
        parse=_parse_utilization,
        defaults=("default", "0.8", "0.9", "1.0"),
        read=lambda script: utilization_label(settings.utilization_in(script)),
        write=lambda script, label: settings.with_utilization(script, utilization_of(label)),
        takes_fractions=True,
        fps_effect=lambda label: float(np.interp(mean_utilization(label), *_FPS_BY_UTILIZATION)),
        position=mean_utilization,
        distances=Distances(fps=2.5, building=3.0),
    ),
    Knob(
        COMPILER_EFFORT,
        "compile",
        "How long the compiler searches. 2 and max choose their own max_utilization and fps_target.",
        parse=partial(values.one_of, valid=settings.EFFORTS),
        defaults=("1", "0", "max"),
        read=settings.effort_in,
        write=settings.with_effort,
        # With max_utilization these fail in compile(). With an FPS target they are unconfirmed.
        requires={
            effort: {MAX_UTILIZATION: "default", FPS_TARGET: "none"} for effort in settings.EXHAUSTIVE_EFFORTS
        },
        fps_effect=lambda effort: {"0": -0.15, "2": 0.17, "max": 0.18}.get(effort, 0),
        distances=Distances(fps=0.25, building=0.5),
    ),
    Knob(
        FPS_TARGET,
        "compile",
        "The frame rate that the compiler aims at. It is ignored on several contexts.",
        parse=_parse_fps_target,
        defaults=("none",),
        read=settings.fps_target_in,
        write=settings.with_fps_target,
        fps_effect=lambda target: -0.02 * (target != "none"),
        distances=Distances(fps=0.1, building=0.1),
    ),
    _argument_knob(
        WIDTH_SPLITTER_DEFUSE,
        "allocator_param",
        "width_splitter_defuse",
        "An allocator setting that the Model Zoo disables for some YOLO models.",
        ("default", "disabled"),
    ),
    _argument_knob(
        PARTIAL_ROW_BUFFERS,
        "allocator_param",
        "enable_partial_row_buffers",
        "An allocator setting that the Model Zoo disables for some transformers.",
        ("default", "disabled"),
    ),
    _argument_knob(
        OPTIMIZE_FOR_BATCH,
        "performance_param",
        "optimize_for_batch",
        "The batch size that the compiler plans several contexts for.",
        ("default",),
        parse=lambda value: "default" if values.word(value) == "default" else str(values.count(value)),
        fps_effect=lambda size: 0.03 * (size != "default"),
    ),
    Knob(
        PARTITION,
        "compile",
        "zoo divides a transformer into contexts as the Model Zoo does for CLIP. It needs DFC 5.",
        parse=partial(values.one_of, valid=("default", "zoo")),
        defaults=("default", "zoo"),
        read=settings.partition_in,
        write=settings.with_partition,
        fps_effect=lambda choice: 0.1 * (choice == "zoo"),
        distances=Distances(fps=0.25, building=0.5),
        is_optional=True,
    ),
    Knob(
        RESOLUTION,
        "graph",
        "Input sizes, as height x width.",
        parse=_parse_resolution,
        takes_fractions=True,
        distances=Distances(fps=0.6, building=0.8, accuracy=0.3),
    ),
    Knob(
        END_NODES,
        "graph",
        "Where the chip ends: at the heads, after their activations, or at the outputs.",
        distances=Distances(fps=0.2, building=1.2, accuracy=0.8),
    ),
)
KNOBS = {knob.name: knob for knob in _TABLE}
SCRIPT_KNOBS = {knob.name: knob for knob in _TABLE if knob.write}


def knobs_of(space: Choices) -> list[Knob]:
    """The knobs of a space, with the user's own."""
    return [KNOBS.get(name) or _extra_knob(name, tuple(choices)) for name, choices in space.items()]


@cache
def _extra_knob(name: str, choices: tuple[str, ...]) -> Knob:
    statements = (statement for lines in choices for statement in parse(lines).statements)
    return Knob(name, "quantization" if "optimize" in map(stage_of, statements) else "compile")


def read_settings(script: Script) -> dict[str, str]:
    """The choices that a script makes. A knob is absent if the script leaves it to the DFC."""
    return {name: choice for name, knob in SCRIPT_KNOBS.items() if (choice := knob.read(script)) is not None}


def write_settings(script: Script, choices: Params) -> Script:
    for name, knob in SCRIPT_KNOBS.items():
        if knob.write and name in choices:
            script = knob.write(script, choices[name])
    return script


def conflict(params: Params) -> str | None:
    """Why these choices cannot be built together, if they cannot."""
    for name, choice in params.items():
        required = KNOBS[name].requires.get(choice, {}) if name in KNOBS else {}
        if any(params.get(other, value) != value for other, value in required.items()):
            return f"{name} {choice} needs {' and '.join(map(' '.join, required.items()))}."
    return None


def legal_combinations(space: Choices) -> tuple[list[str], list[dict[str, str]]]:
    """The knobs that restrict each other, and each combination of their choices that can be built."""
    rules = [(knob.name, *needs) for knob in KNOBS.values() for needs in knob.requires.values()]
    names = [name for name in dict.fromkeys(itertools.chain(*rules)) if name in space]
    every = (dict(zip(names, row, strict=True)) for row in itertools.product(*(space[n] for n in names)))
    return names, [params for params in every if not conflict(params)]


def as_written(params: Params) -> dict[str, Any]:
    """A trial's choices with the types and nesting that a search file gives them."""
    written: dict[str, Any] = {}
    for name, choice in params.items():
        if name.startswith(EXTRA):
            written.setdefault("extra", {})[name.removeprefix(EXTRA)] = choice
        elif name == MAX_UTILIZATION and "=" in choice:
            written[name] = utilization_of(choice)
        elif name in SCRIPT_KNOBS and settings.number(choice) is not None:
            written[name] = int(choice) if choice.lstrip("-").isdigit() else float(choice)
        else:
            written[name] = choice
    return written
