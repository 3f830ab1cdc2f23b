"""What it suggests when HailoRT finds that two sizes differ."""

from __future__ import annotations

import re
from fractions import Fraction

_NUMBER = r"(?<![\w/.])\d{1,15}(?![\w/]|\.\d)"
_WANTED = re.compile(rf"(?i)(?:expected|must be|should be|frame.size)\D{{0,40}}?({_NUMBER})")
# By the program's size over the HEF's.
_RATIOS = {
    Fraction(0): "HailoRT 4.x sees an empty buffer under numpy 2. Install numpy 1 for that Python",
    Fraction(8): "That suggests float64 or int64 in place of uint8. Use uint8",
    Fraction(4): "That suggests float32 in place of uint8. Use uint8, or set the stream's format to FLOAT32",
    Fraction(2): "That suggests 16-bit values in place of uint8, or float64 in place of float32",
    Fraction(1, 2): "That suggests uint8 where the stream has uint16",
    Fraction(1, 4): "That suggests uint8 where the stream's format is FLOAT32",
    Fraction(3): "That suggests 3 channels in place of 1",
    Fraction(1, 3): "That suggests 1 channel in place of 3",
    Fraction(4, 3): "That suggests 4 channels, such as RGBA, in place of 3",
    Fraction(3, 4): "That suggests 3 channels in place of 4",
}


def size_advice(line: str, *, in_nms: bool) -> list[str]:
    line = re.sub(r"^.*\[error\]|\[[^]]*\]|HAILO_\w+\(\d+\)", "", line)  # times, places and statuses
    expected = _WANTED.search(line)
    numbers = [int(text) for text in re.findall(_NUMBER, line)]
    if not expected or not (wanted := int(expected[1])) or len(set(numbers) - {wanted}) != 1:
        return []
    given = (set(numbers) - {wanted}).pop()
    ratio = Fraction(given, wanted)
    times = f"{float(ratio):.3g} times as many"
    if in_nms:
        setting = "regression_length" if ", reg " in line else "classes"
        return [
            f"The HEF's NMS settings expect {wanted} bytes, but its own layer gives {given}, {times}. "
            f"That suggests a wrong channel count: check `{setting}`, and which layers the NMS file names."
        ]
    other = "That suggests another resolution"
    if ratio.denominator == 1:
        other = "That suggests several frames in one buffer, or another resolution"
    sizes = f"The HEF takes {wanted} bytes, but the program's buffer has {given}, {times}."
    return [f"{sizes} {_RATIOS.get(ratio, other)}."]
