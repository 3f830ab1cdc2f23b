"""The errors that can stop a measurement on a device, each with its cause and fix."""

import re
from dataclasses import dataclass
from typing import Literal

from autotune.errors import AutotuneError

Blame = Literal["passing", "setup", "hef"]
PYTHON_FAULTS = ("no_binding", "broken_python")  # under which hailortcli still works
NAME_THE_DEVICE = "Name the device with --device: local, or an SSH destination such as pi@raspberrypi."


@dataclass(frozen=True)
class Fault:
    name: str
    blame: Blame
    cause: str
    fix: str
    expression: str | None = None
    codes: tuple[int, ...] = ()


class DeviceError(AutotuneError):
    def __init__(self, fault: Fault, host: str, detail: str = "") -> None:
        super().__init__(f"Device {host}: {fault.cause}{f' ({detail})' if detail else ''}. {fault.fix}")
        self.fault, self.host, self.detail = fault, host, detail


_UPGRADE = "Upgrade HailoRT on the device, or compile with the DFC release that matches it."
_FAULTS = (
    Fault(
        "ssh_password",
        "setup",
        "SSH cannot log in without a prompt",
        "Run ssh-copy-id for this destination, or load your key with ssh-add.",
        r"Permission denied \(|Too many authentication",
    ),
    Fault(
        "ssh_host_key",
        "setup",
        "its SSH host key is unknown or has changed",
        "Connect once with ssh to check and accept it.",
        r"Host key verification failed",
    ),
    Fault(
        "unreachable",
        "passing",
        "it cannot be reached",
        "Check its power, the network and the name; `ssh` to it must work.",
        r"^ssh: |Connection (closed|reset|timed out|to \S{1,255} closed)"
        r"|Broken pipe|kex_exchange|not responding",
    ),
    Fault(
        "no_hailortcli",
        "setup",
        "hailortcli is not on its PATH",
        "Install HailoRT: on Raspberry Pi OS, apt install hailo-all, or hailo-h10-all for a 10H.",
        r"hailortcli: (command )?not found",
        (127,),
    ),
    Fault(
        "device_busy",
        "passing",
        "the chip is busy or absent",
        "Stop the program that uses it; `hailortcli scan` must list it.",
        r"not enough free devices",
        (73, 74),
    ),
    Fault(
        "no_driver",
        "setup",
        "the Hailo driver is not loaded",
        "Reinstall the PCIe driver, which a kernel update removes, and reboot.",
        r"Can't find hailo\w* (pcie|driver) class",
        (64,),
    ),
    Fault(
        "driver_mismatch",
        "setup",
        "the driver and HailoRT have different versions",
        "Install the same version of both, and reboot.",
        r"Driver version .{0,30} is different",
        (76, 36, 86),
    ),
    Fault(
        "desc_page_size",
        "setup",
        "its 16 KiB memory pages are too large for the driver, as on a Pi 5",
        "Put `options hailo_pci force_desc_page_size=4096` in /etc/modprobe.d/hailo_pci.conf and reboot. "
        "Recompiling does not help.",
        r"max_desc_page_size given",
    ),
    Fault(
        "arch_mismatch",
        "setup",
        "the HEF is for another chip",
        "Search with --arch set to the device's architecture.",
        r"not compatible with device",
        (93,),
    ),
    Fault(
        "strict_versioning",
        "setup",
        "HailoRT only accepts HEFs from its own release",
        _UPGRADE,
        r"DFC version from which",
    ),
    Fault(
        "hef_too_new",
        "setup",
        "its HailoRT is too old for this HEF",
        _UPGRADE,
        r"Unsupported hef version|HEF version does not match|unsupported extensions",
        (92,),
    ),
    Fault(
        "damaged_copy",
        "passing",
        "the HEF was damaged during the copy",
        "Check the network, and the free space in its temporary folder.",
        r"HEF (file length|md5|crc|xxhash).{0,20} does not match",
        (91,),
    ),
    Fault(
        "broken_python",
        "setup",
        "its Python does not start, or fails on importing hailo_platform",
        "Check the path in --device-python, and run `python3 -c 'import hailo_platform'` there.",
    ),
    Fault(
        "run_unsupported",
        "setup",
        "this hailortcli refuses the command for this chip",
        "Install the HailoRT that matches the chip: 5.x for a 10H.",
        r'"run" command is not supported',
    ),
    Fault(
        "overheated", "passing", "the chip overheated and stopped", "Cool it.", r"closed streams notification"
    ),
    Fault(
        "mixed_widths",
        "hef",
        "HailoRT refuses NMS over heads of mixed widths",
        "Give all the heads 16 bits, or none.",
        r"All inputs format type should be the same",
    ),
    Fault(
        "nms_settings",
        "hef",
        "the NMS settings in the HEF do not fit its layers",
        "Correct the NMS file (classes, regression_length, anchors, layer names), and compile again.",
        r"Failed to extract_detections|PostProcess(Op)?: |post-process received|Anchors vector count"
        r"|The given input format \w+ \S+ is not supported",
    ),
    Fault(
        "resources",
        "hef",
        "it has too little memory or too few buffers for this HEF",
        "Use a smaller batch size, or another variant.",
        None,
        (3, 47, 71, 81, 84),
    ),
    Fault(
        "stall",
        "hef",
        "inference stalled",
        "If other HEFs stall too, reboot the device.",
        r"HAILO_TIMEOUT",
        (4,),
    ),
    Fault("invalid_hef", "hef", "HailoRT reports an invalid HEF", _UPGRADE, None, (26,)),
    Fault(
        "cli_mismatch",
        "setup",
        "hailortcli and libhailort have different versions",
        "Reinstall HailoRT.",
        r"error while loading shared libraries",
        (255,),
    ),
    Fault(
        "inference_failed",
        "hef",
        "inference failed",
        "Run the HEF with hailortcli yourself to see more.",
        r"Encountered error during inference|Thread failed with status",
    ),
    Fault("no_answer", "passing", "hailortcli did not finish in time", "If it repeats, reboot the device."),
    Fault(
        "no_figure", "passing", "hailortcli gave no FPS", "Run the HEF with hailortcli yourself to see why."
    ),
    Fault(
        "no_chip",
        "setup",
        "hailortcli finds no Hailo chip",
        "Check that the module is plugged in firmly and that PCIe is enabled.",
    ),
    Fault(
        "no_binding",
        "setup",
        "its Python has no hailo_platform 4.18 or later, so the chip's answers cannot be checked",
        "On Raspberry Pi OS, apt install python3-hailort, or python3-h10-hailort for a 10H. Elsewhere, "
        "install Hailo's wheel. If another Python has it, name that one as device.python.",
    ),
    Fault(
        "binding_failed",
        "setup",
        "hailo_platform could not run the HEF",
        "If it reports a buffer size of 0, HailoRT 4.x has met numpy 2: install numpy 1 for that Python.",
    ),
    Fault("no_ssh", "setup", "this machine has no ssh command", "Install the OpenSSH client."),
    Fault(
        "no_scratch",
        "setup",
        "its temporary folder cannot be written",
        "Free space in /tmp, or correct TMPDIR.",
    ),
)
FAULTS = {fault.name: fault for fault in _FAULTS}


def fault_in(output: str, code: int) -> Fault | None:
    """Find the fault in the output, even after exit code 0. Text comes first: versions reuse the codes."""
    by_text = [f for f in _FAULTS if f.expression and re.search(f.expression, output, re.MULTILINE)]
    if by_text and by_text[0].name != "inference_failed":
        return by_text[0]
    printed = re.findall(r"HAILO_[A-Z_]{1,60}\((\d{1,3})\)", output) if code or by_text else []
    by_code = [fault for status in (*map(int, printed), code) for fault in _FAULTS if status in fault.codes]
    return next(iter(by_code + by_text), FAULTS["no_figure"] if code else None)
