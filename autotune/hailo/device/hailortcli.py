"""hailortcli's commands for each HailoRT version, and what they print."""

import math
import re
from dataclasses import dataclass, field

HEF_NAME = "model.hef"
Version = tuple[int, ...]

_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\r\0]")
_NUMBER = r"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
_FIGURES = {
    "fps": (rf"\(streaming\) *= *{_NUMBER}", rf"^ *FPS: {_NUMBER} *$", rf"^\S+: +(?:FPS|fps): {_NUMBER}"),
    "latency_ms": (rf"Latency \(hw\) *= *{_NUMBER} ms", rf"(?:^ *HW Latency|hw latency): {_NUMBER} ms"),
    "power_w": (
        rf"Power in streaming mode \(average\) *= *{_NUMBER}",
        rf"Average power consumption: {_NUMBER}",
        rf"power: mean={_NUMBER}",
    ),
    "temperature_c": (rf"Average chip temperature: {_NUMBER}", rf"temperature: mean={_NUMBER}"),
}
_CSV_COLUMNS = {
    "fps": "fps",
    "latency_ms": "hw_latency",
    "power_w": "average_power",
    "temperature_c": "average_temp",
}
SMALLER_CHIP = "smaller_chip"
_DISTURBANCES = {
    r"HEF was compiled for Hailo8L device": SMALLER_CHIP,
    r"temperature reached (orange|red) zone|state is now: THROTTLING_(?!NONE|OFF)": "throttling",
    r"clock has been changed|overcurrent reached red zone": "lowered_clock",
}


@dataclass(frozen=True)
class Identity:
    device: str
    firmware: str
    arch: str


@dataclass(frozen=True)
class Figures:
    values: dict[str, float] = field(default_factory=dict)  # keys as in _FIGURES
    disturbances: list[str] = field(default_factory=list)


def clean(output: str) -> str:
    return _CONTROL.sub("", output)


def version_in(output: str) -> Version | None:
    match = re.search(r"HailoRT-CLI version (\d{1,9})\.(\d{1,9})\.(\d{1,9})", output)
    return tuple(map(int, match.groups())) if match else None


def identities_in(output: str) -> list[Identity]:
    found = []
    for block in clean(output).split("Executing on device:")[1:]:
        firmware = re.search(r"Firmware Version: (\S+)", block)
        arch = re.search(r"Device Architecture: (\w+)", block)
        if firmware and arch:
            found.append(Identity(block.split()[0], firmware[1], arch[1].lower()))
    return found


def figures_in(output: str) -> Figures:
    """Progress is redrawn even in a pipe, so the last match counts."""
    text, values = clean(output), {}
    for name, expressions in _FIGURES.items():
        matches = next(filter(None, (re.findall(e, text, re.MULTILINE) for e in expressions)), None)
        if matches:
            values[name] = float(matches[-1])
    if text.startswith("net_name,"):
        header, cells, *_ = (line.split(",") for line in (text + "\n").split("\n", 2))
        row = {key: cell for key, cell in zip(header, cells, strict=False) if re.fullmatch(_NUMBER, cell)}
        values = {name: float(row[column]) for name, column in _CSV_COLUMNS.items() if column in row}
    disturbances = [code for expression, code in _DISTURBANCES.items() if re.search(expression, text)]
    return Figures({name: value for name, value in values.items() if 0 < value < math.inf}, disturbances)


def fps_command(version: Version, batch_size: int, seconds: int, *options: str) -> list[str]:
    """From 5.1 `benchmark` ignores the batch size and `run` refuses a 10H, so 5.x uses `run2`."""
    batch = ["--batch-size", str(batch_size)]
    if version >= (5,):
        return ["run2", "-t", str(seconds), *options, "set-net", HEF_NAME, *batch]
    return ["run", HEF_NAME, "-t", str(seconds), *batch, "--dont-show-progress", *options]


def extra_commands(version: Version, batch_size: int, seconds: int) -> list[list[str]]:
    """Latency, power and temperature. Each runs apart, since any may fail on a good HEF."""
    seconds = min(seconds, 2)
    temperature = fps_command(version, batch_size, seconds, "--measure-temp")
    power = fps_command(version, batch_size, seconds, "--measure-power")
    if version >= (5,):
        return [fps_command(version, batch_size, seconds, "--measure-latency"), power, temperature]
    benchmark = ["benchmark", HEF_NAME, "-t", str(seconds), "--batch-size", str(batch_size)]
    if version >= (4, 19):
        return [benchmark, temperature]
    return [[*benchmark, "--no-power", "true"], power, temperature]
