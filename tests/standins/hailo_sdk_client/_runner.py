"""`ClientRunner`: only the documented methods, guarded by state."""

import contextlib
import copy
import os
import time

from . import (
    _allocator,
    _emulator,
    _faults,
    _har,
    _host,
    _modifications,
    _network,
    _quantizer,
    _script,
    _tflite_parser,
)
from ._errors import InvalidStateException
from .exposed_definitions import CalibrationDataType, InferenceContext, States
from .sdk_backend.sdk_backend_exceptions import BackendRuntimeException

_QUANTIZED = (States.QUANTIZED_MODEL, States.COMPILED_MODEL)
_MODIFIED = (States.FP_OPTIMIZED_MODEL, *_QUANTIZED)
_PARSED = (States.HAILO_MODEL, *_MODIFIED)


class _Context:
    def __init__(self, kind):
        self.kind, self.is_open = kind, True


class ClientRunner:
    def __init__(self, *, hw_arch=None, har=None):
        self._model = _har.Model(arch=hw_arch and _checked_arch(hw_arch))
        self._session = None
        self._reopened = False
        if har is not None:
            self.load_har(har)

    def __getattribute__(self, name):
        _host.refuse_if_missing(self, name)
        return super().__getattribute__(name)

    @property
    def state(self):
        return self._model.state

    @property
    def model_script(self):
        return self._model.script

    def translate_onnx_model(
        self,
        model,
        net_name,
        *,
        start_node_names=None,
        end_node_names=None,
        net_input_shapes=None,
        augmented_path=None,
        disable_shape_inference=False,
        disable_rt_metadata_extraction=False,
        net_input_format=None,
    ):
        from . import _onnx_parser  # importing onnx is slow, and only parsing needs it

        name = self._begin_translation("ONNX", model, net_name)
        try:
            cut = _onnx_parser.Cut(model, start_node_names, end_node_names, net_input_shapes)
        except Exception:
            with self._call("translate", size=None, end_nodes=list(end_node_names or ())):
                raise
        tensor, shape = next(iter(cut.inputs.items()))
        size = _size(shape[1:3] if cut.channels_last(tensor) else shape[2:])
        end_nodes = list(dict.fromkeys(cut.end_names))
        with self._call("translate", size=size, end_nodes=end_nodes) as facts:
            self._endure("parse", facts, name)
            hn, graph, origin = _onnx_parser.translate(cut, name)
            return self._end_translation("ONNX", hn, graph, {**origin, "size": size, "end_nodes": end_nodes})

    def translate_tf_model(
        self, path, net_name, *, start_node_names=None, end_node_names=None, tensor_shapes=None
    ):
        name = self._begin_translation("Tensorflow", path, net_name)
        hn, origin = _tflite_parser.translate(path, name, start_node_names, end_node_names, tensor_shapes)
        origin["size"] = _size(_network.shape_of(hn, f"{name}/input_layer1")[1:3])
        with self._call("translate", size=origin["size"], end_nodes=origin["end_nodes"]) as facts:
            self._endure("parse", facts, name)
            return self._end_translation("Tensorflow", hn, b"", origin)

    def save_har(self, path):
        self._require("save_har", *_PARSED)
        _har.save(self._model, path)
        _host.log(f"Saved HAR to: {os.path.abspath(path)}")

    def load_har(self, path):
        self._require("load_har", States.UNINITIALIZED)
        model = _har.load(path)
        model.arch = _checked_arch(self._model.arch or model.arch)
        self._model, self._reopened = model, model.state in _QUANTIZED

    def load_model_script(self, script, *, append=False):
        self._require("load_model_script", *_PARSED)
        model = self._model
        if append and self._reopened:
            raise InvalidStateException("Cannot append to the model script of a reopened quantized HAR")
        text, folder, source = script, None, "string"
        if isinstance(script, os.PathLike) or os.path.isfile(script):
            with open(script) as file:
                text, folder, source = file.read(), os.path.dirname(os.path.abspath(script)), script
        _host.log(f"Loading model script commands to {model.hn['name']} from {source}")
        for statement in _script.read(text):
            if statement.command == "nms_postprocess":
                _script.nms_file(statement, folder)
        if append:
            text, folder = f"{model.script}\n{text}", folder or model.script_folder
        model.script, model.script_folder, self._reopened = text, folder, False

    def optimize_full_precision(self, *, calib_data=None):
        self._require("optimize_full_precision", States.HAILO_MODEL)
        model = self._model
        model.hn, model.modifications = _modifications.apply(model, _script.read(model.script))
        model.state = States.FP_OPTIMIZED_MODEL

    def optimize(self, calib_data, *, data_type=CalibrationDataType.auto, work_dir=None):
        self._require("optimize", States.HAILO_MODEL, States.FP_OPTIMIZED_MODEL)
        model = self._model
        with self._call("optimize", **_describe_calibration(calib_data)) as facts:
            statements = _script.read(model.script)
            model.hn, model.modifications = _modifications.apply(model, statements)
            model.state = States.FP_OPTIMIZED_MODEL
            _host.log("Starting Model Optimization")
            open("acceleras.log", "a").close()
            arrays = _emulator.by_input(model.hn, calib_data)
            weak = self._endure("optimize", facts)
            _quantizer.quantize(model, statements, arrays, weak, lambda step: self._endure(step, facts))
            model.state = States.QUANTIZED_MODEL
            _host.log("Model Optimization is done")

    def compile(self):
        model = self._model
        if model.state in (States.HAILO_MODEL, States.FP_OPTIMIZED_MODEL):
            raise BackendRuntimeException(
                "Model requires quantized weights in order to run on HW, but none were given. "
                "Did you forget to quantize?"
            )
        self._require("compile", States.QUANTIZED_MODEL)
        with contextlib.ExitStack() as stack:
            facts = stack.enter_context(
                self._call("compile", child_pid=stack.enter_context(_allocator.native_child()))
            )
            stack.enter_context(_allocator.environment_log())
            statements = _script.read(model.script)
            if _script.fingerprint(statements) not in ([], model.quantization["lines"]):
                raise InvalidStateException(
                    "The modification or optimization commands differ from those the model was quantized with"
                )
            allocator = _allocator.Allocator(model, statements)
            allocator.begin()
            self._endure("compile", facts, under_max=allocator.under_max)
            model.hef, model.allocation = allocator.finish()
            model.state = States.COMPILED_MODEL
            return model.hef

    def get_hn(self):
        return self.get_hn_dict()

    def get_hn_dict(self):
        self._require("get_hn_dict", *_PARSED)
        return copy.deepcopy(self._model.hn)

    def get_hn_model(self):
        return _network.HailoNN(self.get_hn_dict())

    @contextlib.contextmanager
    def infer_context(self, inference_context):
        if not isinstance(inference_context, InferenceContext):
            raise TypeError(f"Expected an InferenceContext, got {inference_context!r}")
        if inference_context is InferenceContext.SDK_HAILO_HW:
            raise BackendRuntimeException("HailoRT is not installed")
        states = {InferenceContext.SDK_NATIVE: _PARSED, InferenceContext.SDK_FP_OPTIMIZED: _MODIFIED}
        self._require(inference_context.name, *states.get(inference_context, _QUANTIZED))
        context = _Context(inference_context)
        try:
            yield context
        finally:
            context.is_open = False

    def infer(self, context, dataset, *, batch_size=8, data_count=None):
        if not (isinstance(context, _Context) and context.is_open):
            raise InvalidStateException("infer must be called inside infer_context")
        model = self._model
        with self._call("infer", context=context.kind.name) as facts:
            native = context.kind is InferenceContext.SDK_NATIVE
            arrays = _emulator.by_input(model.native_hn if native else model.hn, dataset)
            weak = self._endure("infer", facts)
            snr = model.quantization["snr"] if context.kind is InferenceContext.SDK_QUANTIZED else None
            if snr and weak:
                snr = _quantizer.weaken(model.hn, snr)
            if model.graph and self._session is None:
                self._session = _emulator.open_session(model.graph)
            arrays = {name: array[:data_count] for name, array in arrays.items()}
            return _emulator.run(model, self._session, arrays, None if native else model.modifications, snr)

    def analyze_noise(self, dataset, *, batch_size=1, data_count=None, analyze_mode="simple"):
        self._require("analyze_noise", *_QUANTIZED)
        with self._call("analyze_noise", analyze_mode=analyze_mode, data_count=data_count) as facts:
            _emulator.by_input(self._model.hn, dataset)
            _quantizer.analyze(self._model, lambda step: self._endure("analyze_noise", facts))
            self._model.quantization["advanced"] = analyze_mode == "advanced"

    def get_params_statistics(self):
        self._require("get_params_statistics", *_QUANTIZED)
        return _quantizer.statistics(self._model)

    def profile(self, *, should_use_logical_layers=True, hef_filename=None):
        self._require("profile", States.COMPILED_MODEL)
        model, hn = self._model, self._model.hn
        contexts, fps = model.allocation["contexts"], model.allocation["fps"]
        weights = _network.parameter_count(hn)
        operations = sum(
            2 * _network.weights_of(layer) * _area(layer["output_shapes"][0])
            for layer in hn["layers"].values()
        )
        figures = {"fps": fps, "latency": 3000 / fps, "input_bw": fps * 1e5, "output_bw": fps * 1e4}
        figures["ops_per_second"] = fps * operations
        if contexts > 1:
            figures = dict.fromkeys(figures, "N/A")
        details = {"model_name": hn["name"], "hw_arch": model.arch, "weights": weights}
        details["total_ops_per_frame"] = operations
        for side in ("input", "output"):
            details[f"{side}_shapes"] = [
                _network.shape_of(hn, x) for x in _network.of_type(hn, f"{side}_layer")
            ]
        parameters = {
            "compiler_version": _host.VERSION,
            "profiling_mode": "post_placement",
            "is_quantized": True,
        }
        stats = {"profiler_parameters": parameters, "model_details": details}
        stats["performance_details"] = [{"batch_size": 1, "number_of_contexts": contexts, **figures}]
        return {"stats": stats, "latency_data": {}}

    def save_autogen_allocation_script(self, path):
        self._require("save_autogen_allocation_script", States.COMPILED_MODEL)
        with open(path, "w") as file:
            file.write(self._model.allocation["script"])

    def _require(self, action, *states):
        if self._model.state not in states:
            raise InvalidStateException(f"{action} is not allowed in state {self._model.state.value}")

    def _begin_translation(self, framework, path, net_name):
        self._require("translation", States.UNINITIALIZED)
        if not isinstance(path, str):
            raise TypeError(f"The model must be a path string, not {type(path).__name__}")
        if self._model.arch is None:
            raise ValueError("hw_arch must be given to parse a model")
        name = "net_" * net_name[:1].isdigit() + net_name.replace(".", "_")
        _host.log(f"Translation started on {framework} model {name}")
        return name

    def _end_translation(self, framework, hn, graph, origin):
        model = self._model
        model.hn, model.native_hn, model.graph, model.origin = hn, copy.deepcopy(hn), graph, origin
        model.state = States.HAILO_MODEL
        pairs = zip(origin["start_nodes"], _network.of_type(hn, "input_layer"))
        starts = ", ".join(f"'{node}': '{layer}'" for node, layer in pairs)
        _host.log(f"Start nodes mapped from original model: {starts}.")
        _host.log(f"End nodes mapped from original model: {', '.join(map(repr, origin['end_nodes']))}.")
        _host.log(f"Translation completed on {framework} model {hn['name']} (completion time: 00:00:00.50)")
        return copy.deepcopy(hn), {}

    @contextlib.contextmanager
    def _call(self, call, **extra):
        model = self._model
        facts = {"call": call, "size": model.origin.get("size"), "end_nodes": model.origin.get("end_nodes")}
        facts.update(script=model.script, arch=model.arch, cwd=os.getcwd())
        facts.update(cuda_visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"), **extra)
        facts.update(etc=str(_host.ACTIVE_ETC), first_run=_host.IS_FIRST_RUN)
        facts.update(omp_num_threads=os.environ.get("OMP_NUM_THREADS"))
        _host.record(event="start", **facts)
        try:
            yield facts
        except BaseException as error:
            _host.record(event="end", error=type(error).__name__, **facts)
            raise
        _host.record(event="end", error=None, **facts)

    def _endure(self, stage, facts, net=None, under_max=False):
        """Take the stage's time and suffer its faults. Return whether an output is to be weak."""
        time.sleep(_host.SETTINGS.get("seconds", {}).get(stage, 0))
        hn = self._model.native_hn
        layer = _network.heads(hn)[-1].split("/")[-1] if hn else "conv1"
        if stage in ("optimize", "infer") and _host.has_gpu() and _host.SETTINGS.get("gpu") == "no_cudnn":
            _faults.strike("gpu_unusable", hn["name"], layer, [])
        weak = False
        for kind in _faults.due(stage, facts):
            if kind != "weak_output":
                _faults.strike(kind, net or hn["name"], layer, facts["end_nodes"], under_max)
            weak = True
        return weak


def _checked_arch(arch):
    choices = _host.architectures()
    if arch not in choices:
        raise ValueError(f"hw_arch: invalid choice: {arch!r} (choose from {', '.join(map(repr, choices))})")
    return arch


def _size(sides):
    return "{}x{}".format(*[1, 1, *sides][-2:])


def _area(shape):
    return shape[1] * shape[2] if len(shape) == 4 else 1


def _describe_calibration(data):
    array = next(iter(data.values()), None) if isinstance(data, dict) else data
    if not getattr(array, "size", 0):
        return {}
    return {
        "calibration_shape": list(array.shape),
        "calibration_dtype": str(array.dtype),
        "calibration_min": float(array.min()),
        "calibration_max": float(array.max()),
    }
