"""An executor that plays every stage on a virtual clock. The cache, the watchdog and the rules are real."""

import json
import math
import random
import signal

from autotune.builder.executors.process import StageMonitor
from autotune.builder.recipe import knobs
from autotune.builder.stages.stage import REPLY
from autotune.hailo.alls.syntax import parse
from autotune.hailo.diagnosis.watchdog import CORE_LOG
from autotune.hailo.sandbox.beside.warden import CONSOLE_LOG
from autotune.hailo.sandbox.process import Exit
from tests.simulation.compiler import PARSE, SCREEN

_ITERATION_SECONDS = 750
_LOGS = {
    "parse_unsupported_op": "UnsupportedOperationError in op TopK_0: TopK operation is unsupported",
    "script_syntax": "BackendScriptParserException: Parsing failed at:\n>!<no_such_command()",
    "quant_negative_slope": "NegativeSlopeExponentNonFixable: Quantization failed in layer net/conv1",
    "quant_shift_delta": "Shift delta in net/avgpool1/avgpool_op is larger than 2",
    "gpu_out_of_memory": "AccelerasResourceError: GPU memory has been exhausted.",
    "layer_infeasible": "No successful assignments: concat1 errors:\n\tAgent infeasible",
    "no_valid_partition": "[error] Mapping Failed\nNo valid partition found",
    "context_io_overflow": "No successful assignments: context net_context_1 shmifo in capacity exceeded",
    "single_context_overflow": "Context switch is disabled, but model could not fit in single context.",
    "mapping_timeout": "Resolver didn't find possible solution.\nWatchdog expired after 1h 0m 0s",
    "compiler_crash": "BackendAllocatorException: Compilation failed with unexpected crash",
    "killed_silently": "",
    "killed_in_noise_analysis": "[info] Starting Layer Noise Analysis",
    "unknown": "Traceback (most recent call last):\nRuntimeError: something new",
}
_SIGNS_OF_REPAIRS = {
    "forced_contexts": "mode=enabled",
    "one_context": "mode=disabled",
    "small_batch": "batch_size=2",
    "pool_reduction": "global_avgpool_reduction",
    "no_noise_analysis": "checker_cfg, policy=disabled",
}


class SimulatedExecutor:
    keeps_hars = False

    def __init__(self, model, study, *, watchdog=True):
        self.model, self.study, self.watchdog = model, study, watchdog
        self.now, self.ran, self.faults, self.compresses = 0.0, [], [], True

    def capacity(self):
        return 1

    def fail(self, stage, kind, when):
        """Fail this stage wherever `when` holds of the knobs, which include `repair` and `script`."""
        self.faults.append((stage, kind, when))

    def execute(self, stage, folder, progress):
        params, limits, started = _params(stage, folder), self.study.settings.limits, self.now
        self.ran.append((stage.name, params))
        monitor = StageMonitor(stage, folder, limits, progress, lambda: self.now)
        played = "float" if stage.name == "score" and not stage.request.get("division") else stage.name
        seconds, kind, reply, products = getattr(self, f"_{played}")(params)
        kind = next((k for name, k, when in self.faults if name == played and when(params)), kind)
        seconds = float("inf") if kind == "timeout" else seconds
        limit = limits.value(stage.kind.limit)
        end, ending = started + min(seconds, limit), "timeout" if seconds > limit else "exited"
        if kind == "mapping_timeout" and self.watchdog and not self._search_in_vain(folder, monitor, end):
            end, ending = self.now, "stopped"
        self.now = end
        if kind and ending == "exited":
            (folder / CONSOLE_LOG).write_text(f"{_LOGS[kind]}\n{reply.get('lacking', '')}\n")
        elif ending == "exited":
            (folder / CONSOLE_LOG).write_text(reply.pop("log", ""))
            for name in set(products) - stage.inputs.keys():
                (folder / name).write_text(json.dumps(params))
            (folder / REPLY).write_text(json.dumps(reply))
        code = -signal.SIGKILL if kind and kind.startswith("killed") else int(bool(kind))
        return monitor.outcome(Exit(ending, code, end - started, 0))

    def _search_in_vain(self, folder, monitor, end):
        """Log failing partitions until `end`. Returns False if the watchdog stops that."""
        line = "Finding the best partition to contexts..."
        while self.now < end:
            with (folder / CORE_LOG).open("a") as log:
                log.write(f"{line}\n")
            if not monitor.keep_going(self.now):
                return False
            self.now, line = self.now + _ITERATION_SECONDS, "Iteration failed on: too many resources"
        return True

    def _prepare(self, params):
        return 0, None, {}, ["model.onnx"]

    def _float(self, params):
        metrics = {"agreement": self.model.float_agreement(params[knobs.RESOLUTION])}
        return SCREEN, None, {"metrics": metrics}, ["answers.npz", "control.npz"]

    def _data(self, params):
        return 0, None, {}, ["calibration.0.npy" if params["calibrates"] else "held_out.0.npy"]

    def _parse(self, params):
        kind = None if self.model.parses(params) else "parse_unsupported_op"
        return PARSE, kind, {"layers": {}, "outputs": []}, ["parsed.har"]

    def _optimize(self, params):
        reply = {"share_4bit": int(params[knobs.COMPRESSION_LEVEL]) / 5 * self.compresses, "snr_db": {}}
        return self.model.optimize_seconds(params), None, reply, ["optimized.har"]

    def _emulate(self, params):
        return 0, None, {"outputs": 1}, ["quantized.0.npy"]

    def _score(self, params):
        return 0, None, {"metrics": {"agreement": self.model.agreement(params)}}, []

    def _compile(self, params):
        (seconds, kind), model = self.model.compile(params), self.model
        if kind == "single_context_overflow":
            said = "Failed to save enough resources (in a recoverable manner)"
            loads = zip(("LCUs", "SCs", "L3 weights"), model.loads(params), strict=True)
            usage = ", ".join(f"{unit}: {math.ceil(96 * load)}/96" for unit, load in loads)
            return (
                seconds,
                kind,
                {"lacking": f"{said}: {usage}"},
                [],
            )
        contexts, spare = model.contexts(params), random.Random(model.seed).uniform(1.05, 1.6)
        table = (
            "| Total "
            + "".join(f"| {100 * spare * need / contexts:.1f}% " for need in model.needs(params))
            + "|\n"
        )
        log = f"Resolver passed with {model.fps(params)} FPS\n"
        log += f"Applying selected partition to {contexts} contexts\n"
        return seconds, kind, {"log": log + table * contexts}, ["model.hef"]


def _params(stage, folder):
    """What a real compiler would know: only its input files, its request and its script."""
    params = {}
    for name in ("model.onnx", "parsed.har", "optimized.har", "1.quantized.0.npy"):
        params |= json.loads((folder / name).read_text()) if name in stage.inputs else {}
    if stage.name in ("prepare", "data"):
        params[knobs.RESOLUTION] = "{}x{}".format(*stage.request["inputs"][0]["shape"])
    if stage.name == "data":
        params["calibrates"] = "calibration" in stage.request
    if stage.name == "parse":
        params[knobs.END_NODES] = stage.request["end_nodes"][0]
    if script := stage.texts.get("model.alls"):
        repairs = "+".join(name for name, sign in _SIGNS_OF_REPAIRS.items() if sign in script)
        params |= {**knobs.read_settings(parse(script)), "script": script, "repair": repairs}
        caps = knobs.utilization_of(params[knobs.MAX_UTILIZATION])
        if "all" in caps:  # the simulated compiler has one cap
            params[knobs.MAX_UTILIZATION] = str(caps["all"])
    return params
