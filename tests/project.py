"""A user's folder: a tiny detector, its photos and a stand-in DFC."""

import contextlib
import io
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import onnx
import pytest
import yaml

from autotune.app.cli.main import main
from autotune.model.cuts import propose_cuts
from autotune.model.graph import fold
from autotune.search.study.reader import read_study
from tests.standins.dfc import StandinDfc

COMMAND = [sys.executable, "-m", "autotune"]
# Every knob fixed at its cheapest, so that a test pays only for what it varies.
ONE_VARIANT = {
    "optimization_level": 0,
    "compression_level": 0,
    "max_utilization": "default",
    "compiler_effort": 1,
    "fps_target": "none",
    "resolution": "native",
}


@dataclass
class Result:
    code: int
    out: str
    err: str


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return found


@dataclass
class Project:
    folder: Path
    dfc: StandinDfc
    reuse: Path | None = None  # a study whose stages every run starts with
    place: list | None = None  # the flags that name the compiler, if it is not on this machine

    @property
    def compiler(self):
        return self.place or ["--dfc-python", self.dfc.python]

    @property
    def study(self):
        return self.folder / "out" / "study.db"

    def write_search(self, name="search.yaml", *, space=None, **entries):
        """A knob set to None gets its default choices."""
        chosen = {**ONE_VARIANT, **(space or {})}
        if "end_nodes" not in chosen:
            chosen["end_nodes"] = {
                "heads": propose_cuts(fold(onnx.load(self.folder / "model.onnx")))["heads"]
            }
        knobs = {knob: value for knob, value in chosen.items() if value is not None}
        search = {
            "model": "model.onnx",
            "arch": "hailo8l",
            "calibration": "photos",
            "space": knobs,
            **entries,
        }
        (self.folder / name).write_text(yaml.safe_dump(search, sort_keys=False))
        return self.folder / name

    def cli(self, *arguments):
        """The command line in this process, which saves the imports."""
        out, err = io.StringIO(), io.StringIO()
        with (
            mock.patch.object(sys, "argv", ["autotune", *map(str, arguments)]),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
            pytest.MonkeyPatch.context() as patch,
            pytest.raises(SystemExit) as ended,
        ):
            patch.chdir(self.folder)
            main()
        return Result(ended.value.code or 0, out.getvalue(), err.getvalue())

    def in_full(self, study=None):
        """What `rank` says, on one line."""
        return " ".join(self.cli("rank", study or self.study).out.split())

    def run_arguments(self, *more):
        compiler = [] if "--preview" in more else self.compiler
        reused = ["--reuse", self.reuse] if self.reuse else []
        return ["run", "search.yaml", "--study", self.study, *compiler, *reused, *more]

    def run(self, *more):
        return self.cli(*self.run_arguments(*more))

    def resume(self, *more):
        return self.cli("resume", self.study, *self.compiler, *more)

    def start(self, *arguments):
        """The command line as a process of its own, for signals."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen([*COMMAND, *map(str, arguments)], cwd=self.folder, text=True, **pipes)

    def results(self):
        return list(read_study(self.study).trials.values())

    def calls(self, name, event="start"):
        return [call for call in self.dfc.calls() if (call["call"], call["event"]) == (name, event)]
