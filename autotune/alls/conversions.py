"""The pixel formats that a script's `input_conversion` lines make the HEF take."""

from __future__ import annotations

from autotune.alls.syntax import Script
from autotune.data.pixel_formats import FROM_YUV, PACKED
from autotune.errors import AutotuneError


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
