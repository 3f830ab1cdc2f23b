"""Running HEFs on a Hailo chip, with HailoRT 4.18 to 5.x.

This file runs on the device. It needs Python 3.8, numpy and hailo_platform, and nothing of autotune.

    with Chip() as chip:
        network = chip.load("model.hef")
        for outputs in network.run({name: array} for array in arrays):
            ...
"""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

FRAMES_IN_FLIGHT = 8
_TIMEOUT_MS = 10_000
T = TypeVar("T")


class ChipError(Exception):
    """The chip cannot be used, or did not run a frame."""


class NoBinding(ChipError):
    """This Python has no usable hailo_platform."""


class ChipStream(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of one frame. Behind NMS: classes, 5, boxes for each class
    bits: int | None  # on the chip. None behind NMS
    step: float | None  # the largest quantization step. None behind NMS
    is_nms: bool
    nodes: tuple[str, ...]  # the ONNX nodes that it was made from, where the HEF says


class Quantized(np.ndarray):  # type: ignore[type-arg, unused-ignore]
    """Whole numbers from the chip. A selection keeps its scale, so only those used are converted."""

    scale, zero = 1.0, 0.0

    def __array_finalize__(self, source: Any) -> None:
        self.scale, self.zero = getattr(source, "scale", 1.0), getattr(source, "zero", 0.0)


def real(array: NDArray[Any]) -> NDArray[Any]:
    if not isinstance(array, Quantized):
        return array
    values = np.asarray(array).astype(np.float32)
    values -= array.zero
    values *= array.scale
    return values


def overlapped(items: Iterable[T], depth: int) -> Generator[T, None, None]:
    """Compute up to `depth` items ahead, in another thread."""
    results: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room, stopped = threading.Semaphore(depth), threading.Event()

    def work(source: Iterator[T]) -> None:
        try:
            while room.acquire() and not stopped.is_set():
                results.put((next(source), None))
        except BaseException as error:
            results.put((None, error))

    threading.Thread(target=work, args=[iter(items)], daemon=True).start()
    try:
        while not isinstance((result := results.get())[1], StopIteration):
            if result[1]:
                raise result[1]
            yield result[0]
            room.release()
    finally:
        stopped.set()
        room.release()


class Chip:
    """One Hailo device. It can hold several HEFs, and HailoRT switches between them."""

    def __init__(self) -> None:
        try:
            import hailo_platform
        except ImportError as error:
            raise NoBinding(f"hailo_platform cannot be imported: {error}") from error
        if not hasattr(hailo_platform.VDevice, "create_infer_model"):
            raise NoBinding("hailo_platform is older than 4.18")
        self._hailo, self._open = hailo_platform, ExitStack()
        with _hailo_errors(hailo_platform):
            params = hailo_platform.VDevice.create_params()
            params.scheduling_algorithm = hailo_platform.HailoSchedulingAlgorithm.ROUND_ROBIN
            params.group_id = "SHARED"  # so that one program can open several models
            self._device = self._open.enter_context(hailo_platform.VDevice(params))

    def load(
        self,
        hef: str | os.PathLike[str],
        *,
        pixels: bool = False,
        integers: bool = False,
        batch_size: int = 1,
    ) -> ChipNetwork:
        """Open a HEF. With `pixels`, the inputs are whole numbers from 0 to 255, which are faster to send.

        With `integers`, the outputs stay as the chip gives them, as `Quantized` arrays.
        """
        path = os.fspath(hef)
        with _hailo_errors(self._hailo):
            model = self._device.create_infer_model(path)
            model.set_batch_size(batch_size)
            network = ChipNetwork(self._hailo, model, self._hailo.HEF(path), self._open, pixels, integers)
        network.depth = max(FRAMES_IN_FLIGHT, 2 * batch_size)
        return network

    def close(self) -> None:
        """Wait for the frames in flight, close the HEFs and release the device, in that order."""
        self._open.close()

    def __enter__(self) -> Chip:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Frame(NamedTuple):
    job: Any
    outputs: dict[str, NDArray[np.float32]]
    errors: list[object]
    held: object  # HailoRT reads the inputs until the job ends


class ChipNetwork:
    """A HEF that `Chip.load` has opened. `inputs` and `outputs` are in the HEF's order."""

    def __init__(
        self, hailo: Any, model: Any, hef: Any, cleanup: ExitStack, pixels: bool, integers: bool
    ) -> None:
        self.inputs = [_describe_stream(hailo, hef, model.input(name)) for name in model.input_names]
        self.outputs = [_describe_stream(hailo, hef, model.output(name)) for name in model.output_names]
        self._hailo, self._model, self.depth = hailo, model, FRAMES_IN_FLIGHT
        self._input_types = {}
        for name in model.input_names:
            # HailoRT takes integers as already quantized.
            stream = model.input(name)
            as_is = all(abs(q.qp_scale - 1) < 1e-6 and q.qp_zp == 0 for q in stream.quant_infos)
            raw = pixels and as_is and stream.format.type == hailo.FormatType.UINT8
            self._input_types[name] = "uint8" if raw else "float32"
            stream.set_format_type(hailo.FormatType.UINT8 if raw else hailo.FormatType.FLOAT32)
        self._blanks: dict[str, NDArray[Any]] = {}  # an empty buffer for each output
        for each in self.outputs:
            stream = model.output(each.name)
            if integers and each.bits and len(stream.quant_infos) == 1:
                blank = np.empty(tuple(stream.shape), f"uint{each.bits}").view(Quantized)
                blank.scale, blank.zero = float(each.step or 1), float(stream.quant_infos[0].qp_zp)
                self._blanks[each.name] = blank
            else:
                stream.set_format_type(hailo.FormatType.FLOAT32)
                self._blanks[each.name] = np.empty(tuple(stream.shape), np.float32)
        self._starting, self._is_closed = threading.Lock(), False
        self._configured = cleanup.enter_context(model.configure())
        self._unfinished: dict[int, _Frame] = {}
        cleanup.callback(self._drain)

    def run(self, frames: Iterable[Mapping[str, NDArray[Any]]]) -> Iterator[dict[str, NDArray[np.float32]]]:
        """Yield the outputs of each frame by stream name, in order, while later frames are on the chip.

        A frame has an array for each input's name, with channels last and no batch axis. Behind NMS, the
        5 values are y_min, x_min, y_max, x_max and score, and unused places hold zeros.
        Another thread reads the frames. Their arrays must not change until their outputs are yielded.
        """
        with _hailo_errors(self._hailo), closing(overlapped(map(self._start, frames), self.depth)) as started:
            yield from map(self._finish, started)

    def _start(self, frame: Mapping[str, NDArray[Any]]) -> _Frame:
        inputs = {}
        for stream in self.inputs:
            array = frame[stream.name]
            # HailoRT checks only the number of bytes, so channels first would give nonsense.
            if [side for side in array.shape if side != 1] != [side for side in stream.shape if side != 1]:
                raise ChipError(f"{stream.name} takes the shape {stream.shape}, not {array.shape}")
            sent = np.require(array, self._input_types[stream.name], ["C_CONTIGUOUS", "WRITEABLE"])
            inputs[stream.name] = sent.reshape(stream.shape)
        outputs = {name: np.empty_like(blank) for name, blank in self._blanks.items()}
        errors: list[object] = []

        def done(completion_info: Any) -> None:  # a Hailo-8 reports a failed transfer only here
            if completion_info.exception is not None:
                errors.append(completion_info.exception)

        with self._starting:
            if self._is_closed:
                raise ChipError("The model is closed")
            buffers = {name: np.asarray(each) for name, each in outputs.items()}
            bindings = self._configured.create_bindings(input_buffers=inputs, output_buffers=buffers)
            self._configured.wait_for_async_ready(timeout_ms=_TIMEOUT_MS)
            started = _Frame(
                self._configured.run_async([bindings], done), outputs, errors, (bindings, inputs)
            )
            self._unfinished[id(started)] = started
        return started

    def _finish(self, frame: _Frame) -> dict[str, NDArray[np.float32]]:
        frame.job.wait(_TIMEOUT_MS)
        del self._unfinished[id(frame)]
        if frame.errors:
            raise ChipError(f"Encountered error during inference: {frame.errors[0]}")
        return {
            name: _unpack_nms(frame.outputs[name], shape) if is_nms else frame.outputs[name]
            for name, shape, _, _, is_nms, _ in self.outputs
        }

    def _drain(self) -> None:
        with self._starting:
            self._is_closed = True
        with suppress(self._hailo.HailoRTException):  # after one timeout, the rest would time out too
            for frame in self._unfinished.values():
                frame.job.wait(_TIMEOUT_MS)


@contextmanager
def _hailo_errors(hailo: Any) -> Iterator[None]:
    try:
        yield
    except hailo.HailoRTException as error:
        status = next(iter(getattr(error.__cause__, "args", ())), None)
        raise ChipError(f"{error}" + (f" [HAILO_STATUS({status})]" if status else "")) from error


def _describe_stream(hailo: Any, hef: Any, stream: Any) -> ChipStream:
    if stream.is_nms:
        [nms] = [info.nms_shape for info in hef.get_output_vstream_infos() if info.name == stream.name]
        shape = (nms.number_of_classes, 5, nms.max_bboxes_per_class)
        return ChipStream(stream.name, shape, None, None, True, ())
    try:
        nodes = tuple(hef.get_original_names_from_vstream_name(stream.name))
    except hailo.HailoRTException:
        nodes = ()
    bits = 16 if stream.format.type == hailo.FormatType.UINT16 else 8
    step = max((float(q.qp_scale) for q in stream.quant_infos), default=None)
    return ChipStream(stream.name, tuple(map(int, stream.shape)), bits, step, False, nodes)


def _unpack_nms(packed: NDArray[np.float32], shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Each class has a count and then that many rows, with no padding. What follows the last is junk."""
    boxes, flat, at = np.zeros(shape, np.float32), packed.ravel(), 0
    for number in range(shape[0]):
        if not 0 <= (stated := flat.item(at)) <= shape[2]:
            raise ChipError(f"The NMS output counts {stated} boxes in a class that holds {shape[2]}")
        if count := int(stated):
            boxes[number, :, :count] = flat[at + 1 : at + 1 + 5 * count].reshape(count, 5).T
        at += 1 + 5 * count
    return boxes
