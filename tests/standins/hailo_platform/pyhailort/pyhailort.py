"""The documented classes only. Where the real binding may crash or give nonsense, so does this one."""

import contextlib
import enum
import fcntl
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from .._silicon import Network, hailortcli

_FOLDER = Path(sys.prefix).parent  # the StandinDevice's
_DEVICE = hailortcli.Call(str(_FOLDER), ["hailo_platform"])
VERSION = tuple(map(int, _DEVICE.settings["version"].split(".")))
_QUEUE = 4

FormatType = enum.Enum("FormatType", "AUTO UINT8 UINT16 FLOAT32")
_NMS_ORDER = "HAILO_NMS_BY_CLASS" if VERSION >= (4, 20) else "HAILO_NMS"
FormatOrder = enum.Enum("FormatOrder", f"NHWC NC {_NMS_ORDER}")
HailoSchedulingAlgorithm = enum.Enum("HailoSchedulingAlgorithm", "NONE ROUND_ROBIN")
HailoStreamInterface = enum.Enum("HailoStreamInterface", "PCIe")


class HailoRTException(Exception):
    pass


class HailoRTTimeout(HailoRTException):
    pass


class HailoRTInvalidOperationException(HailoRTException):
    pass


class HailoRTInvalidHEFException(HailoRTException):
    pass


class _Status(Exception):
    pass


def _fail(code, name, reason=None):
    """The reason goes only to stderr."""
    if reason:
        print(f"[HailoRT] [error] CHECK failed - {reason}", file=sys.stderr)
    kind = {4: HailoRTTimeout, 6: HailoRTInvalidOperationException, 26: HailoRTInvalidHEFException}.get(code)
    text = name.capitalize() if kind else f"libhailort failed with error: {code} (HAILO_{name})"
    raise (kind or HailoRTException)(text) from _Status(str(code))


@contextlib.contextmanager
def _as_hailortcli_would():
    try:
        yield
    except SystemExit as stop:
        names = {code: name for _, name, code in hailortcli.ERRORS.values()}
        _fail(stop.code, names[stop.code])


def _crash(reason):
    print(f"Segmentation fault ({reason})", file=sys.stderr, flush=True)
    os._exit(139)


class HEF:
    def __init__(self, source):
        if not isinstance(source, (str, bytes)):
            raise TypeError(f"Expected a str or bytes, got {type(source).__name__}")
        if isinstance(source, str) and not os.path.isfile(source):
            _fail(13, "OPEN_FILE_FAILURE", f"Failed opening file, path: {source}")
        data = Path(source).read_bytes() if isinstance(source, str) else source
        with tempfile.NamedTemporaryFile() as file:
            file.write(data)
            file.flush()
            self._facts = hailortcli.read_hef(file.name)
        if "fault" in self._facts:
            with _as_hailortcli_would():
                _DEVICE.fail(self._facts["fault"])
        self._network = Network(data, _DEVICE.settings)

    def _streams(self):
        net = self._network
        last = [f"{net.name}/{net.nms['meta_arch']}_nms_postprocess"] if net.nms else net.heads
        return [_Stream(net, name) for name in net.inputs], [_Stream(net, name) for name in last]

    def get_input_vstream_infos(self):
        return [stream._info() for stream in self._streams()[0]]

    def get_output_vstream_infos(self):
        return [stream._info() for stream in self._streams()[1]]

    def get_original_names_from_vstream_name(self, name):
        if name not in self._network.layers:
            _fail(61, "NOT_FOUND")
        return list(self._network.layers[name]["original_names"])


class _Stream:
    def __init__(self, network, name):
        self.name, self.is_nms, self._frozen = name, name not in network.shapes, False
        if self.is_nms:
            self._nms = classes, most = network.nms["classes"], network.nms["max_proposals_per_class"]
            self.shape, self._scale, self._zero = [classes * (1 + 5 * most)], 1.0, 0.0
            self.format = SimpleNamespace(type=FormatType.FLOAT32, order=FormatOrder[_NMS_ORDER])
        else:
            self.shape, (self._scale, self._zero) = list(network.shapes[name]), network.scale_and_zero(name)
            order = FormatOrder.NC if len(self.shape) == 1 else FormatOrder.NHWC
            self.format = SimpleNamespace(type=FormatType[f"UINT{network.bits(name)}"], order=order)
        low, high = network.ranges.get(name, (0, 1))
        self.quant_infos = [
            SimpleNamespace(qp_scale=self._scale, qp_zp=self._zero, limvals_min=low, limvals_max=high)
        ]
        if network.exact and name in network.heads:  # a scale for each channel, so callers ask for floats
            self.quant_infos *= 2

    def set_format_type(self, type):
        if not self._frozen and type is not FormatType.AUTO:
            self.format.type = FormatType(type)

    def _info(self):
        info = SimpleNamespace(name=self.name, shape=tuple(self.shape), format=self.format)
        info.quant_info = self.quant_infos[0]
        if self.is_nms:
            info.shape = (self._nms[0], 5, self._nms[1])
            info.nms_shape = SimpleNamespace(
                number_of_classes=self._nms[0], max_bboxes_per_class=self._nms[1]
            )
        return info

    @property
    def _dtype(self):
        return np.dtype(self.format.type.name.lower())

    def _view(self, buffer, side):
        """Only the number of bytes is checked."""
        if not buffer.flags.writeable:
            raise ValueError("array is not writeable")
        if not buffer.flags.c_contiguous:
            if VERSION >= (4, 19):
                raise HailoRTException("Buffer must be C_CONTIGUOUS")
            buffer = buffer.ravel("K")
        expected = int(np.prod(self.shape)) * self._dtype.itemsize
        if buffer.nbytes != expected:
            reason = f"{side} buffer size {buffer.nbytes} is different than expected {expected}"
            _fail(6, "INVALID_OPERATION", reason)
        return buffer.reshape(-1).view(self._dtype).reshape(self.shape)

    def _real(self, sent):
        return sent if self._dtype.kind == "f" else (sent.astype(np.float32) - self._zero) * self._scale

    def _returned(self, real):
        if self.is_nms:
            rows = [[len(x), *x.ravel()] for x in _by_class(real)]
            packed = np.float32([value for row in rows for value in row])
            return np.concatenate([packed, np.full(self.shape[0] - len(packed), 0.77, np.float32)])  # junk
        if self._dtype.kind == "f":
            return real.astype(np.float32)
        return (
            np.round(real / self._scale + self._zero).clip(0, np.iinfo(self._dtype).max).astype(self._dtype)
        )


def _by_class(boxes):
    return [rows.T[rows[4] > 0] for rows in boxes]


_GROUPS = {}


class VDevice:
    @staticmethod
    def create_params():
        default = HailoSchedulingAlgorithm.ROUND_ROBIN if VERSION >= (5,) else HailoSchedulingAlgorithm.NONE
        return SimpleNamespace(scheduling_algorithm=default, device_ids=[], group_id="UNIQUE")

    def __init__(self, params=None, *, device_ids=None):
        params = params if params and not device_ids else self.create_params()
        self._scheduled = params.scheduling_algorithm is HailoSchedulingAlgorithm.ROUND_ROBIN
        self._configured, self._worker = 0, ThreadPoolExecutor(1)
        _DEVICE.note(args=_DEVICE.args, start=time.time(), folder=os.getcwd())
        Path("hailort.log").touch()
        # Within one process, the devices of a named group are one. The last to close releases the chip.
        own = _GROUPS.get(params.group_id) if params.group_id != "UNIQUE" else None
        is_shared = own and not own.closed
        self._lock = os.fdopen(os.dup(own.fileno()), "a") if is_shared else (_FOLDER / "chip").open("a")
        _GROUPS[params.group_id] = self._lock
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            with _as_hailortcli_would():
                _DEVICE.fail("device_busy")

    def _admit(self, hef):
        _DEVICE.hef = hef._facts
        _DEVICE.note(size=hef._facts["size"], crc=hef._facts["crc"])
        fault = _DEVICE.planned_fault()
        with _as_hailortcli_would():
            if fault in hailortcli.ERRORS:
                _DEVICE.fail(fault)
            _DEVICE.check_hef()
        time.sleep(600 if fault == "hang" else 0)
        return fault

    if VERSION >= (4, 18):

        def create_infer_model(self, hef_source, name=""):
            return _InferModel(self, HEF(hef_source))

    def configure(self, hef, configure_params_by_name=None):
        if _DEVICE.settings["arch"] == "hailo10h":
            _fail(7, "NOT_IMPLEMENTED")
        self._admit(hef)
        return [_NetworkGroup(self, hef)]

    def release(self):
        if self._configured:
            _crash("the device was released before its models")
        self._lock.close()
        _DEVICE.note(end=time.time(), code=0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.release()


def _named(streams, name):
    found = [stream for stream in streams if stream.name == name or (not name and len(streams) == 1)]
    return found[0] if found else _fail(61, "NOT_FOUND")


class _InferModel:
    def __init__(self, device, hef):
        self._device, self.hef = device, hef
        self.inputs, self.outputs = hef._streams()
        self.input_names, self.output_names = ([x.name for x in side] for side in (self.inputs, self.outputs))

    def input(self, name=""):
        return _named(self.inputs, name)

    def output(self, name=""):
        return _named(self.outputs, name)

    def set_batch_size(self, batch_size):
        assert isinstance(batch_size, int)

    def configure(self):
        for stream in self.inputs + self.outputs:
            stream._frozen = True
        return _Configured(self, self._device._admit(self.hef))


class _Job:
    def __init__(self):
        self._asked, self._future = threading.Event(), None

    def wait(self, timeout_ms):
        self._asked.set()
        self._future.result()


class _Configured:
    """A frame is read and answered late, so a buffer that is reused or read too early gives nonsense."""

    def __init__(self, model, fault):
        self._model, self._fault, self._jobs, self._frames, self._most = model, fault, [], 0, 0
        self._active = model._device._scheduled
        model._device._configured += 1

    def activate(self):
        self._active = True

    def create_bindings(self, input_buffers=None, output_buffers=None):
        return SimpleNamespace(_inputs=dict(input_buffers or {}), _outputs=dict(output_buffers or {}))

    def _running(self):
        self._jobs = [job for job in self._jobs if not job._future.done()]
        return self._jobs

    def wait_for_async_ready(self, timeout_ms=1000, frames_count=1):
        while len(self._running()) + frames_count > _QUEUE:
            self._jobs[0].wait(timeout_ms)

    def run_async(self, bindings, callback=None):
        model = self._model
        if not isinstance(bindings, list):
            raise TypeError("bindings must be a list")
        if not self._active:
            _fail(72, "STREAM_NOT_ACTIVATED")
        if len(self._running()) >= _QUEUE:
            _fail(82, "QUEUE_IS_FULL")
        frames = []
        for each in bindings:
            if (set(each._inputs), set(each._outputs)) != (set(model.input_names), set(model.output_names)):
                _fail(6, "INVALID_OPERATION", "Every input and output needs a buffer")
            sent = [stream._view(each._inputs[stream.name], "Input") for stream in model.inputs]
            frames.append((sent, [x._view(each._outputs[x.name], "Output") for x in model.outputs]))
        job = _Job()
        job._future = model._device._worker.submit(self._work, job, frames, callback)
        self._jobs.append(job)
        self._frames, self._most = self._frames + len(frames), max(self._most, len(self._jobs))
        return job

    def _work(self, job, frames, callback):
        job._asked.wait(0.02)
        model, failed = self._model, self._fault == "inference_failed"
        for sent, buffers in [] if failed else frames:
            results = model.hef._network.run([stream._real(x) for stream, x in zip(model.inputs, sent)])
            for stream, buffer, result in zip(model.outputs, buffers, results):
                buffer[...] = stream._returned(result)
        if callback:
            error = HailoRTException("libhailort failed with error: 8 (HAILO_INTERNAL_FAILURE)")
            callback(completion_info=SimpleNamespace(exception=error if failed else None))

    def run(self, bindings, timeout):
        self.run_async(bindings).wait(timeout)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._running():
            _crash("a model was closed with frames in flight")
        self._model._device._configured -= 1
        _DEVICE.note(frames=self._frames, in_flight=self._most)


class ConfigureParams:
    @staticmethod
    def create_from_hef(hef, interface):
        return {hef._network.name: SimpleNamespace(batch_size=0)}


class InputVStreamParams:
    @staticmethod
    def make(configured_network, quantized=None, format_type=None):
        return format_type or FormatType.AUTO

    make_from_network_group = make


class OutputVStreamParams(InputVStreamParams):
    pass


class _NetworkGroup:
    def __init__(self, device, hef):
        self._hef, self._active = hef, device._scheduled

    def create_params(self):
        return SimpleNamespace()

    @contextlib.contextmanager
    def activate(self, network_group_params=None):
        self._active = True
        yield self
        self._active = False


class InferVStreams:
    def __init__(self, configured_net_group, input_vstreams_params, output_vstreams_params):
        self._group = configured_net_group
        self._inputs, self._outputs = configured_net_group._hef._streams()
        for streams, kind in ((self._inputs, input_vstreams_params), (self._outputs, output_vstreams_params)):
            for stream in streams:
                stream.set_format_type(kind)

    def infer(self, input_data):
        if not self._group._active:
            _fail(69, "NETWORK_GROUP_NOT_ACTIVATED")
        batches = input_data if isinstance(input_data, dict) else {self._inputs[0].name: input_data}
        results = {stream.name: [] for stream in reversed(self._outputs)}  # in no fixed order
        for frame in zip(*(batches[stream.name] for stream in self._inputs)):
            sent = [
                s._real(s._view(np.array(x, s._dtype, order="C"), "Input"))
                for s, x in zip(self._inputs, frame)
            ]
            for stream, real in zip(self._outputs, self._group._hef._network.run(sent)):
                results[stream.name].append(_by_class(real) if stream.is_nms else stream._returned(real))
        return {x: rows if self._outputs[0].is_nms else np.stack(rows) for x, rows in results.items()}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass
