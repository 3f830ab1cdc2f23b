"""What a search file may say. The descriptions feed the JSON Schema that editors use."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    WithJsonSchema,
    create_model,
    model_validator,
)

from autotune import values
from autotune.builder.config.programs import PROGRAMS, ULTRALYTICS
from autotune.builder.recipe import knobs
from autotune.hailo.sandbox.process import memory_bytes
from autotune.runtime.inputs import ANTIALIASED, BILINEAR

USUAL_COMPILE_LIMIT = 2 * 3600.0
ACCURACY_MINIMUMS = ("min_accuracy_kept", "min_agreement")
_FITS = ("letterbox", "stretch", "crop", "square")
DEFAULT_MINIMUM = 0.95
MOST_CHOICES = 64  # of one knob
UNNAMED_CUT = "custom"

_SCALAR = {"type": ["string", "number", "null"]}
_ANY = WithJsonSchema(_SCALAR)
_DECIMAL_COMMA = re.compile(r"\d{1,9},\d{1,9}%?")


def _hints(*examples: object) -> WithJsonSchema:
    return WithJsonSchema({**_SCALAR, "examples": list(examples)})


def _optional(read: Callable[[object], object]) -> BeforeValidator:
    return BeforeValidator(lambda value: None if values.is_unset(value) else read(value))


def _one_of(*valid: str) -> BeforeValidator:
    return BeforeValidator(lambda value: values.one_of(value, valid))


def _as_list(value: object) -> object:
    if isinstance(value, list | tuple) and not value:
        raise ValueError("The list is empty. Give a value, or leave the key out.")
    return value if isinstance(value, list | tuple) else [value]


def _as_values(value: object) -> object:
    """People leave the brackets off, as in `0, 1, 2`. A lone `0,8` is one number."""
    if isinstance(value, str) and not _DECIMAL_COMMA.fullmatch(value):
        return re.split(r",\s" if re.search(r",\s", value) else ",", value)
    return _as_list(value)


def _as_choices(value: object) -> object:
    choices = _as_values(value)
    if isinstance(choices, list) and len(choices) > MOST_CHOICES:
        raise ValueError(f"A knob takes at most {MOST_CHOICES} values, more than a run can try.")
    return choices


def _as_whole_choices(value: object) -> object:
    """Where whole numbers are usual, `30,60` is as likely two of them."""
    if isinstance(value, str) and _DECIMAL_COMMA.fullmatch(value):
        listed, decimal = value.replace(",", ", "), value.replace(",", ".")
        raise ValueError(
            f"'{value}' could be the list [{listed}] or the number {decimal}. Write one of those."
        )
    return _as_choices(value)


def _list_schema(*examples: object) -> WithJsonSchema:
    item = {"type": ["string", "number", "object", "null"], "examples": list(examples)}
    return WithJsonSchema({"anyOf": [item, {"type": "array", "items": item}]})


def _path(value: object, info: ValidationInfo) -> Path:
    if not isinstance(value, str | Path) or not str(value).strip() or "\0" in str(value):
        raise ValueError("Give a path here.")
    folder: Path = (info.context or {}).get("folder", Path())
    typed = os.path.expanduser(str(value).strip())
    # Windows writes backslashes, and macOS stores an accent apart from its letter.
    spellings = [
        folder / spelling
        for text in (typed, typed.replace("\\", "/"), re.sub(r"\s", " ", typed))
        for spelling in (text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text))
    ]
    return next(filter(os.path.exists, spellings), spellings[0])


def _agreement(value: object, info: ValidationInfo) -> float | None:
    if values.is_unset(value):
        return None
    floor = values.fraction(value)
    if not 0 <= floor <= 1 and not info.data.get("score_command"):  # the user's metric has its own range
        raise ValueError(f"'{value}' is out of range. Agreement runs from 0 to 1, so write e.g. 0.95.")
    return floor


def _share_kept(value: object) -> float:
    share = values.fraction(value)
    if not 0 <= share <= 1.5:  # a larger resolution can keep more than all
        raise ValueError(f"'{value}' is out of range. It is a share of the float model's, such as 0.95.")
    return share


def _least_fps(value: object) -> float:
    floor = values.number(values.without_unit(value, "fps"))
    if floor < 0:
        raise ValueError(f"'{value}' must not be negative.")
    return floor


def _decibels(value: object) -> float:
    return values.number(values.without_unit(value, "db"))


def _milliseconds(value: object) -> float:
    return values.positive(values.without_unit(value, "ms"))


def _name(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("Give a node's name here. `autotune inspect MODEL` lists usable ones.")
    return value.strip()


def _text(value: object) -> str:
    if value is not None and (not isinstance(value, str) or "\0" in value):
        raise ValueError("Give one line of text here, in quotes if it holds brackets, ': ' or '#'.")
    return re.sub("[\xa0\u202f]", " ", value or "").strip()


def _host(value: object) -> str | None:
    return None if _text(value).lower() == "none" else _text(value)


def _device_python(value: object) -> str | None:
    python = _host(value)
    if python and (("/" in python and not python.startswith(("/", "~/"))) or not python.isprintable()):
        raise ValueError(f"Give a whole path on the device, such as /usr/bin/python3, not '{python}'.")
    return python


def _exports(value: object) -> object:
    if not isinstance(value, dict):
        return value
    sizes = [str(values.size(size)) for size in value]
    if repeated := [size for size, count in Counter(sizes).items() if count > 1]:
        raise ValueError(f"The resolution {repeated[0]} is given twice. Keep one of the two.")
    return dict(zip(sizes, value.values(), strict=True))


def _cuts(value: object) -> object:
    if value in (None, ["auto"]) or (isinstance(value, str) and value.strip().lower() == "auto"):
        return None
    if not value:
        raise ValueError("No end nodes are given. Write auto, or name some.")
    return value if isinstance(value, dict) else {UNNAMED_CUT: value}


def _switch(value: object) -> bool:
    return values.one_of(value, ("true", "yes", "on", "false", "no", "off")) in ("true", "yes", "on")


def _nms_choice(value: object) -> str:
    synonyms = {"true": "on", "yes": "on", "false": "off", "no": "off", "none": "off"}
    return synonyms.get(values.word(value)) or values.one_of(value, ("auto", "on", "off"))


def _auto_or_off(value: object) -> str:
    text = values.word(value)
    return "off" if text in ("false", "no", "none") else values.one_of(value, ("auto", "off"))


_Listed = BeforeValidator(_as_list)
UserPath = Annotated[Path, BeforeValidator(_path), WithJsonSchema({"type": "string"})]
Names = Annotated[list[Annotated[str, BeforeValidator(_name)]], _Listed, _list_schema()]
ClassNames = Annotated[
    list[Annotated[str, BeforeValidator(_name)]], BeforeValidator(_as_values), _list_schema()
]
Lines = Annotated[list[Annotated[str, BeforeValidator(_text)]], _Listed, _list_schema()]
Numbers = Annotated[
    list[Annotated[float, BeforeValidator(values.number)]] | None, BeforeValidator(_as_values), _list_schema()
]
NmsChoice = Annotated[
    str,
    BeforeValidator(_nms_choice),
    WithJsonSchema({"type": ["string", "boolean"], "examples": ["auto", "on", "off"]}),
]
AutoOrOff = Annotated[
    str,
    BeforeValidator(_auto_or_off),
    WithJsonSchema({"type": ["string", "boolean"], "examples": ["auto", "off"]}),
]
Count = Annotated[int | None, _optional(values.count), _ANY]
Duration = Annotated[
    float,
    BeforeValidator(lambda value: value if isinstance(value, float) else values.seconds(value)),
    _hints("90m", "2h"),
]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: Any) -> Any:
        """A key without a value is a key left out. Only an explicit null removes the default minimum."""
        if not isinstance(given, dict):
            return given
        blank = {key for key in cls.model_fields if given.get(key) in (None, "")}
        blank -= {key for key in ACCURACY_MINIMUMS if given.get(key, "") is None}
        return {key: value for key, value in given.items() if key not in blank}


class Preprocessing(Section):
    mean: Numbers = Field(default=None, description="Per channel, in 0-255 units.")
    std: Numbers = Field(default=None, description="Per channel, in 0-255 units.")
    channels: Annotated[str | None, _one_of("rgb", "bgr"), _hints("rgb", "bgr")] = Field(
        default=None, description="The channel order that the model takes."
    )
    fit: Annotated[str | None, _one_of(*_FITS), _hints(*_FITS)] = Field(
        default=None, description="How a photo is fitted to the input resolution."
    )
    resampling: Annotated[str | None, _one_of(BILINEAR, ANTIALIASED), _hints(BILINEAR, ANTIALIASED)] = Field(
        default=None, description="As in training. By default bilinear for a detector, and else antialiased."
    )


class Calibration(Preprocessing):
    data: UserPath = Field(
        description="An Ultralytics data.yaml, a folder of photos, or an .npy or .npz file."
    )


def _choices_field(knob: knobs.Knob) -> Any:
    choice = Annotated[str, BeforeValidator(knob.parse)]
    listed = BeforeValidator(_as_choices if knob.takes_fractions else _as_whole_choices)
    examples = [knobs.as_written({knob.name: default})[knob.name] for default in knob.defaults]
    annotation = Annotated[list[choice] | None, listed, _list_schema(*examples)]
    return annotation, Field(default=None, description=knob.description)


_ListedKnobs: Any = create_model(
    "ListedKnobs",
    __base__=Section,
    **{name: _choices_field(knob) for name, knob in knobs.KNOBS.items() if name != knobs.END_NODES},
)


class Space(_ListedKnobs):  # type: ignore[misc]
    """A key that is left out gets values that suit the model. A single value fixes the knob."""

    end_nodes: Annotated[
        dict[str, Names] | None,
        BeforeValidator(_cuts),
        WithJsonSchema({"type": ["string", "object", "array"], "examples": ["auto"]}),
    ] = Field(default=None, description="auto, names of proposed cuts, or {name: [node, ...]} for each cut.")
    extra: dict[str, Lines] = Field({}, description="Further choices between script lines.")


class Goal(Section):
    """What to maximize, and the limits that a winner must meet."""

    maximize: Annotated[str, _one_of(*values.AIMS), _hints(*values.AIMS)] = Field(
        default="fps", description="fps, app_fps, latency or accuracy."
    )
    # Before min_agreement, whose range depends on it.
    score_command: Annotated[str | None, _optional(_text)] = Field(
        default=None, description="Prints your own metric, in place of agreement."
    )
    min_agreement: Annotated[float | None, BeforeValidator(_agreement), _hints(0.95, "none")] = Field(
        default=None, description="The least agreement with the float model."
    )
    min_accuracy_kept: Annotated[float | None, _optional(_share_kept), _hints(0.95, "none")] = Field(
        default=None, description="The share of the float model's accuracy to keep; by default 0.95."
    )
    min_snr_db: Annotated[float | None, _optional(_decibels), _ANY] = Field(
        default=None, description="The least SNR of the worst output."
    )
    min_fps: Annotated[float | None, _optional(_least_fps), _ANY] = Field(
        default=None, description="The least FPS."
    )
    max_latency_ms: Annotated[float | None, _optional(_milliseconds), _ANY] = Field(
        default=None, description="The longest latency. It needs a device."
    )
    max_contexts: Count = Field(default=None, description="The most contexts.")

    @property
    def wants_speed(self) -> bool:
        return self.maximize != "accuracy"


class Budget(Section):
    """The search ends at whichever comes first. With neither hours nor until, it gets 8 hours."""

    hours: Annotated[float | None, _optional(values.hours), _ANY] = Field(
        default=None, description="By default 8."
    )
    until: Annotated[str | None, _optional(values.clock_time), _hints("07:00")] = Field(
        default=None, description="A time of day."
    )
    trials: Count = Field(
        default=None, description="The most trials. The first limit that is reached ends it."
    )


class Limits(Section):
    """Limits on each stage."""

    parse: Duration = 600.0
    optimize: Duration = 3 * 3600.0
    compile: Duration | None = Field(
        default=None, description="By default 2h, and longer while it makes progress."
    )
    stall: Duration = Field(default=1800.0, description="How long a compile may make no progress.")
    memory: Annotated[str, BeforeValidator(values.memory), _hints("80%", "24GB")] = Field(
        default="80%", description="Of a stage's processes together, without mapped files."
    )
    disk: Annotated[
        int,
        BeforeValidator(lambda value: value if isinstance(value, int) else values.byte_count(value)),
        _hints("20GB"),
    ] = Field(default=20 << 30, description="Above this, intermediate files are deleted.")
    isolate: Annotated[bool, BeforeValidator(_switch), WithJsonSchema({"type": ["boolean", "string"]})] = (
        Field(default=False, description="Run the compiler in bubblewrap, without network or write access.")
    )

    def value(self, name: str) -> float:
        """A limit in seconds or bytes."""
        return (
            memory_bytes(self.memory)
            if name == "memory"
            else float(getattr(self, name) or USUAL_COMPILE_LIMIT)
        )


def _batch_size(value: object) -> object:
    return "auto" if values.word(value) == "auto" else values.count(value)


class Device(Section):
    """Where FPS is measured."""

    host: Annotated[str | None, BeforeValidator(_host)] = Field(
        default=None, description="local, or an SSH destination."
    )
    batch_size: Annotated[int | Literal["auto"], BeforeValidator(_batch_size), _hints(1, 8, "auto")] = Field(
        default=1, description="A number, or auto."
    )
    frame: Annotated[str, BeforeValidator(lambda value: str(values.size(value))), _ANY] = Field(
        default="1080x1920", description="The camera's size, as height x width."
    )
    seconds: Annotated[int, BeforeValidator(values.count), _ANY] = Field(
        default=5, description="Length of one run."
    )
    python: Annotated[str | None, BeforeValidator(_device_python)] = Field(
        default=None, description="The Python on the device that has hailo_platform."
    )

    @property
    def usual_batch_size(self) -> int:
        """With auto, the larger ones are tried afterwards."""
        return 1 if self.batch_size == "auto" else self.batch_size


def _anchors(value: object) -> object:
    """One list for each stride, of widths and heights in turn or in pairs."""
    if not (isinstance(value, list) and value and all(isinstance(level, list) for level in value)):
        raise ValueError("Give one list for each stride, as in [[10, 13, 16, 30], [30, 61, 62, 45]].")
    levels = [
        [side for item in level for side in (item if isinstance(item, list) else [item])] for level in value
    ]
    if any(not level or len(level) % 2 for level in levels):
        raise ValueError("Each anchor needs a width and a height, in pixels.")
    return [[values.positive(side) for side in level] for level in levels]


def _variances(value: object) -> object:
    if not isinstance(value, list) or len(value) != 2:
        raise ValueError("Give two numbers, for the centre and the size, as in [0.1, 0.2].")
    return [values.positive(each) for each in value]


LAYOUTS = (
    *("yolov8", "yolov5", "yolov5_raw", "yolox", "distances", "nanodet", "fastestdet", "ssd", "detr"),
    *("boxes_and_scores", "top_k", "yunet", "classification", "embedding", "semantic", "dense", "unknown"),
)
_BOX_TASKS = ("detection", "segmentation", "pose", "oriented_boxes")


class Outputs(Section):
    """How to read the model's outputs, where the graph does not show it."""

    layout: Annotated[str | None, _one_of(*LAYOUTS), _hints(*LAYOUTS)] = Field(
        default=None, description="How to read the outputs."
    )
    task: Annotated[str | None, _one_of(*_BOX_TASKS), _hints(*_BOX_TASKS)] = Field(
        default=None, description="What a detector gives besides its boxes."
    )
    classes: Count = Field(default=None, description="The number of classes, without a background.")
    keypoints: Count = Field(default=None, description="The number of keypoints of an object.")
    strides: Annotated[
        list[Annotated[int, BeforeValidator(values.count)]] | None,
        BeforeValidator(_as_values),
        _list_schema(),
    ] = Field(default=None, description="The stride of each grid, in pixels.")
    anchors: Annotated[
        list[list[float]] | None, BeforeValidator(_anchors), WithJsonSchema({"type": "array"})
    ] = Field(
        default=None, description="For each stride, the anchors or SSD priors: width, height, ... in pixels."
    )
    variances: Annotated[list[float] | None, BeforeValidator(_variances)] = Field(
        default=None, description="Of an SSD, by default [0.1, 0.2]."
    )


class SearchFile(Section):
    """An autotune search. Paths are relative to this file."""

    model: UserPath = Field(description="An ONNX or float TFLite file, or an Ultralytics .pt.")
    arch: Annotated[str, BeforeValidator(values.arch), _hints(*values.ARCHS)]
    calibration: Calibration
    validation: Annotated[UserPath | None, _optional(lambda path: path)] = Field(
        default=None, description="A data.yaml, a COCO JSON file, a folder of class folders, or plain photos."
    )
    script: Annotated[UserPath | None, _optional(lambda path: path)] = Field(
        default=None, description="Your own .alls script, whose lines are kept."
    )
    start_nodes: Names | None = Field(
        default=None, description="Where the chip's part starts, if not at the inputs."
    )
    exports: Annotated[dict[str, UserPath], BeforeValidator(_exports)] = Field(
        {}, description="A separate export for a resolution, as {HxW: path}."
    )
    nms: NmsChoice = Field(
        "auto", description="auto adds NMS if it can and you give no script; on always; off never."
    )
    program: Annotated[
        str | None, _optional(lambda name: values.one_of(name, tuple(PROGRAMS))), _hints(*PROGRAMS)
    ] = Field(default=None, description="The program that will run the HEF.")
    classes: ClassNames = Field([], description="Keep only these classes of a detector.")
    remedies: AutoOrOff = Field(
        "auto", description="auto wins back accuracy that quantization loses; off does not."
    )
    outputs: Outputs = Field(default_factory=Outputs)
    space: Space = Field(default_factory=lambda: Space.model_validate({}))
    goal: Goal = Field(default_factory=Goal)
    budget: Budget = Field(default_factory=Budget)
    limits: Limits = Field(default_factory=Limits)
    device: Device = Field(default_factory=Device)

    @model_validator(mode="after")
    def _suit_the_program(self) -> "SearchFile":
        """Ultralytics fits each task as its training did, which is the default."""
        if not self.program:
            return self
        if self.nms == "off":
            raise ValueError(f"{self.program} needs NMS in the HEF. Remove `nms: off`.")
        fit = self.calibration.fit if self.program == ULTRALYTICS else PROGRAMS[self.program].fit
        if self.calibration.fit not in (None, fit):
            raise ValueError(f"{self.program} fits frames by {fit}. Remove `fit: {self.calibration.fit}`.")
        vars(self).update(nms="on", calibration=self.calibration.model_copy(update={"fit": fit}))
        return self


def keys_of(section: str | int | None, top: type[BaseModel] = SearchFile) -> list[str]:
    """The valid keys at the top of a file, or inside one section."""
    model: Any = top if section is None else top.model_fields[str(section)].annotation
    return list(getattr(model, "model_fields", ()))
