"""The pixel formats that a script's `input_conversion` lines make the HEF take."""

from __future__ import annotations

from typing import TYPE_CHECKING

from autotune.errors import AutotuneError

if TYPE_CHECKING:
    from autotune.alls.syntax import Script

FROM_YUV = {"yuv_to_rgb", "nv12_to_rgb", "yuy2_to_rgb"}
# The conversions whose input is not three full channels, and that input's format.
PACKED = {
    "nv12_to_rgb": "nv12",
    "nv12_to_hailo_yuv": "nv12",
    "yuy2_to_rgb": "yuy2",
    "yuy2_to_hailo_yuv": "yuy2",
    "tf_rgbx_to_hailo_rgb": "rgbx",
}


def conversions_in(script: Script) -> list[str]:
    return [line.positional[-1].text for line in script.find("input_conversion") if line.positional]


def require_emulated(script: Script) -> None:
    """Refuse a conversion for which it is not known what data the DFC expects."""
    for line in script.find("input_conversion"):
        kind = line.positional[-1].text if line.positional else ""
        if kind in PACKED and (line.word("emulator_support") or "").lower() != "true":
            fix = "Add emulator_support=True to that line, as the Model Zoo does."
        elif kind not in (*PACKED, *FROM_YUV, "bgr_to_rgb"):
            fix = "Remove that line for the search."
        else:
            continue
        raise AutotuneError(f"autotune cannot make data for input_conversion({kind}). {fix}", key=("script",))
