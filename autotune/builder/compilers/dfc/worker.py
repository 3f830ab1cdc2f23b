"""Runs one stage in the Dataflow Compiler's own interpreter: Python 3.8 or later, with numpy.

It reads request.json in the working directory and writes reply.json. It exits with 1 when the compiler
raised, and with 70 when this file is at fault, which must never count against a variant.
"""

from __future__ import annotations

import errno
import getpass
import json
import math
import mmap
import os
import re
import shutil
import sys
import traceback
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator

REQUEST, REPLY = "request.json", "reply.json"
PRIVATE_ENVIRONMENT = "environment"  # a folder of each stage
ETC = "etc/hailo"  # where the DFC writes in its environment
EXIT_COMPILER_FAILED = 1
EXIT_BUG = 70
EXIT_NO_SPACE = 74
NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CHUNK_BYTES = 256 << 20  # of the emulator's inputs and outputs in memory
_CHUNK_SAMPLES = 128
_WEIGHTED_LAYERS = ("conv", "dw", "deconv", "dense")
_SNR_KEY = "layer_noise_analysis/snr"
_ANALYZED_SAMPLES = 16  # each costs a run of the model for every layer

notes: list[str] = []


class CompilerFailed(Exception):
    pass


@contextmanager
def compiler_call() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the DFC's exceptions share no base class
        raise CompilerFailed from error


@contextmanager
def optional(what: str) -> Iterator[None]:
    """For calls whose behaviour is unconfirmed: the value is lost, the stage is not."""
    try:
        yield
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        notes.append(f"This DFC did not give {what} ({reason}).")


def unscoped(name: str) -> str:
    return name.rpartition("/")[2]


def version(sdk: Any, request: dict[str, Any]) -> dict[str, Any]:
    reply: dict[str, Any] = {"version": str(sdk.__version__)}
    if "tensorflow" in sys.modules:
        with optional("its GPUs"):
            reply["sees_gpu"] = bool(sys.modules["tensorflow"].config.list_physical_devices("GPU"))
    return reply


def parse(sdk: Any, request: dict[str, Any]) -> dict[str, Any]:
    names = {"start_node_names": request["start_nodes"], "end_node_names": request["end_nodes"]}
    options = {keyword: nodes for keyword, nodes in names.items() if nodes}
    model = os.path.abspath(request["model"])
    with compiler_call():
        runner = sdk.ClientRunner(hw_arch=request["arch"])
        translate = runner.translate_tf_model if model.endswith(".tflite") else runner.translate_onnx_model
        translate(model, request["net_name"], **options)
        runner.save_har("parsed.har")
        network = runner.get_hn_dict()
    layers = {
        unscoped(name): {
            "type": layer.get("type"),
            "nodes": list(layer.get("original_names") or []),
            "inputs": [unscoped(source) for source in layer.get("input") or []],
            "shape": shape_of(layer.get("input_shapes") or layer.get("output_shapes")),
        }
        for name, layer in network["layers"].items()
    }
    order = network.get("net_params", {}).get("output_layers_order") or []
    scope = next(iter(network["layers"]), "").rpartition("/")[0]  # the DFC may have changed the name
    return {"layers": layers, "outputs": [unscoped(name) for name in order], "scope": scope or None}


def shape_of(shapes: Any) -> list[int] | None:
    try:
        return [int(side) for side in shapes[0][1:]]
    except (TypeError, ValueError, IndexError):
        return None


def with_data(request: dict[str, Any], call: Callable[[Any], Any]) -> Any:
    """Whether a script with `resize` takes data of the inner or outer size is unconfirmed: try both."""
    import numpy as np

    arrays = {name: np.asarray(np.load(file, mmap_mode="c")) for name, file in request["data"].items()}
    try:
        with compiler_call():
            return call(arrays if len(arrays) > 1 else next(iter(arrays.values())))
    except CompilerFailed as failure:
        if not request["outer_size"] or len(arrays) > 1 or "shape" not in repr(failure.__cause__).lower():
            raise
    [images] = arrays.values()
    outer = np.lib.format.open_memmap(  # type: ignore[no-untyped-call, unused-ignore]
        "outer.scratch", "w+", images.dtype, (len(images), *request["outer_size"], images.shape[3])
    )
    rows, columns = (
        np.arange(outer.shape[axis]) * images.shape[axis] // outer.shape[axis] for axis in (1, 2)
    )
    for index, image in enumerate(images):
        outer[index] = image[rows][:, columns]
    with compiler_call():
        return call(np.asarray(outer))


def optimize(sdk: Any, request: dict[str, Any]) -> dict[str, Any]:
    def quantize(data: Any) -> Any:
        runner = sdk.ClientRunner(har="parsed.har")
        runner.load_model_script(os.path.abspath("model.alls"))
        runner.optimize(data)
        runner.save_har("optimized.har")
        return runner

    runner = with_data(request, quantize)
    reply: dict[str, Any] = {"share_4bit": None, "snr_db": {}}
    with optional("the share of 4-bit weights"):
        reply["share_4bit"] = share_of_4_bit_weights(runner)
    if request["snr_layers"]:
        with optional("its noise analysis"):
            statistics = runner.get_params_statistics()
            reply["snr_db"] = {unscoped(name): snr_of(statistics, name) for name in request["snr_layers"]}
    return reply


def share_of_4_bit_weights(runner: Any) -> float:
    layers = runner.get_hn_dict()["layers"]
    total = narrow = 0.0
    for layer in runner.get_hn_model().stable_toposort():
        described = layers.get(layer.name, {})
        weights = float(layer.weights if described.get("type") in _WEIGHTED_LAYERS else 0)
        total += weights
        if weights and "w4" in str(described["quantization_params"]["precision_mode"]):
            narrow += weights
    return narrow / total


def snr_of(statistics: Any, layer: str) -> float:
    import numpy as np

    try:
        values = statistics[f"{layer}/{_SNR_KEY}"]
    except KeyError:
        values = statistics[layer][_SNR_KEY]
    worst = float(np.min(values))
    if math.isnan(worst):
        raise ValueError("the SNR is not a number")
    return max(-120.0, min(worst, 120.0))


def analyze(sdk: Any, request: dict[str, Any]) -> dict[str, Any]:
    """Quantize one layer at a time, and give each layer's SNR from the best statistic that this DFC has."""
    import numpy as np

    def measure(data: Any) -> Any:
        runner = sdk.ClientRunner(har="optimized.har")
        count = min(_ANALYZED_SAMPLES, len(next(iter(data.values())) if isinstance(data, dict) else data))
        runner.analyze_noise(data, data_count=count, batch_size=1, analyze_mode="advanced")
        return runner

    runner = with_data(request, measure)
    with compiler_call():  # the form of the statistics is unconfirmed
        statistics, layers = runner.get_params_statistics(), runner.get_hn_dict()["layers"]
        outputs = [name for name, layer in layers.items() if layer.get("type") == "output_layer"]
        snr_db = {}
        for keys in ([f"noise_results/{name}" for name in outputs], ["snr"], ["partial_snr"]):
            for name in layers:
                arrays = (statistics.get(f"{name}/layer_noise_analysis/{key}") for key in keys)
                values = [float(v) for array in arrays if array is not None for v in np.ravel(array)[:1]]
                values = [max(-120.0, min(value, 120.0)) for value in values if not math.isnan(value)]
                if values:
                    snr_db[unscoped(name)] = min(values)
            if snr_db:
                break
    return {"snr_db": snr_db}


def emulate(sdk: Any, request: dict[str, Any]) -> dict[str, Any]:
    for name, context in (("float", "SDK_FP_OPTIMIZED"), ("quantized", "SDK_QUANTIZED")):
        try:
            outputs = with_data(request, partial(infer, sdk, name, context, {}))
        except CompilerFailed as failure:
            if not re.search("memory|resource", repr(failure.__cause__), re.IGNORECASE):
                raise
            outputs = with_data(request, partial(infer, sdk, name, context, {"batch_size": 1}))
    return {"outputs": outputs}


def infer(sdk: Any, name: str, context: str, options: dict[str, int], data: Any) -> int:
    """Write a file for each output, a few samples at a time, and return their number."""
    import numpy as np

    runner, arrays = sdk.ClientRunner(har="optimized.har"), data if isinstance(data, dict) else {None: data}
    layers = runner.get_hn_dict()["layers"].values()
    shapes = [shape_of(each.get("input_shapes")) for each in layers if each.get("type") == "output_layer"]
    values = sum(abs(math.prod(shape or ())) for shape in shapes) + sum(
        each[0].size for each in arrays.values()
    )
    count, step = len(next(iter(arrays.values()))), max(1, min(_CHUNK_SAMPLES, _CHUNK_BYTES // (4 * values)))
    with runner.infer_context(getattr(sdk.InferenceContext, context)) as opened:
        for start in range(0, count, step):
            chunk = {key: array[start : start + step].astype(np.float32) for key, array in arrays.items()}
            outputs = runner.infer(opened, chunk.get(None, chunk), **options)
            outputs = list(outputs) if isinstance(outputs, (list, tuple)) else [outputs]
            for index, output in enumerate(outputs):
                rows = np.ascontiguousarray(output, np.float32)
                with open(f"{name}.{index}.npy", "ab" if start else "wb") as file:
                    if not start:  # an output without a row for each sample gets a shape that shows it
                        first = count if len(rows) == min(step, count) else 0
                        header = {"descr": "<f4", "fortran_order": False, "shape": (first, *rows.shape[1:])}
                        np.lib.format.write_array_header_1_0(file, header)  # type: ignore[no-untyped-call, unused-ignore]
                    file.write(rows.data)
            written = len(outputs)
            chunk = outputs = output = rows = None  # type: ignore[assignment, unused-ignore]
            for array in arrays.values():
                drop_read_pages(array)
    return written


def drop_read_pages(array: Any) -> None:
    """Free the pages of a mapped file, which otherwise stay in memory once they were read."""
    while hasattr(array, "base"):
        array = array.base
    if isinstance(array, mmap.mmap):
        array.madvise(mmap.MADV_DONTNEED)


def compile_hef(sdk: Any, request: dict[str, Any]) -> dict[str, Any]:
    with compiler_call():
        runner = sdk.ClientRunner(har="optimized.har")
        runner.load_model_script(os.path.abspath("model.alls"))
        hef = runner.compile()
        if not isinstance(hef, (bytes, bytearray)) or not hef:
            raise ValueError("compile() returned no HEF")
    with open("model.hef", "wb") as file:
        file.write(hef)
    reply: dict[str, Any] = {}
    # The profiler is known to crash on good HEFs, so the reply is safe on disk before it runs.
    write_reply(reply)
    with optional("its allocation script"):
        runner.save_autogen_allocation_script("model.auto.alls")
    with optional("a profile"):
        details = runner.profile()["stats"]["performance_details"][0]
        reply = {"fps": positive(details.get("fps")), "contexts": positive(details.get("number_of_contexts"))}
    return reply


def positive(value: Any) -> float | None:
    try:
        return float(value) if 0 < float(value) < math.inf else None
    except (TypeError, ValueError):
        return None


def write_reply(reply: dict[str, Any]) -> None:
    with open("reply.partial", "w") as file:
        json.dump({**reply, "notes": notes}, file)
    os.replace("reply.partial", REPLY)


def activate(is_private: bool) -> None:
    """As if this Python's environment were active. Parallel stages race on the log in a shared one."""
    root = Path(sys.executable).parent.parent
    os.environ["PATH"] = os.pathsep.join([str(root / "bin"), os.environ.get("PATH", os.defpath)])
    if not os.environ.get("USER"):
        os.environ["USER"] = "autotune"
        with suppress(KeyError, OSError):
            os.environ["USER"] = getpass.getuser()
    if is_private:
        private = Path(PRIVATE_ENVIRONMENT).absolute()
        (private / ETC).mkdir(parents=True, exist_ok=True)
        for marker in (*Path(os.path.expanduser("~/.hailo"), ETC).glob("*"), *(root / ETC).glob("*")):
            with suppress(OSError):  # without its first-run marker, the DFC checks the machine again
                shutil.copyfile(marker, private / ETC / marker.name)
        os.environ.update(VIRTUAL_ENV=str(private), CONDA_PREFIX=str(private))
    elif (root / "pyvenv.cfg").exists():
        os.environ["VIRTUAL_ENV"] = str(root)


def exit_code_of(own_error: Exception) -> int:
    return EXIT_NO_SPACE if getattr(own_error, "errno", None) in NO_SPACE else EXIT_BUG


def main() -> int:
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(os.path.abspath(__file__))]
    stages = {
        "version": version,
        "parse": parse,
        "optimize": optimize,
        "emulate": emulate,
        "analyze": analyze,
        "compile": compile_hef,
    }
    try:
        with open(REQUEST) as file:
            request = json.load(file)
        activate("private" in sys.argv)
        with compiler_call():
            import hailo_sdk_client  # before anything can import TensorFlow, as Hailo requires
        wanted, found = request.get("compiler_version"), str(hailo_sdk_client.__version__)
        if wanted in (None, found):
            write_reply(stages[request["stage"]](hailo_sdk_client, request))
        else:
            changed = f"The DFC has changed from {wanted} to {found}, and their results must not be mixed."
            write_reply({"refusal": f"{changed} Install {wanted} again, or start a new study."})
    except CompilerFailed as failure:
        cause = failure.__cause__ or failure
        traceback.print_exception(type(cause), cause, cause.__traceback__)
        return EXIT_NO_SPACE if getattr(cause, "errno", None) in NO_SPACE else EXIT_COMPILER_FAILED
    except Exception as error:
        traceback.print_exc()
        return exit_code_of(error)
    return 0


if __name__ == "__main__":
    code = main()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # a thread left by the compiler must not hold a finished stage until its timeout
