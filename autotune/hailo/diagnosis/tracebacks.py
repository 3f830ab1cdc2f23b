"""Following Python tracebacks: where an error was raised, and its own message."""

import re
from dataclasses import dataclass, field

HEADER = "Traceback (most recent call last)"
_LONGEST_MESSAGE = 600
_MOST_LINES = 20  # of one error
_FRAMES = (
    re.compile(r'File "(?P<path>[^"]{1,500})", line \d+(?:, in (?P<function>\S+))?'),
    re.compile(r"│ (?P<path>\S{1,500}\.py):\d+ in (?P<function>[\w<>]+)"),  # drawn in a box
    # A notebook's two forms.
    re.compile(r"File (?P<path>\S{1,500}\.py):\d+(?:, in (?:\w+\.)*(?P<function>[\w<>]+))?"),
    re.compile(r"\[?(?P<path>/\S{1,500}?\.py)(?:\]\(\S*)? in (?P<function>[\w<>]+)"),
)
_NUMBERED_SOURCE = re.compile(r"│|(?:-+> *)?\d+(?: |$)")
_RAISED = re.compile(r"(?:\w+\.)*(?!Node:)[A-Z]+[a-z]\w*(?::|$)")  # after a frame, any class name will do
_ERROR = re.compile(r"(?:\[error\] )?(?:[\w.]*(?:Error|Exception)|hailo_\w+\.[\w.]*\.[A-Z]\w+)(?::|$)")
_LOGGED = re.compile(r"\[(?:info|debug|warning|error|HailoRT)|<Hailo |%\||\d\d:\d\d:\d\d")
_LOST_BREAK = re.compile(r'(?<=\S) {2,}(?=File "|Traceback \(|[\w.]{1,200}(?:Error|Exception): )')
_GOES_ON = re.compile(r":$|Exception encountered when calling [^:]{1,200}$|Failed \(\w+ time: [^)]*\)$")
_ALGORITHM = r"hailo_model_optimization/algorithms/.*"

# Matched against "path:function" of each frame, and each error's text. The first row wins, because
# stages call each other's code: optimize() applies the script, and the emulator runs the optimizer's layers.
_PLACES = tuple(
    (place, re.compile(expression))
    for place, expression in (
        ("noise_analysis", r"noise_analysis\w*\.py|/lat_utils/|hailo_sdk_client/.*:_?analyze_noise$"),
        ("in_parse", r"\bmodel_translator[/.]|hailo_sdk_client/.*:(?:translate|_?parse)_(?:onnx|tf)_model"),
        # What a script command adds, or a step that it sets, says more than the stage that ran it.
        ("in_added_layer", r"/acceleras/.*postprocess.*:\w*(?:softmax|argmax|logits)"),
        ("in_nms", r"/(?:acceleras|hailo_sdk_client)/.*(?:postprocess|[/_]nms)[^:]*:(?!<module>)"),
        ("in_nms", r"/hailo_postprocess\.py:\w*call$|^[\w.]+: .*\bHailoPostprocess\b"),
        ("in_script", r"/script_parser/|:load_model_script|:_apply_model_modification"),
        ("in_emulate", r"hailo_sdk_client/(?:emulator/|.*:_?infer(?:_emulator|_context)?$)"),
        ("in_compile", r"hailo_sdk_client/(?:allocator/|.*:_?compile$)"),
        (
            "in_added_layer",
            r"/acceleras/.*(?:(?<!layer_)normalization|conversion|resize)\w*\.py:(?!<module>)",
        ),
        ("in_tuning", rf"{_ALGORITHM}(?:fine_?tun|qft|ada_?round|bias_correction)[^:]*:(?!<module>)"),
        ("in_preparation", rf"{_ALGORITHM}(?:clip|equaliz|matmul_corr|decompos|dead_)[^:]*:(?!<module>)"),
        ("in_optimize", r"hailo_sdk_client/.*:_?(?:optimize\w*|\w*quantiz\w+)$"),
        ("in_optimize", r"hailo_model_optimization(?:/.*:(?!<module>)|\.)"),
        ("device_error", r"hailo_platform(?:/.*:(?!<module>)|\.)|^HailoRT\w*Exception"),
        ("in_script", r"^[\w.]*(?:ScriptParser|NMSConfig)\w*(?:Error|Exception)"),
        ("in_optimize", r"^Acceleras\w+|^BackendQuantization"),
        (
            "in_parse",
            r"^Unsupported\w*(?:Layer|Operation)Error|^UnexpectedNodeError|hailo_sdk_client/.*fuser",
        ),
        (
            "in_compile",
            r"^[\w.]*BackendAllocator|^(?:Mapping Failed|Builder fail|Failed to produce compiled)",
        ),
        ("import_failed", r"/(?:hailo_sdk_\w+|hailo_model_optimization|tensorflow)/(?!.*main).*:<module>$"),
        ("in_script", r"^[\w.]+: .*\bNMS"),
        ("unknown", r"\bhailo_sdk_\w+[/.]"),
        ("in_zoo", r"/hailo_model_zoo/|^<Hailo Model Zoo ERROR>"),
        ("unknown", r"-packages/"),  # a library: the frames that called it may have been cut off
        ("outside_compiler", r"\.py:"),
    )
)


def lines_in(line: str) -> list[str]:
    """A pasted traceback may have spaces where its line breaks were."""
    return _LOST_BREAK.split(line) if line.count('File "') + line.count(HEADER) > 1 else [line]


@dataclass
class Raised:
    """The last error of a log. In a chain of tracebacks, the frames of all of them count."""

    message: str = ""
    said: list[str] = field(default_factory=list)  # the last errors in full, with the lines that follow each
    _lines_left: int = 0
    _row: int = len(_PLACES)
    _inside: bool = False  # between a header or frame, and its error
    _indent: int | None = None  # of the last frame
    _after_frame: bool = False
    _goes_on: bool = False

    @property
    def place(self) -> str | None:
        """A cause's code."""
        return _PLACES[self._row][0] if self._row < len(_PLACES) else None

    @property
    def wants_next_line(self) -> bool:
        return self._inside or self._goes_on or self._lines_left > 0

    def is_code(self, line: str, text: str) -> bool:
        """Whether the line is a frame or quoted source, and so no message. `text` is without its prefix."""
        indent, after_frame, self._after_frame = line.find(text[:20]), self._after_frame, False
        if frame := next(filter(None, (form.match(text) for form in _FRAMES)), None):
            path = frame["path"].replace("\\", "/")
            self._locate(f"/{path}:{frame['function'] or ''}")
            self._inside, self._indent, self._after_frame, self._goes_on = True, indent, True, False
            return True
        if HEADER in text:
            self._inside, self._indent, self._goes_on = True, None, False
            return True
        if self._inside and text.startswith("Node: "):  # TensorFlow gives its reason after these frames
            self.message = self.message.partition(" Detected at node")[0]
            self._inside, self._goes_on = False, True
            return True
        if not self._inside or _RAISED.match(text) or _LOGGED.search(line[: indent + 80]):
            return False
        deeper = self._indent is not None and indent > self._indent
        return after_frame or deeper or bool(_NUMBERED_SOURCE.match(text))

    def is_error(self, line: str, text: str) -> bool:
        """Whether the line starts an error. Call it for each line that is not code."""
        if _ERROR.match(text) or (self._inside and _RAISED.match(text)):
            self.note(text)
            self._lines_left = _MOST_LINES
            self._keep(text)
            return True
        if _LOGGED.search(line[:100]):
            self._inside &= "%|" in line  # a bar can be drawn in the middle of a traceback
            self._lines_left = _MOST_LINES if text.startswith("[error]") else 0
        elif self._goes_on:
            self.note(f"{self.message} {text}")
        self._keep(text)
        self._goes_on &= self.message.endswith(text)
        return False

    def note(self, text: str) -> None:
        self._inside = False
        if not (self.message and text.endswith("Compilation failed")):  # which says less than any message
            self.message = text.removeprefix("[error] ")[:_LONGEST_MESSAGE]
        self._goes_on = len(text) < _LONGEST_MESSAGE and bool(_GOES_ON.search(text))
        self._locate(re.sub(r"\S*/\S*", "", self.message))  # a path in a message is not a frame

    def _keep(self, text: str) -> None:
        if re.match(r"\S{0,80}\$ ", text):  # a shell's prompt: the rest is not the compiler's
            self._lines_left = 0
        if self._lines_left:
            self._lines_left -= 1
            self.said = [*self.said[-2 * _MOST_LINES :], text]

    def _locate(self, where: str) -> None:
        rows = enumerate(_PLACES[: self._row])
        self._row = next((row for row, (_, expression) in rows if expression.search(where)), self._row)
