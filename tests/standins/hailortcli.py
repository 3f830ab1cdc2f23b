"""A strict stand-in for hailortcli 4.17 to 5.x. `StandinDevice` in device.py installs and configures it.

It reads HEFs by itself, so that a mistake in autotune's reader cannot hide here.

Usage: hailortcli.py STATE_FOLDER ARGUMENTS...
"""

import fcntl
import json
import os
import random
import struct
import sys
import time
import zlib

HEADER_BYTES = {0: 32, 1: 28, 2: 44, 3: 56}
FIRST_RUNTIME = {0: (4, 0), 1: (4, 18), 2: (4, 20), 3: (4, 21)}
HEF_ARCHS = {0: "hailo8", 1: "hailo8", 2: "hailo8", 3: "hailo8l", 4: "hailo15m", 6: "hailo15l"}
REDRAW = "\x1b[F\x1b[2K\r"
BAD_ARGUMENTS = 109

# The first error line, the status name and its number.
ERRORS = {
    "no_driver": ("Can't find hailort driver class.", "DRIVER_NOT_INSTALLED", 64),
    "driver_mismatch": (
        "Driver version (4.16.0) is different from library version ({version})",
        "INVALID_DRIVER_VERSION",
        76,
    ),
    "device_busy": (
        "Failed to create vdevice. there are not enough free devices. requested: 1, found: 0",
        "OUT_OF_PHYSICAL_DEVICES",
        74,
    ),
    "desc_page_size": (
        "max_desc_page_size given 16384 is bigger than hw max desc page size 4096",
        "INTERNAL_FAILURE",
        8,
    ),
    "arch_mismatch": (
        "HEF format is not compatible with device. Device arch: {arch}",
        "HEF_NOT_COMPATIBLE_WITH_DEVICE",
        93,
    ),
    "hef_too_new": ("Unsupported hef version 3", "HEF_NOT_SUPPORTED", 92),
    "strict_versioning": (
        "DFC version from which this HEF was created (5.1.0) is different from library version",
        "INVALID_HEF",
        26,
    ),
    "damaged_copy": ("HEF file length does not match", "HEF_FILE_CORRUPTED", 91),
    "invalid_hef": ("Failed parsing HEF file", "INVALID_HEF", 26),
    "mixed_widths": ("All inputs format type should be the same", "INVALID_ARGUMENT", 2),
    "resources": ("Failed to allocate buffer", "OUT_OF_HOST_CMA_MEMORY", 81),
    "stall": ("Failed waiting for frame", "TIMEOUT", 4),
    "overheated": ("Got health monitor closed streams notification", "STREAM_ABORT", 63),
}
FAULTS = (*ERRORS, "no_chip", "no_figure", "inference_failed", "throttling", "hang")
FAULTS_OF_IDENTIFY = ("no_driver", "driver_mismatch", "no_chip")

SENSORS = {"--measure-latency": None, "--measure-power": None, "--measure-temp": None}
OPTIONS = {
    "run": {"-t": int, "--batch-size": int, "--dont-show-progress": None, **SENSORS},
    "benchmark": {"-t": int, "--batch-size": int},
    "run2": {"-t": int, **SENSORS},
    "set-net": {"--batch-size": int},
}


def fields(data, wanted):
    """Every value of one field of a protobuf message."""
    found, at = [], 0

    def varint():
        nonlocal at
        value = shift = 0
        while True:
            byte, at = data[at], at + 1
            value, shift = value | (byte & 127) << shift, shift + 7
            if byte < 128:
                return value

    while at < len(data):
        number, wire = divmod(varint(), 8)
        value = varint() if wire in (0, 2) else {1: 8, 5: 4}[wire]
        if wire:
            value, at = data[at : at + value], at + value
        if number == wanted:
            found.append(value)
    return found


def dig(data, *path):
    values = [data]
    for number in path:
        values = [value for parent in values for value in fields(parent, number)]
    return values


def read_hef(path):
    """The HEF's facts, or under "fault" why HailoRT would refuse it."""
    with open(path, "rb") as file:
        data = memoryview(file.read())
    try:
        magic, version, size = struct.unpack_from(">4sII", data)
        if magic != b"\x01HEF":
            return {"fault": "invalid_hef"}
        proto = data[HEADER_BYTES[version] :][:size]
        if len(proto) < size:
            return {"fault": "damaged_copy"}
        group = dig(proto, 2)[0]
        nested = [core for way in ((8, 4, 7, 1), (7, 1, 8, 4), (7, 1), (8, 4)) for core in dig(group, *way)]
        cores = [*nested, group]
        edges = [edge for core in cores for edge in dig(core, 3, 3, 2)]
        inputs = [edge for edge in edges if not any(dig(edge, 1)) and not any(dig(edge, 5, 3))]
        outputs = [edge for edge in edges if any(dig(edge, 1)) and not any(dig(edge, 5, 3))]
        if dig(group, 8, 5) and len({width for edge in outputs for width in dig(edge, 3, 2, 12)}) > 1:
            return {"fault": "mixed_widths"}  # under NMS on the CPU
        return {
            "header": version,
            "arch": HEF_ARCHS.get(sum(dig(proto, 1, 1)), "hailo10h"),
            "name": bytes([*dig(group, 10), *dig(group, 1, 1), b"net"][0]).decode(),
            "fps": next((struct.unpack("<d", v)[0] for core in cores for v in dig(core, 1, 4)), 100.0),
            "size": [value for edge in inputs[:1] for n in (1, 3) for value in dig(edge, 3, 2, n)],
            "inputs": len({bytes(name) for edge in inputs for name in dig(edge, 3, 1)}),
            "crc": zlib.crc32(data),
        }
    except (struct.error, LookupError, TypeError):
        return {"fault": "invalid_hef"}


def refuse(message):
    print(f"{message}\nRun with --help for more information.", file=sys.stderr)
    sys.exit(BAD_ARGUMENTS)


def parse(words, known):
    options, positional, words = {}, [], iter(words)
    for word in words:
        if word in known:
            value = next(words, "") if known[word] else ""
            if known[word] is int and not (value.isdigit() and int(value) > 0):
                refuse(f"{word}: Value {value} is not a positive number")
            options[word] = known[word](value) if known[word] else True
        elif word.startswith("-"):
            refuse(f"The following argument was not expected: {word}")
        else:
            positional.append(word)
    return options, positional


class Call:
    def __init__(self, folder, args):
        self.folder, self.args = folder, args
        with open(os.path.join(folder, "settings.json")) as file:
            self.settings = json.load(file)
        self.version = tuple(map(int, self.settings["version"].split(".")[:2]))
        self.options, self.hef = {}, {}

    def note(self, **entry):
        with open(os.path.join(self.folder, "calls.jsonl"), "a") as journal:
            journal.write(json.dumps({"pid": os.getpid(), **entry}) + "\n")

    def count(self, name):
        """How often this was counted before."""
        with open(os.path.join(self.folder, name + ".count"), "ab", buffering=0) as file:
            file.write(b".")
            return file.tell() - 1

    def fail(self, fault):
        text, name, code = ERRORS[fault]
        if code > 90 and self.version < (4, 21):
            name, code = "INVALID_HEF", 26
        text = text.format(version=self.settings["version"], arch=self.settings["arch"].upper())
        print(f"[HailoRT] [error] CHECK failed - {text}", file=sys.stderr)
        for source in ("HailoRT", "HailoRT CLI"):
            status = f"HAILO_{name}({code})"
            print(f"[{source}] [error] CHECK_SUCCESS failed with status={status}", file=sys.stderr)
        sys.exit(code)

    def planned_fault(self):
        fault, size, word, first = (self.settings["fault" + k] for k in ("", "_size", "_argument", "_calls"))
        if not fault or (size and list(size) != self.hef.get("size")) or (word and word not in self.args):
            return None
        return fault if first is None or self.count("fault") < first else None

    def answer(self):
        if self.args in (["--version"], ["-v"]):
            print("HailoRT-CLI version", self.settings["version"])
        elif self.args in (["fw-control", "identify"], ["scan"]):
            self.identify()
        elif self.args and self.args[0] in ("run", "run2", "benchmark"):
            self.infer()
        else:
            refuse("A subcommand is required")

    def identify(self):
        fault = self.planned_fault() if self.settings["fault"] in FAULTS_OF_IDENTIFY else None
        if fault in ERRORS:
            self.fail(fault)
        if self.args == ["scan"]:
            print(
                "Hailo devices not found" if fault else f"Hailo Devices:\n[-] Device: {self.settings['id']}"
            )
        elif not fault:
            print(
                f"Executing on device: {self.settings['id']}\nIdentifying board\nControl Protocol Version: 2"
            )
            print(f"Firmware Version: {self.settings['version']} (release,app)\nLogger Version: 0")
            if self.version < (4, 24):
                print("Board Name: " + "Hailo-8".ljust(32, "\0"))
            print("Device Architecture:", self.settings["arch"].upper())
            if self.version < (4, 22):
                print("Serial Number: <N/A>\nPart Number: <N/A>\nProduct Name: <N/A>")
            print()

    def read_arguments(self):
        command, *words = self.args
        known = dict(OPTIONS[command])
        if command == "benchmark" and self.version < (4, 20):
            known["--no-power"] = str
        if command == "run2":
            if "set-net" not in words:
                refuse("set-net is required")
            at = words.index("set-net")
            self.options, stray = parse(words[:at], known)
            if stray:
                refuse(f"The following argument was not expected: {stray[0]}")
            words, known = words[at + 1 :], OPTIONS["set-net"]
        options, paths = parse(words, known)
        if len(paths) != 1 or not os.path.isfile(paths[0]):
            refuse("hef: File does not exist")
        self.options.update(options)
        if command == "benchmark" and self.version >= (5, 1):
            self.options.pop("--batch-size", None)
        return paths[0]

    def check_hef(self):
        chip = self.settings["arch"].replace("hailo15h", "hailo10h")
        if "fault" in self.hef:
            self.fail(self.hef["fault"])
        if self.version < FIRST_RUNTIME[self.hef["header"]]:
            self.fail("hef_too_new")
        if (self.hef["arch"], chip) == ("hailo8l", "hailo8"):
            warning = "HEF was compiled for Hailo8L device, while the device itself is Hailo8."
            print("[HailoRT] [warning]", warning, file=sys.stderr)
        elif self.hef["arch"] != chip:
            self.fail("arch_mismatch")

    def check_command(self):
        command, options, problem = self.args[0], self.options, None
        old_benchmark = command == "benchmark" and self.version < (5, 1)
        power = "--measure-power" in options or (
            old_benchmark and self.version < (4, 19) and options.get("--no-power") != "true"
        )
        if command == "run" and self.version >= (5, 1) and self.settings["arch"] == "hailo10h":
            problem = 'The "run" command is not supported for this device type! Use "run2" instead.'
        elif power and not self.settings["power"]:
            problem = "Power measurement not supported. Disable the measure-power option"
        elif (old_benchmark or "--measure-latency" in options) and self.hef["inputs"] > 1:
            problem = "Latency measurement over multiple inputs network is not supported"
        if problem:
            print("[HailoRT CLI] [error] CHECK failed -", problem, file=sys.stderr)
            sys.exit(6)

    def speed(self):
        gain = self.settings.get("batch_gains", {}).get(str(self.options.get("--batch-size")), 1)
        speed, speeds = self.settings["speed"] * gain, self.settings["speeds"]
        if self.args[0] == "benchmark" or set(self.options) & set(SENSORS):
            return speed
        index = self.count("run")
        drift = speeds[min(index, len(speeds) - 1)] if speeds else 1
        return speed * drift * (1 + self.settings["noise"] * random.Random(index).uniform(-1, 1))

    def infer(self):
        path = self.read_arguments()
        self.hef = read_hef(path)
        self.note(size=self.hef.get("size"), crc=self.hef.get("crc"))
        with open("hailort.log", "a"), open(os.path.join(self.folder, "chip"), "a") as chip:
            try:
                fcntl.flock(chip, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self.fail("device_busy")
            fault = self.planned_fault()
            if fault in ERRORS or fault == "no_chip":
                self.fail(fault if fault in ERRORS else "device_busy")
            self.check_hef()
            self.check_command()
            time.sleep(600 if fault == "hang" else self.settings["sleep"])
        if fault == "throttling":
            warning = "Got health monitor notification - temperature reached orange zone."
            print("[HailoRT] [warning]", warning, file=sys.stderr)
        if fault == "inference_failed":
            print("[HailoRT CLI] [error] Encountered error during inference. See log.", file=sys.stderr)
        if fault != "no_figure":
            fps = self.hef["fps"] * self.speed()
            self.note(fps=fps)
            getattr(self, "print_" + self.args[0])(path, self.hef["name"], fps)

    def latency(self, fps):
        return 1000 * (1 + self.options.get("--batch-size", 1)) / fps

    def print_sensors(self, heading, indent, line):
        sensors = {
            "--measure-power": ("power consumption", self.settings["power"], " W"),
            "--measure-temp": ("chip temperature", self.settings["temperature"], "C"),
        }
        for option, (name, value, unit) in sensors.items():
            if option in self.options:
                print(heading, self.settings["id"])
                for word, share in (("Minimum", 0.9), ("Average", 1), ("Maximum", 1.1)):
                    print(f"{indent}{word} {name}: {line.format(value * share, unit.strip(), unit)}")

    def print_run(self, path, name, fps):
        frames = int(fps * self.options.get("-t", 5))
        print(f"Running streaming inference ({path}):\n  Transform data: true")
        print("    Type:      auto\n    Quantized: true")
        if "--dont-show-progress" not in self.options:
            print(f"Network {name}/{name}: 20% | {frames // 5} | FPS: {fps * 0.9:.2f} | ETA: 00:00:04")
            print(f"{REDRAW}Network {name}/{name}: 100% | {frames} | FPS: {fps:.2f} | ETA: 00:00:00")
        print(f"\x1b[2K\r> Inference result:\n Network group: {name}\n    Frames count: {frames}")
        if "--measure-latency" in self.options:
            print(f"    HW Latency: {self.latency(fps):.2f} ms")
        else:
            print(f"    FPS: {fps:.2f}")
            print(f"    Send Rate: {fps * 9.83:.2f} Mbit/s\n    Recv Rate: {fps * 9.68:.2f} Mbit/s")
        self.print_sensors("  Device:", "    ", "{0:g}{2}")

    def print_run2(self, path, name, fps):
        figure = "hw latency: {:.2f} ms" if "--measure-latency" in self.options else "fps: {:.2f}"
        value = self.latency(fps) if "--measure-latency" in self.options else fps
        print(f"[>                   ]   0% 00:00:03\n{name}: {figure.format(0)}")
        print(f"{REDRAW * 2}[===================>] 100% 00:00:00\n{name}: {figure.format(value)}")
        self.print_sensors("\nMeasurements for device", "\t", "{0:.2f} {1}")

    def print_benchmark(self, path, name, fps):
        summary, power, heat = (
            "\n=======\nSummary\n=======",
            self.settings["power"],
            self.settings["temperature"],
        )
        if self.version >= (5, 1):
            print("Measurement power is not supported", file=sys.stderr)
            print(f"{summary}\n{name}: FPS: {fps:.2f}\n{self.settings['id']}:")
            print(f"  temperature: mean={heat:.2f} min={heat * 0.9:.2f} max={heat * 1.1:.2f}")
            return
        new = self.version >= (4, 19)
        progress = f"Network {name}/{name}: 100% | {int(fps)} | {{}} | ETA: 00:00:00".format
        print(f"Starting Measurements...\nMeasuring FPS in {'HW-only' if new else 'hw_only'} mode")
        print(progress(f"FPS: {fps * 1.004:.2f}"))
        print(
            f"Measuring FPS {'(and Power on supported platforms)' if new else 'and Power'} in streaming mode"
        )
        print(progress(f"FPS: {fps:.2f}"))
        print("Measuring HW Latency\n" + progress(f"HW Latency: {self.latency(fps):.2f} ms"))
        print(f"{summary}\nFPS     (hw_only)                 = {fps * 1.004:g}")
        print(f"        (streaming)               = {fps:g}")
        print(f"Latency (hw)                      = {self.latency(fps):g} ms")
        if power and self.options.get("--no-power") != "true":
            print(f"Device {self.settings['id']}:\n  Power in streaming mode (average) = {power:g} W")
            print(f"                          (max)     = {power * 1.1:g} W")


def main(folder, *args):
    call, code = Call(folder, list(args)), 0
    call.note(args=args, start=time.time(), folder=os.getcwd())
    try:
        call.answer()
    except SystemExit as error:
        code = error.code
    call.note(end=time.time(), code=code)
    return code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
