"""What the lines of one run have said so far."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field

from autotune.diagnosis.lines import number_of
from autotune.diagnosis.patterns import PATTERNS
from autotune.diagnosis.stall import StallWatch
from autotune.diagnosis.tracebacks import Raised

_MOST_KEPT = 200
_RANK = {name: rank for rank, name in reversed(list(enumerate(p.name for p in PATTERNS))) if name}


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
