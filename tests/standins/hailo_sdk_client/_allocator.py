"""Makes up contexts and FPS, and logs a compilation that arrives at them."""

import collections
import contextlib
import fcntl
import json
import math
import socket
import subprocess
import sys
import time

from hef_builder import build_hef

from . import _faults, _host, _network, _quantizer, _script
from ._errors import HailoToolsException
from .sdk_backend.sdk_backend_exceptions import AllocatorScriptParserException

Attempt = collections.namedtuple("Attempt", "caps contexts fps demand")
_CONTROL, _COMPUTE, _, _MEMORY, _, _ = _script.CAPS
_SWEEP = (1.0, 0.9, 0.8, 0.7, 0.6)
_RUNNABLE = ("hn", "native_hn", "origin", "script", "modifications", "quantization")
_SAME_HEF = {"hailo10p": "hailo10h", "hailo12l": "hailo15l"}


@contextlib.contextmanager
def native_child():
    """A process that, like the real compiler's, outlives its parent unless it is killed too."""
    try:
        with socket.socket() as server, socket.socket() as client:
            server.bind(("127.0.0.1", 0))
            server.listen()
            client.connect(server.getsockname())
    except OSError:
        raise HailoToolsException("Couldn't launch Hailo tool securely") from None
    program = f"import time; time.sleep({_host.LONGEST_HANG})"
    command = [sys.executable, "-I", "-S", "-c", program, "hailo_tools/build/compiler"]
    quiet = subprocess.DEVNULL
    child = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet)
    try:
        yield child.pid
    finally:
        child.kill()
        child.wait()


@contextlib.contextmanager
def environment_log():
    """The real race on this log is rare. Here, two compiles that share it always meet it."""
    try:
        (_host.ACTIVE_ETC / "dfc").mkdir(parents=True, exist_ok=True)
        log = (_host.ACTIVE_ETC / "dfc" / "hailo_sdk.core.log").open("a")
    except OSError as error:
        raise _faults.crash(
            "terminate called after throwing an instance of 'spdlog::spdlog_ex'\n"
            f"  what():  Failed opening file {error.filename} for writing: Permission denied"
        ) from None
    with log:
        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _faults.strike("log_race", "", "", [])
        yield


class Allocator:
    def __init__(self, model, statements):
        self.model, self.statements = model, statements
        self.net = model.hn["name"]
        performance = _script.options(statements, "performance_param")
        self.effort = performance.get("compiler_optimization_level", performance.get("optimization_level", 1))
        self.under_max = self.effort in (2, "max")
        self.target = performance.get("fps")
        self.switching = _script.options(statements, "context_switch_param")
        self.resources = _script.options(statements, "resources_param")

    def begin(self):
        self._check_names()
        if not self.under_max:
            _host.log(
                'To achieve optimal performance, set the compiler_optimization_level to "max" by adding '
                "performance_param(compiler_optimization_level=max) to the model script. Note that this may "
                "increase compilation time."
            )
        open("allocator.log", "a").close()
        _host.native("Loading network parameters")
        _host.native("Starting Hailo allocation and compilation flow", colour=36)
        _host.core(f"Model name: {self.net}")
        _host.native("Building optimization options for network layers...")
        _host.native("Successfully built optimization options - 0s 108ms")
        if self.under_max and any(key.endswith("_utilization") for key in self.resources):
            raise _faults.mapping_error(94, "Performance Flow requires automatic resource utilization")

    def finish(self):
        """Return the HEF and what the profiler will report."""
        if self.under_max:
            caps = [{**dict.fromkeys(_script.CAPS, cap), _MEMORY: min(cap, 0.85)} for cap in _SWEEP]
            attempts = [self._attempt(each, each) for each in caps]
        else:
            attempts = [self._attempt(self._caps(0.75, {}), self._caps(0.6, self.switching))]
        if self.switching.get("mode") == "disabled":
            needed = max(attempts[0].demand, 1.01 * _mean_cap(self._caps(0.75, {})))
            attempts = [attempt for attempt in attempts if attempt.contexts == 1]
            if not attempts:
                allowed = round(128 * _mean_cap(self._caps(0.75, {})))
                raise _faults.overflow(f"SCs: 326/384, LCUs: {math.ceil(128 * needed)}/{allowed}")
        attempts = [self._aim(attempt) for attempt in attempts]
        best = max(attempts, key=lambda attempt: attempt.fps)
        for step, attempt in enumerate(attempts):
            self._log_attempt(step, attempt)
        if self.under_max:
            rows = [
                (
                    str(step),
                    f"{x.caps[_CONTROL]:.2f}",
                    f"{x.caps[_MEMORY]:.2f}",
                    str(x.contexts),
                    f"{x.fps:.2f}",
                )
                for step, x in enumerate(attempts)
            ]
            marks = ["Success - Selected" if x is best else "Success" for x in attempts]
            _host.core(_faults.summary_table([(*row, mark) for row, mark in zip(rows, marks)]))
        self._log_success(best)
        return self._hef(best), {"contexts": best.contexts, "fps": best.fps, "script": self._script(best)}

    def _check_names(self):
        hn = self.model.hn
        made = {name.split("/")[-1] for statement in self.statements for name in statement.names}
        for statement in self.statements:
            if statement.command in ("compilation_param", "context", "defuse", "remove_node"):
                first = statement.args[0]
                names = [str(name) for name in (first if isinstance(first, list) else [first])]
                names = [x for x in names if not x.startswith("{") and x.split("/")[-1] not in made]
                absent = [name for name in names if _network.scoped(hn, name) not in hn["layers"]]
                if absent:
                    raise AllocatorScriptParserException(f"The layers {absent} do not exist in the HN")

    def _caps(self, default, older):
        given = {**older, **self.resources}
        return {key: given.get(key) or given.get("max_utilization") or default for key in _script.CAPS}

    def _attempt(self, single_caps, multi_caps):
        hn = self.model.hn
        chip = {"hailo8l": 1.0, "hailo8": 2.0, "hailo8r": 2.0}.get(self.model.arch, 1.6)
        inputs = _network.of_type(self.model.native_hn, "input_layer")
        pixels = sum(math.prod(_network.shape_of(self.model.native_hn, name)[1:-1]) for name in inputs)
        parameters = _network.parameter_count(hn)
        narrow, wide = _network.share(hn, "w4"), _network.share(hn, "w16")
        demand = (parameters * (1 - narrow / 2 + wide) + 4 * pixels) / (2.4e6 * chip)

        fits = demand <= _mean_cap(single_caps) and self.switching.get("mode") != "enabled"
        contexts = 1 if fits else max(2, math.ceil(demand / _mean_cap(multi_caps))) + (self.effort == 0)
        contexts = _host.SETTINGS.get("contexts") or contexts
        caps = single_caps if contexts == 1 else multi_caps
        cap = min(_mean_cap(caps), 1.2)
        useful = min(cap, 0.88) - 0.9 * max(0, cap - 0.88)  # a crowded chip routes badly
        fps = 2.2e11 * chip / (pixels * math.sqrt(parameters + 1) + 2e7) * (useful / 0.75) ** 0.8
        fps *= (
            (1 + 0.2 * narrow) / (1 + 3 * wide) / (0.4 + 0.6 * contexts) * (0.85 if self.effort == 0 else 1)
        )
        return Attempt(caps, contexts, float(f"{fps:.6g}"), demand)

    def _aim(self, attempt):
        if not self.target:
            return attempt
        if attempt.contexts > 1:
            _host.native("REQUIRED_FPS is not currently supported for multi context", "warning")
            return attempt
        if self.target > 1.25 * attempt.fps:
            raise _faults.mapping_error(110, "Failed to reach required FPS on the following layers:\nconv1")
        return attempt._replace(fps=float(f"{self.target * 1.02:.6g}"))

    def _log_attempt(self, step, attempt):
        caps, contexts, fps, _ = attempt
        if contexts > 1 and step == 0:
            _host.native("Trying to compile the network in a single context")
            _host.native("Single context flow failed: Recoverable single context error")
        _host.native(f"Using {'Multi' if contexts > 1 else 'Single'}-context flow")
        shown = [f"{key}{' (weights)' * (key == _MEMORY)}={cap * 100:g}%" for key, cap in caps.items()]
        _host.native("Resources optimization params: " + ", ".join(shown))
        if contexts > 1:
            self._log_partition(contexts, fps)
        for index in range(contexts):  # each context alone is far faster than the whole
            alone = fps if contexts == 1 else fps * (11 + index)
            _host.core(f"{self.net}_context_{index} - Bottleneck FPS: {alone:g} (layer: conv1)")
        _host.native("Layers feasibility validated successfully", colour=32)
        for index in range(contexts):
            _host.native(f"Context:{index}/{contexts - 1} Iteration 4: Trying parallel mapping...")
        print("Reverts on split failed: 0", flush=True)
        _host.core(
            f"Resolver passed at control_util {caps[_CONTROL]} with {fps:g} FPS. Setting new partition."
        )
        if self.under_max:
            _host.core(
                f"Performry Iteration #{step + 1}, \nStatus: Success, FPS: {fps:g}, Contexts: {contexts}"
            )

    def _log_partition(self, contexts, fps):
        _host.native("Finding the best partition to contexts...", colour=36)
        _host.core("Iteration failed on: Automri finished with too many resources on context_1")
        for iteration, part in ((1, 0.8), (2, 0.95)):
            lines = [f"Partition iteration #{iteration}:", f"Unikorn FPS: {fps * part:g}"]
            lines += [f"Fast Unikorn FPS: {fps * part * 1.3:g}", "Contexts Info:"]
            lines += [
                f"{self.net}_context_{index} info - Status: VALID, bottleneck fps: {fps * 9:,.2f}"
                for index in range(contexts)
            ]
            _host.core("\n".join([*lines, "Partition is Valid", ""]))
            _host.core(f"Iteration #{iteration} - {contexts} contexts,")
            better = ", Performance improved by 18.8%" if iteration > 1 else ""
            print(f"Found valid partition to {contexts} contexts{better}", flush=True)
            _host.native("Searching for a better partition...")
        _host.native("Partition to contexts finished successfully", colour=32)
        _host.native("Partitioner finished after 3 iterations, Time it took: 0s 653ms")
        _host.native(f"Applying selected partition to {contexts} contexts...")

    def _log_success(self, best):
        names = [f"{self.net}_context_{index}" for index in range(best.contexts)]
        for name in names:
            simulated = best.fps * (0.85 if best.contexts == 1 else 5)
            _host.core(f"context {name} Post-Allocation FPS from simulation: {simulated:g}")
            used = 100 * min(best.demand / best.contexts, 1)
            _host.core(f"| Total     | {used:.3g}%   | {used / 2:.3g}%   | 27%   |")
        if _host.RELEASE < (5, 3):
            _host.native("Successful Mapping (allocation time: 5s)", colour=32)
        for name in names:
            _host.native(f"Compiling kernels of {name}...")
        _host.native("Building HEF...", colour=36)
        if _host.RELEASE < (5,):
            _host.native("Successful Compilation (compilation time: 1s)", colour=32)
        else:
            _host.native(f"{self.net} Successful Compilation (duration: 1s)", colour=32)
        _host.core("Builder successful")

    def _hef(self, best):
        _host.require_own_environment("compile")
        model = self.model
        nms = model.modifications["nms"]
        keys = {"score_threshold": "nms_scores_th", "iou_threshold": "nms_iou_th", "classes": "classes"}
        keys.update(max_per_class="max_proposals_per_class", meta_arch="meta_arch")
        keys.update(bbox_decoding_only="bbox_decoding_only")
        inputs = _network.of_type(model.hn, "input_layer")
        low, high = model.quantization.get("input_ranges", {}).get(inputs[0], (0, 255))
        for decoder in nms["bbox_decoders"] if nms and nms["meta_arch"] == "yolov5" else ():
            for anchor in decoder["w"] + decoder["h"]:
                if not isinstance(anchor, int):  # as protobuf does for a uint32
                    raise TypeError(f"{anchor} has type float, but expected one of: int")

        def streams(names):
            return {name: [1, 1, *_network.shape_of(model.hn, name)[1:]][-3:] for name in names}

        return build_hef(
            arch=_SAME_HEF.get(model.arch, model.arch),
            compiler_version=".".join(map(str, _host.RELEASE)),
            network=self.net,
            contexts=best.contexts,
            fps=best.fps,
            inputs=streams(inputs),
            outputs=streams(_network.heads(model.native_hn)),
            wide_streams=[
                x for x in inputs + list(_network.heads(model.native_hn)) if _quantizer.is_16_bit(model.hn, x)
            ],
            input_scale=(high - low) / 255,
            nms=nms and {key: nms[source] for key, source in keys.items()},
            timestamp_ms=int(time.time() * 1000),
            runnable=(json.dumps({key: getattr(model, key) for key in _RUNNABLE}).encode(), model.graph),
        )

    def _script(self, best):
        caps = ", ".join(f"{key}={cap}" for key, cap in best.caps.items())
        lines = [f"resources_param(strategy=greedy, max_utilization=0.0, {caps})"]
        lines.append(f"context_switch_param(mode={'enabled' if best.contexts > 1 else 'disabled'})")
        if not self.under_max:
            lines += [x.text for x in self.statements if x.command == "performance_param"]
        layers = list(self.model.hn["layers"])
        for index in range(best.contexts):
            members = layers[
                index * len(layers) // best.contexts : (index + 1) * len(layers) // best.contexts
            ]
            lines.append(f"{self.net}_context_{index} = context([{', '.join(members)}])")
        return "\n".join(lines) + "\n"


def _mean_cap(caps):
    return (caps[_CONTROL] + caps[_COMPUTE] + caps[_MEMORY]) / 3
