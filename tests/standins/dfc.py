"""A virtual environment that holds the stand-in Dataflow Compiler and nothing of autotune.

    dfc = StandinDfc.create(tmp_path / "dfc")
    dfc.configure(contexts=3, faults=[{"stage": "compile", "kind": "hang", "size": "640x640"}])
    subprocess.run([dfc.python, "worker.py"])
    dfc.calls()

Settings of `configure`, read when `hailo_sdk_client` is imported:

version   "3.33.1" by default. It decides which architectures are accepted and the wording of the logs.
seconds   {"parse" | "optimize" | "infer" | "compile": time to sleep in that call}.
contexts  The number of contexts, in place of the computed one.
gpu       "unseen": TensorFlow lists no GPU. "no_cudnn": it lists one, and fails when it uses it.
own_environment  "import" or "compile": that step fails unless VIRTUAL_ENV is the DFC's own.
missing   Names that raise AttributeError: any runner method, such as "profile", "get_params_statistics"
          or "save_autogen_allocation_script", and "weights" for that attribute of a layer.
tflite    {"inputs": {name: [H, W, C]}, "outputs": {name: [H, W, C] or [C]}, "parameters": n}: what
          `translate_tf_model` finds in any TFLite file. Emulation then only resamples the input.
faults    A list of {"stage": "parse" | "optimize" | "infer" | "compile", "kind": K}, narrowed by any of
          "size" ("HxW"), "script_has" and "script_lacks" (text), "end_node" (a name) and "times" (how often
          it fires, over all processes, since `configure`). The stage may also be a step of optimizing:
          "bias_correction", which then leaves its cache folder, or "noise_analysis". The stage
          "analyze_noise" is the runner's method of that name.

Kinds that raise what the real compiler raises: parse_unsupported_op, nms_config, quant_negative_slope,
quant_shift_delta, quant_nan, quant_unsupported_precision, gpu_out_of_memory, layer_infeasible (reported as
no_valid_partition under max), no_valid_partition, unsupported_layer_mapping, single_context_overflow,
context_io_overflow, mapping_timeout, compiler_crash, log_race, gpu_unusable and environment. The other kinds:

hang         Sleeps in silence.
stall        Logs failing partition iterations.
segfault     Dies of SIGSEGV.
sigkill      Dies of SIGKILL.
sigterm      Dies of SIGTERM.
daemon       Leaves a double-forked child in a session of its own, then hangs. The journal gains
             {"call": "daemon", "event": "start", "pid": the child's}.
memory       Fills 600 MB, then hangs.
weak_output  The last output has under 10 dB unless its layer is a16_w16. Stage "optimize" or "infer".

Whatever hangs gives up after 15 minutes, so that a failed test leaves nothing behind for good.

`calls()` has a "start" and an "end" record for each "translate", "optimize", "infer" and "compile": `call`,
`event`, `pid`, `time`, `size`, `end_nodes`, `script`, `cuda_visible_devices`, `arch`, `cwd`,
`omp_num_threads`, `etc` (which VIRTUAL_ENV selects) and `first_run` (it had no marker). Optimize adds
`calibration_shape`, `calibration_dtype`, `calibration_min` and `calibration_max` (of the first input), infer
adds `context`, and compile adds `child_pid`. An "end" has `error`, an exception's class name or None; a
killed call has no "end".

Two compiles that run at the same time with one `etc` folder fail with log_race.

An output's noise grows with each conv, depthwise or add layer before it whose real values have under 20 dB
in 8 bits. 16 bits on that layer add 48 dB, 4-bit weights cost 12 dB, and clipping narrows its range.

A GPU is present when CUDA_VISIBLE_DEVICES holds an index. Where the real behaviour is unknown, the stand-in
refuses: changed modification or optimization lines on a quantized HAR, a relative NMS path in script text,
16 bits on a concat, splitter or softmax, 4 bits on a layer without weights, `matmul_correction` without a
matmul, `image_dims` that do not fit the heads, a packed input without emulator_support=True, and a single-
context FPS target over 1.25 times what is reachable.
"""

from __future__ import annotations

import importlib.util
import json
import shutil
import sys
import venv
from pathlib import Path

_HERE = Path(__file__).resolve().parent
_LINKED = (
    "numpy",
    "onnx",
    "onnxruntime",
    "google.protobuf",
    "ml_dtypes",
    "flatbuffers",
    "packaging",
    "typing_extensions",
)
_SETTINGS = {"version", "seconds", "contexts", "gpu", "missing", "tflite", "faults", "own_environment"}
_FAULT_KEYS = {"stage", "kind", "size", "script_has", "script_lacks", "end_node", "times"}
_STAGES = {"parse", "optimize", "bias_correction", "noise_analysis", "analyze_noise", "infer", "compile"}


class StandinDfc:
    def __init__(self, folder):
        self.folder = Path(folder).absolute()
        self.python = self.folder / "bin" / "python"
        self._etc = self.folder / "etc" / "hailo"
        self._site = self.folder / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"

    @classmethod
    def create(cls, folder) -> StandinDfc:
        dfc = cls(folder)
        venv.EnvBuilder(symlinks=True).create(dfc.folder)
        for source in [_HERE / "hailo_sdk_client", _HERE / "hef_builder.py", *installed_files(_LINKED)]:
            (dfc._site / source.name).symlink_to(source)
        dfc._etc.mkdir(parents=True)
        command = dfc.folder / "bin" / "hailo"
        command.write_text(
            f"#!{dfc.python}\n"
            "import hailo_sdk_client\n"
            'print("Hailo Dataflow Compiler v" + hailo_sdk_client.__version__)\n'
        )
        command.chmod(0o755)
        dfc.configure()
        return dfc

    def configure(self, **settings) -> None:
        """Replace all earlier settings."""
        unknown = (set(settings) - _SETTINGS) | (set(settings.get("seconds", ())) - _STAGES)
        for fault in settings.get("faults", ()):
            unknown |= (set(fault) - _FAULT_KEYS) | ({fault["stage"]} - _STAGES)
        if unknown:
            raise TypeError(f"The stand-in has no setting or stage {sorted(unknown)}")
        settings.setdefault("version", "3.33.1")
        for marker in self._etc.glob("fired-*"):
            marker.unlink()
        draft = self._etc / "standin.json.new"
        draft.write_text(json.dumps(settings))
        draft.replace(self._etc / "standin.json")

        for old in self._site.glob("hailo_dataflow_compiler-*.dist-info"):
            shutil.rmtree(old)
        info = self._site / f"hailo_dataflow_compiler-{settings['version']}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: hailo-dataflow-compiler\nVersion: {settings['version']}\n"
        )

    def calls(self) -> list[dict]:
        journal = self._etc / "journal.jsonl"
        text = journal.read_text() if journal.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]  # the last may be half written


def installed_files(modules):
    for name in modules:
        spec = importlib.util.find_spec(name)
        if spec is None:
            continue
        origin = Path(spec.origin)
        top = origin.parents[name.count(".")] if spec.submodule_search_locations else origin
        yield top
        yield from top.parent.glob({"PIL": "pillow", "cv2": "opencv*"}.get(name, name) + ".libs")
        yield from top.parent.glob(f"{name.split('.')[-1]}-*.dist-info")
