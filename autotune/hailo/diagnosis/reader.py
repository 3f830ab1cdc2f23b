"""The one log reader, for live runs and saved files. Of several runs in one log, the last counts."""

import codecs
import math
import re
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice
from json import detect_encoding
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.files import require_file
from autotune.hailo.diagnosis.causes import kind_of
from autotune.hailo.diagnosis.patterns import PATTERNS, Pattern
from autotune.hailo.diagnosis.tracebacks import HEADER, Raised, lines_in

RESOURCES = ("control", "compute", "memory")
LONGEST_LINE = 4000
_WRAP = 1 << 16  # longer lines are broken, at the same places however the bytes arrive
# Pasted logs lose the escape byte, or show it as `e`, `^[` or a replacement glyph.
_BARE_CODE = r"\[(?:\d{1,3}(?:;\d{1,3}){0,5}m(?!\s?\d+s\])|\?25[lh]|\d?[KA](?![\w\]]))"
_COLOUR = re.compile(rf"(?:\x1b|\^\[|\\x1b|\\033|\\e|[\ufffd\u241b])\[[0-9;?]{{0,20}}[A-Za-z]|{_BARE_CODE}")
_E_CODE = re.compile(rf"\\?e{_BARE_CODE}")
_E_STARTS_A_WORD = re.compile(rf"(?<![A-Za-z])e{_BARE_CODE}")
_STRAIGHT = {"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\u00a0": " ", "\0": "", "\r": "\n"}
_PREFIX = re.compile(
    # What a forum quote, Docker Compose or a CI service puts before every line; then the logger's own prefix.
    r"(?:>(?: |$)){0,5}(?:[A-Za-z][\w.-]{0,60}[-_]\d{1,3} {1,20}\| )?(?:\d{4}-[\d-]{5}T[\d:.]{8,18}Z )?"
    r"\s*(?:\[?(?P<time>\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d)(?:[.,]\d+)?\]?\s*)?"
    r"(?:- \w+ - \S+ - |(?:\[default\] )?(?:\[(?:info|debug)\])?)\s*"
)
DEFAULT_STALL_SECONDS = 1800.0
_MOST_KEPT = 200
_RANK = {name: rank for rank, name in reversed(list(enumerate(p.name for p in PATTERNS))) if name}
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


class LineSplitter:
    def __init__(self) -> None:
        self._start = b""
        self._decoder: codecs.IncrementalDecoder | None = None
        self._unfinished = ""

    def feed(self, data: bytes, *, final: bool = False) -> str:
        """The complete lines that `data` adds, as one text."""
        if self._decoder is None:
            self._start += data
            if len(self._start) < 4 and not final:
                return ""
            # A log that was emptied while open starts with NULs, which are no sign of UTF-16.
            encoding = detect_encoding(self._start[:4]) if any(self._start[:2]) else "utf-8"
            self._decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
            data, self._start = self._start, b""
        text = self._decoder.decode(data, final)
        for odd, plain in _STRAIGHT.items():
            text = text.replace(odd, plain)
        lines = (self._unfinished + text).split("\n")
        if max(map(len, lines)) > _WRAP:
            lines = [line[at : at + _WRAP] for line in lines for at in range(0, len(line) or 1, _WRAP)]
        self._unfinished = "" if final else lines.pop()
        return "".join([f"{_without_colour(line) if '[' in line else line}\n" for line in lines])


def _without_colour(line: str) -> str:
    # In `infeasible[0m` the e is the word's. It stands for the escape byte only where it also starts a word.
    if "e[" in line and _E_STARTS_A_WORD.search(line):
        line = _E_CODE.sub("", line)
    return _COLOUR.sub("", line)


def is_binary(start: bytes) -> bool:
    text = start.decode(detect_encoding(start) if any(start[:2]) else "utf-8", "replace").replace("\0", "")
    odd = sum(char == "\ufffd" or (char < " " and char not in "\t\n\r\b\x1b") for char in text)
    return odd > 32 and odd > 0.15 * len(text)


def split_prefix(line: str) -> tuple[str | None, str]:
    """A line's timestamp, and its message without the logger's prefix."""
    prefix = _PREFIX.match(line)
    assert prefix is not None  # every part of it is optional
    message = line[prefix.end() :].rstrip()
    if len(message) > LONGEST_LINE:
        message = f"{message[: LONGEST_LINE // 2]} ... {message[-LONGEST_LINE // 2 :]}"
    return prefix["time"], message


def seconds_of(stamp: str) -> float | None:
    try:
        return (datetime.fromisoformat(stamp) - datetime(2000, 1, 1)).total_seconds()
    except ValueError:
        return None


def number_of(text: str) -> float | None:
    """Logs follow the locale: 2,194.62 and 2.194,62 and 115,883 all occur."""
    if text.rfind(",") > text.rfind(".") and text.count(",") == 1:
        text = text.replace(".", "").replace(",", ".")
    try:
        return float(text.replace(",", ""))
    except ValueError:
        return None


@dataclass
class StallWatch:
    """Fires on a failure report that comes `limit` into a search in which every report was a failure.

    Counts and silence prove nothing: one good run failed 130 times in a row, another said nothing for
    48 minutes.
    """

    limit: float = DEFAULT_STALL_SECONDS
    since: float | None = None
    found_valid: bool = False
    fired_at: float | None = None

    def observe(self, signal: str, now: float | None) -> None:
        if signal == "valid":
            self.found_valid = True
        if now is None or self.found_valid or self.fired_at is not None:
            return
        # An iteration without a verdict may have been valid: some versions never say.
        if signal == "neutral" or self.since is None:
            self.since = now
        elif signal == "failing" and now - self.since >= self.limit:
            self.fired_at = now


@dataclass
class Evidence:
    """What points to a failure."""

    final: bool = False
    closed: bool = False  # the run's last error was printed, so a new one belongs to another run
    lines: dict[str | None, list[str]] = field(default_factory=dict)  # by the cause that they name
    layers: dict[str | None, str] = field(default_factory=dict)
    resources: dict[str, tuple[int, int]] = field(default_factory=dict)  # needed, available
    raised: Raised = field(default_factory=Raised)

    @property
    def cause(self) -> str | None:
        return min(filter(None, self.lines), key=_RANK.__getitem__, default=None)


@dataclass
class Run:
    stall: StallWatch
    stage: str | None = None
    started: float | None = None
    succeeded: bool = False
    evidence: Evidence = field(default_factory=Evidence)
    suspect: str | None = None
    contexts: int | None = None
    totals: list[list[float]] = field(default_factory=list)  # of each context's table, by RESOURCES
    estimated_fps: float | None = None
    swept_caps: bool = False
    snr_db: dict[str, float] = field(default_factory=dict)
    optimization_level: int | None = None
    lowered_because: str | None = None  # the DFC's own words, if it lowered the level
    optimized: bool = False
    compression_level: int | None = None
    end_nodes: list[str] = field(default_factory=list)
    end_nodes_are_heads: bool = False
    warnings: list[str] = field(default_factory=list)
    saved_hef: str | None = None
    progress: str | None = None
    inside_bar: bool = False
    in_noise_analysis: bool = False
    loading_script: bool = False

    def learn(self, found: dict[str, str], *, timestamped: bool) -> None:
        """Take in the named groups of a pattern."""
        self._context_facts(found)
        self._failure_facts(found)
        if "analysis" in found or "step" in found:
            self.in_noise_analysis = "analysis" in found
        self.loading_script |= "script" in found
        if "totals" in found:
            shares = [(number_of(each) or 0) / 100 for each in re.findall(r"[\d.,]+", found["totals"])]
            self.totals = [*self.totals[-_MOST_KEPT:], shares]
        if "fps" in found:
            self.estimated_fps = number_of(found["fps"])
        snr = number_of(found["snr"]) if "snr" in found else None
        if snr is not None and not math.isnan(snr) and len(self.snr_db) < _MOST_KEPT:
            self.snr_db[found["output"]] = max(-200.0, min(snr, 200.0))
        if "level" in found:
            self.optimization_level = int(found["level"])
        self.lowered_because = found.get("lowered", self.lowered_because)
        self.optimized |= "optimized" in found
        if "uncompressed" in found or "compression" in found:
            self.compression_level = int(found.get("compression", 0))
        if "warning" in found and found["warning"][:300] not in self.warnings:
            self.warnings[5:] = [found["warning"][:300]]
        if "hef" in found:
            # A client log, known by its timestamps, never says whether the compile succeeded.
            self.saved_hef, self.stage = found["hef"], "compile"
            self.succeeded |= not timestamped
        if "head_nodes" in found or ("nodes" in found and not self.end_nodes_are_heads):
            self.end_nodes_are_heads = "head_nodes" in found
            listed = found.get("head_nodes") or found["nodes"]
            self.end_nodes = re.findall(r"[^\s,'\"\[\]]+", listed.rstrip(". "))

    def _context_facts(self, found: dict[str, str]) -> None:
        if "selected" in found:
            self.contexts, self.swept_caps = int(found["selected"]), True
        elif self.swept_caps:
            return
        elif "contexts" in found:
            self.contexts = int(found["contexts"])
        elif "single" in found:
            self.contexts = 1
        elif "several" in found and self.contexts == 1:
            self.contexts = None
        elif int(found.get("last_context", 0)):  # 0/0 is also printed by attempts that are given up
            self.contexts = int(found["last_context"]) + 1
        elif "context" in found:
            self.contexts = max(self.contexts or 0, int(found["context"]) + 1)

    def _failure_facts(self, found: dict[str, str]) -> None:
        evidence = self.evidence
        if "suspect" in found:
            self.suspect = self.suspect or found["suspect"]
        if "culprit" in found:
            evidence.layers.setdefault("layer_infeasible", found["culprit"])
        if "required" in found and len(evidence.resources) < _MOST_KEPT:
            name = found.get("resource", "shmifo" if evidence.cause == "context_io_overflow" else "Capacity")
            evidence.resources.setdefault(name, (int(found["required"]), int(found["available"])))
        for name, used, limit in re.findall(r"(\w[\w ]{0,20}): (\d{1,9})/(\d{1,9})", found.get("usage", "")):
            if int(used) > int(limit) and len(evidence.resources) < _MOST_KEPT:
                evidence.resources[name] = (int(used), int(limit))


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
