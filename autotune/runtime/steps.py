"""The steps of a manifest's `pipeline`. Each adds its outputs to every sample's tensors, as a stream."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from autotune.errors import AutotuneError
from autotune.runtime.chip import Chip, ChipError, ChipStream, NoBinding, real
from autotune.runtime.inputs import InputSpec, before_conversion
from autotune.runtime.tasks.base import Array, Tensors, logits_of
from autotune.runtime.tasks.detection import NMS_OUTPUT

Entry = dict[str, Any]  # of the manifest
StepRunner = Callable[[Iterable[Tensors]], Iterator[Tensors]]
RAW = "raw:"  # before an input's name, for its values before normalization
_NUMPY_TYPES = {"float": "float32", "double": "float64"}


def entering(
    inputs: Sequence[InputSpec], arrays: Tensors, normalized: Container[str] | None = None
) -> Tensors:
    """One sample's tensors before the first step. Only those in `normalized` need the host's arithmetic."""
    tensors = {RAW + name: array[None] for name, array in arrays.items()}
    for spec in inputs:
        if normalized is None or spec.name in normalized:
            tensors[spec.name] = spec.for_model(arrays[spec.name])
    return tensors


def host_step(folder: Path, step: Entry) -> StepRunner:
    path = folder / step["onnx"]
    try:
        import onnxruntime
    except ImportError:
        raise AutotuneError(f"{path.name} needs onnxruntime. Run: pip install onnxruntime") from None
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's exceptions share no base class
        raise AutotuneError(
            f"Cannot load {path}: {_one_line(error)}. Copy the whole folder, or upgrade onnxruntime."
        ) from None
    types = {each.name: each.type[len("tensor(") : -1] for each in session.get_inputs()}

    def run(tensors: Tensors) -> Tensors:
        feed = {
            name: np.ascontiguousarray(real(tensors[name]), _NUMPY_TYPES.get(t, t))
            for name, t in types.items()
        }
        try:
            return tensors | dict(zip(step["outputs"], session.run(step["outputs"], feed), strict=True))
        except Exception as error:
            raise AutotuneError(f"{path.name} failed: {_one_line(error)}. Check the input.") from None

    return lambda samples: map(run, samples)


def chip_steps(
    folder: Path, steps: Sequence[Entry], preprocessing: Entry, held: ExitStack, batch_size: int
) -> list[ChipStep]:
    """Load every HEF on one chip, which stays open until `held` is closed."""
    for step in steps:
        if not step["hef"]:
            raise AutotuneError(
                "This is a preview's export, and has no HEF. Pass --cpu to run the float model."
            )
        if not (folder / step["hef"]).is_file():
            raise AutotuneError(f"{folder / step['hef']} is missing. Copy the whole folder.")
    if not steps:
        return []
    with _chip_errors():
        chip = held.enter_context(Chip())
        found = []
        for step in steps:
            pixels = all(each.get("raw_pixels") for each in step["inputs"])
            network = chip.load(folder / step["hef"], pixels=pixels, integers=True, batch_size=batch_size)
            found.append(ChipStep(network, step, preprocessing))
        return found


class LoadedHef(Protocol):
    """A HEF on this machine's chip, or on a device that autotune reaches."""

    inputs: list[ChipStream]
    outputs: list[ChipStream]
    depth: int  # the most frames that are on their way

    def run(self, frames: Iterable[Tensors]) -> Iterator[Tensors]: ...


class ChipStep:
    def __init__(self, network: LoadedHef, step: Entry, preprocessing: Entry) -> None:
        self.network, self._step, self._preprocessing = network, step, preprocessing
        # A resize or a conversion in the script changes the input's shape. The chip checks it for each frame.
        self._inputs = _paired(step["inputs"], self.network.inputs, check=len(step["inputs"]) > 1)
        self._outputs = [] if step["nms"] else _paired(step["outputs"], self.network.outputs, check=True)
        self._nms = [each.name for each in self.network.outputs if each.is_nms]
        streams = {each.name: each for each in self.network.outputs}
        self.output_streams = {each["tensor"]: streams[name] for each, name in self._outputs}
        if self._nms:
            self.output_streams[NMS_OUTPUT] = streams[self._nms[0]]
        if len(self._nms) != step["nms"]:
            raise AutotuneError(f"{step['hef']} and manifest.json disagree about NMS. Export them again.")

    def __call__(self, samples: Iterable[Tensors]) -> Iterator[Tensors]:
        """Add the outputs to each sample's tensors. They may be `Quantized`."""
        for tensors in self._answered(samples):
            for stream, _ in self._outputs:
                if activation := stream.get("activation"):
                    tensors[stream["tensor"]] = logits_of(real(tensors[stream["tensor"]]), activation)
            yield tensors

    def raw_outputs(self, samples: Iterable[Tensors]) -> Iterator[Tensors]:
        """The same in float, and with any activation that the script added."""
        return ({name: real(array) for name, array in each.items()} for each in self._answered(samples))

    def _answered(self, samples: Iterable[Tensors]) -> Iterator[Tensors]:
        waiting: deque[Tensors] = deque()

        def frames() -> Iterator[Tensors]:
            for tensors in samples:
                waiting.append(tensors)
                for repeat in range(self._step["repeats"]):
                    yield {name: self._for_chip(tensors, each, repeat) for each, name in self._inputs}

        results = []
        with _chip_errors():
            for result in self.network.run(frames()):
                results.append(result)
                if len(results) == self._step["repeats"]:
                    yield waiting.popleft() | self._from_chip(results)
                    results = []

    def _for_chip(self, tensors: Tensors, stream: Entry, repeat: int) -> Array:
        name, preprocessing = stream["tensor"], self._preprocessing
        if stream.get("raw_pixels"):
            array = tensors[RAW + name][repeat]
        else:
            array = real(tensors[name]).reshape(-1, *stream["shape"][1:])[repeat].transpose(stream["axes"])
        if name == preprocessing["inputs"][0]["name"]:
            return before_conversion(array, preprocessing["conversions"], preprocessing["outer_size"])
        return np.asarray(array)

    def _from_chip(self, results: list[Tensors]) -> Tensors:
        tensors = {NMS_OUTPUT: results[0][self._nms[0]]} if self._nms else {}
        for stream, name in self._outputs:
            sides, back = _sides_on_chip(stream), np.argsort(stream["axes"])
            slices = [each[name].reshape(sides).transpose(back) for each in results]
            tensors[stream["tensor"]] = (
                slices[0][None] if len(slices) == 1 else np.stack([*map(real, slices)])
            )
        return tensors


def _sides_on_chip(stream: Entry) -> list[int]:
    return [stream["shape"][1 + axis] for axis in stream["axes"]]


def _paired(
    wanted: Sequence[Entry], streams: Sequence[ChipStream], *, check: bool
) -> list[tuple[Entry, str]]:
    """Find each tensor's stream: by name, else by its ONNX node, else as the only one left of its shape."""
    pairs: list[tuple[Entry, str]] = []
    for entry in sorted(wanted, key=lambda entry: all(entry["stream"] != each.name for each in streams)):
        taken = [name for _, name in pairs]
        free = [each for each in streams if each.name not in taken and (not check or _fits(entry, each))]
        found = (
            [each for each in free if each.name == entry["stream"]]
            or [each for each in free if entry.get("node") in each.nodes]
            or free
        )
        if len(found) != 1:
            listed = ", ".join(f"{each.name} {each.shape}" for each in streams)
            raise AutotuneError(
                f"Cannot tell which stream is {entry['tensor']} {tuple(_sides_on_chip(entry))}. The HEF has "
                f"{listed}. Use the export's own HEF, or set this tensor's `stream` in manifest.json."
            )
        pairs.append((entry, found[0].name))
    return pairs


def _fits(entry: Entry, stream: ChipStream) -> bool:
    ours, theirs = ([side for side in sides if side > 1] for sides in (_sides_on_chip(entry), stream.shape))
    return ours == theirs if len(ours) == len(theirs) else math.prod(ours) == math.prod(theirs)


@contextmanager
def _chip_errors() -> Iterator[None]:
    try:
        yield
    except NoBinding as error:
        raise AutotuneError(
            f"{_one_line(error)}. Install HailoRT's Python package. On a Raspberry Pi it comes with "
            "hailo-all, for /usr/bin/python3. Without a chip, pass --cpu."
        ) from None
    except ChipError as error:
        raise AutotuneError(
            f"The chip failed: {_one_line(error)}. Check that `hailortcli fw-control identify` shows the "
            "chip that the HEF is for, and that no other program is using it."
        ) from None


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:400].rstrip(".")
