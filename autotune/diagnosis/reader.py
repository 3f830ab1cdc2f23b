"""The one log reader, for live runs and saved files. Of several runs in one file, the last counts."""

from __future__ import annotations

import re
from itertools import islice
from pathlib import Path

from autotune.diagnosis.causes import kind_of
from autotune.diagnosis.lines import LineSplitter, is_binary, seconds_of, split_prefix
from autotune.diagnosis.patterns import PATTERNS, Pattern
from autotune.diagnosis.run import Evidence, Run
from autotune.diagnosis.stall import DEFAULT_STALL_SECONDS, StallWatch
from autotune.diagnosis.tracebacks import HEADER, Raised, lines_in
from autotune.errors import AutotuneError
from autotune.files import require_file

_BLOCK_BYTES = 1 << 18
_TAIL = 30  # lines, which hold the whole summary of a benchmark
_PARTITION_SIGNALS = ("search", "failing", "neutral", "valid")
_FIRST_STEPS_OF_COMPILING = (
    "Building optimization options",
    "Finding the best partition to contexts",
    "Using Single-context flow",
    "Using Multi-context flow",
    "Applying selected partition",
)
_MAY_BE_HARMLESS = ("", "environment", "device_error", "unknown")
# These can look like text.
_OTHER_FILES = {".onnx": ("a model", "inspect"), ".hef": ("a HEF", "inspect"), ".alls": ("a script", "check")}
_CUES = ("Error", "Exception", "hailo_", "File ", ".py", HEADER)  # of lines that may be part of a traceback
_UNKNOWN_ERROR = Pattern("clue", None, "", re.compile(""))


class LogReader:
    def __init__(self, stall_seconds: float = DEFAULT_STALL_SECONDS) -> None:
        self.run = Run(StallWatch(stall_seconds))
        self.last_lines: list[str] = []
        self._splitter = LineSplitter()
        self._stamp: str | None = None

    def feed(self, data: bytes, *, now: float | None = None, final: bool = False) -> None:
        """`now` times the lines of a live run; without it their own timestamps do."""
        text = self._splitter.feed(data, final=final)
        patterns = [pattern for pattern in PATTERNS if pattern.cue in text]
        cues = [cue for cue in _CUES if cue in text] + [pattern.cue for pattern in patterns]
        lines = text.split("\n")
        for line in lines if cues or self.run.evidence.raised.wants_next_line else ():
            if self.run.evidence.raised.wants_next_line or [cue for cue in cues if cue in line]:
                for part in lines_in(line):
                    self._read(part, [pattern for pattern in patterns if pattern.cue in part], now)
        messages = filter(None, (split_prefix(line)[1][:1000] for line in reversed(lines) if line))
        self.last_lines = [*self.last_lines, *reversed(list(islice(messages, _TAIL)))][-_TAIL:]

    def _read(self, line: str, candidates: list[Pattern], now: float | None) -> None:
        stamp, message = split_prefix(line)
        self._stamp = stamp or self._stamp
        raised = self.run.evidence.raised
        if not message or raised.is_code(line, message):
            return
        is_error = raised.is_error(line, message)
        for pattern in candidates:
            if match := pattern.expression.search(message):
                groups = {name: text for name, text in match.groupdict().items() if text is not None}
                self._signal(pattern, message, groups, now)
                if groups:
                    self.run.learn(groups, timestamped=stamp is not None)
                if pattern.signal != "fact":
                    return
        if is_error:
            self._add_evidence(_UNKNOWN_ERROR, message, None)

    def _time(self, now: float | None) -> float | None:
        return seconds_of(self._stamp) if now is None and self._stamp else now

    def _signal(self, pattern: Pattern, message: str, groups: dict[str, str], now: float | None) -> None:
        if pattern.signal == "start":
            self._start(pattern, now)
        elif pattern.signal == "again":
            evidence = self.run.evidence
            if evidence.final or kind_of(evidence.cause or "") not in _MAY_BE_HARMLESS:
                self.run = Run(StallWatch(self.run.stall.limit))
            self.run.evidence = Evidence()
        elif pattern.signal == "success":
            self.run.succeeded, self.run.stage, self.run.evidence = True, "compile", Evidence()
        elif pattern.signal in ("clue", "verdict"):
            self._add_evidence(pattern, message, groups.get("layer"))
        elif pattern.signal == "bar":
            self.run.progress, self.run.inside_bar = groups.get("bar", message[:200]), "bar" in groups
            self.run.loading_script = False
        elif pattern.signal not in ("fact", "routine"):
            early = pattern.name in ("parse", "optimize") or pattern.cue in _FIRST_STEPS_OF_COMPILING
            if early and (self.run.succeeded or self.run.evidence.closed):  # another run, without its banner
                self.run = Run(StallWatch(self.run.stall.limit))
            run = self.run
            run.stage, run.progress = pattern.name or run.stage, message[:200]
            run.inside_bar = run.loading_script = False
            run.in_noise_analysis &= run.stage == "optimize"
            if not run.evidence.final:
                run.evidence = Evidence()
            if pattern.signal in _PARTITION_SIGNALS:
                run.stall.observe(pattern.signal, time := self._time(now))
                run.started = time if run.started is None else run.started

    def _start(self, pattern: Pattern, now: float | None) -> None:
        old, order = self.run, ("parse", "optimize", "compile")
        ended = old.succeeded or old.evidence.final
        under_way = old.progress is not None or pattern.cue.startswith("Ran from")
        earlier = old.stage in order and order.index(str(pattern.name)) < order.index(old.stage)
        if ended or earlier or (old.stage == pattern.name and under_way):
            self.run = Run(StallWatch(old.stall.limit))
        run = self.run
        run.stage, run.progress, run.inside_bar, run.evidence = pattern.name, None, False, Evidence()
        run.in_noise_analysis = run.loading_script = False
        run.started = self._time(now) if run.started is None else run.started

    def _add_evidence(self, pattern: Pattern, message: str, layer: str | None) -> None:
        if self.run.succeeded and pattern.name is None and pattern.signal == "clue":
            return  # the user's own script failed after a good compile
        repeated = self.run.evidence.closed and message.startswith("[error] Mapping Failed")
        # A wrong input is refused before any work, so a verdict before it belongs to another run.
        refused = self.run.evidence.final and pattern.name == "wrong_input_state"
        if pattern.name == "device_error":
            self.run.succeeded = False  # the facts of the compile before it still hold
        elif self.run.succeeded or repeated or refused:
            raised = self.run.evidence.raised
            self.run = Run(StallWatch(self.run.stall.limit))
            self.run.evidence.raised = Raised() if repeated else raised
        evidence = self.run.evidence
        if pattern.name is None and (not evidence.raised.message or message.startswith("Builder fail")):
            evidence.raised.note(message)
        evidence.closed |= pattern.cue == "Failed to produce compiled graph"
        evidence.final |= pattern.signal == "verdict"
        lines, quote = evidence.lines.setdefault(pattern.name, []), message[:400]
        if quote not in lines:
            lines[3:] = [quote]
        if layer:
            evidence.layers.setdefault(pattern.name, layer)


def read_log(path: Path) -> LogReader:
    require_file(path, "log")
    reader = LogReader()
    with path.open("rb") as file:
        block = file.read(_BLOCK_BYTES)
        if block.startswith(b"SQLite format 3"):
            raise AutotuneError(
                f"{path} is a database, not a compiler log. For a study, use `autotune show`."
            )
        if other := _OTHER_FILES.get(path.suffix.lower()):
            raise AutotuneError(f"{path} is {other[0]}, not a compiler log. Use `autotune {other[1]}`.")
        if is_binary(block):
            raise AutotuneError(
                f"{path} is not text, so it is not a compiler log. If it is an archive, unpack it."
            )
        while block:
            reader.feed(block)
            block = file.read(_BLOCK_BYTES)
    reader.feed(b"", final=True)
    return reader
