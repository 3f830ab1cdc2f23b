"""Timing whole processes, and printing each beside its yardstick."""

import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
AUTOTUNE = (sys.executable, "-m", "autotune")


class Time(NamedTuple):
    wall: float
    cpu: float

    def __sub__(self, other):
        return Time(self.wall - other.wall, self.cpu - other.cpu)


def now():
    """The whole machine's CPU time counts, since stages are no children of the command."""
    used = psutil.cpu_times()
    return Time(time.perf_counter(), used.user + used.system)


def timed(folder, *command):
    started = now()
    ran = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    if ran.returncode:
        raise SystemExit(f"{command} failed:\n{ran.stdout}{ran.stderr}")
    return now() - started


def bare_loop(model, photos, count):
    return timed(".", sys.executable, Path(__file__).with_name("bare_loop.py"), model, photos, count)


def show(name, ours, yardstick, theirs):
    seconds = f"{ours.wall:6.1f} s, {ours.cpu:6.1f} CPU s"
    ratios = f"{ours.wall / theirs.wall:5.2f}x, {ours.cpu / theirs.cpu:5.2f}x in CPU time"
    print(f"{name:36} {seconds}; {ratios}, against {yardstick} ({theirs.wall:.1f} s)", flush=True)
