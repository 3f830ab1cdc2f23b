"""The PCIe link between the host and the chip, which can limit the FPS."""

from __future__ import annotations

import re
import threading

from autotune.device.meter import Meter
from autotune.device.transport import run_session
from autotune.findings import Finding

_DEVICES = "/sys/bus/pci/devices"
_GEN_3 = 8  # GT/s


def link_finding(meter: Meter, stop: threading.Event) -> Finding:
    files = [[f"{_DEVICES}/{meter.address}/current_link_{name}"] for name in ("speed", "width")]
    steps = run_session(meter.host, files, b"", 30, stop, optional=len(files), program=["cat"]).steps
    found = [match[0] for text, code in steps if not code and (match := re.match(r"\d+(\.\d+)?", text))]
    if len(found) < len(files):
        return Finding("note", f"PCIe link: unknown. Linux shows none for {meter.address}.")
    speed, lanes = map(float, found)
    link = f"PCIe link: {speed:g} GT/s, {lanes:g} lane{'s' * (lanes != 1)}."
    if speed >= _GEN_3 and lanes > 1:
        return Finding("ok", link)
    if speed >= _GEN_3:
        return Finding(
            "note",
            f"{link} That is a Raspberry Pi 5's best, but one lane can keep the FPS under the Model Zoo's, "
            "most of all with several contexts. A larger batch size wins some of it back.",
        )
    return Finding(
        "warning",
        f"{link} This can lower the FPS. On a Raspberry Pi 5, dtparam=pciex1_gen=3 in config.txt gives "
        f"{_GEN_3} GT/s, which Raspberry Pi does not certify.",
    )
