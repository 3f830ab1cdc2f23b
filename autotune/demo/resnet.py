"""The demo's inputs: a trained ResNet-18 as ONNX, built without torch, and freely licensed photos."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from autotune.errors import AutotuneError
from autotune.model.runtime import Array

MODEL = "timm/resnet18.a1_in1k"
# From scikit-image, which lists each as public domain or CC0.
_PHOTOS = (
    "astronaut.png",
    "rocket.jpg",
    "coffee.png",
    "chelsea.png",
    "camera.png",
    "hubble_deep_field.jpg",
    "retina.jpg",
    "brick.png",
)
_CROPS_EACH = 16
_SEARCH = """\
model: resnet18.onnx
arch: {arch}
calibration:
  data: photos
  mean: [123.675, 116.28, 103.53]
  std: [58.395, 57.12, 57.375]
  fit: crop
space:
  resolution: [native, 192x192, 160x160, 128x128]
goal:
  min_accuracy_kept: 0.8    # lower than the default, so that smaller resolutions can meet the goal
budget:
  trials: {trials}
"""


def write_demo(folder: Path, arch: str, trials: int) -> Path:
    """Returns the search file."""
    skimage = find_spec("skimage")
    if not (skimage and skimage.origin and find_spec("huggingface_hub") and find_spec("safetensors")):
        raise AutotuneError(
            'The demo needs a few more packages. In the autotune checkout, run: pip install ".[demo]"'
        )
    network = _ResNet18(_download_weights()).model()
    (folder / "photos").mkdir(parents=True, exist_ok=True)
    onnx.save(network, folder / "resnet18.onnx")
    _write_crops(Path(skimage.origin).with_name("data"), folder / "photos")
    (folder / "search.yaml").write_text(_SEARCH.format(arch=arch, trials=trials))
    return folder / "search.yaml"


def _download_weights() -> dict[str, Array]:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    try:
        return dict(load_file(hf_hub_download(MODEL, "model.safetensors")))
    except Exception as error:  # the hub's client raises many types for a network fault
        reason = str(error).partition("\n")[0][:200]
        raise AutotuneError(
            f"{MODEL} could not be fetched from Hugging Face ({reason}). Check the network."
        ) from None


def _write_crops(source: Path, folder: Path) -> None:
    random = np.random.default_rng(0)
    for name in _PHOTOS:
        with Image.open(source / name) as photo:
            for index in range(_CROPS_EACH):
                side = int(min(photo.size) * random.uniform(0.5, 1))
                left, top = (int(random.integers(extent - side + 1)) for extent in photo.size)
                crop = photo.convert("RGB").crop((left, top, left + side, top + side)).resize((256, 256))
                crop.save(folder / f"{Path(name).stem}-{index}.jpg", quality=92)


class _ResNet18:
    def __init__(self, weights: Mapping[str, Array]) -> None:
        self._weights = weights
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []

    def _op(self, op: str, name: str, *inputs: str | Array, **attributes: Any) -> str:
        names = [
            source if isinstance(source, str) else f"{name}.{index}" for index, source in enumerate(inputs)
        ]
        self._constants += [
            numpy_helper.from_array(value, key)
            for key, value in zip(names, inputs, strict=True)
            if not isinstance(value, str)
        ]
        self._nodes.append(helper.make_node(op, names, [f"{name}.out"], name, **attributes))
        return f"{name}.out"

    def _conv(self, source: str, conv: str, norm: str, stride: int) -> str:
        """With its batch norm folded in."""
        weights, kernel = self._weights, self._weights[f"{conv}.weight"]
        scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + np.float32(1e-5))
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
        geometry = {
            "kernel_shape": kernel.shape[2:],
            "strides": [stride] * 2,
            "pads": [kernel.shape[2] // 2] * 4,
        }
        return self._op(
            "Conv",
            conv,
            source,
            kernel * scale[:, None, None, None],
            bias,
            dilations=[1, 1],
            group=1,
            **geometry,
        )

    def _block(self, source: str, name: str, stride: int) -> str:
        inner = self._op("Relu", f"{name}.relu1", self._conv(source, f"{name}.conv1", f"{name}.bn1", stride))
        inner = self._conv(inner, f"{name}.conv2", f"{name}.bn2", 1)
        if stride > 1:
            source = self._conv(source, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return self._op("Relu", f"{name}.relu2", self._op("Add", f"{name}.add", inner, source))

    def model(self) -> onnx.ModelProto:
        tensor = self._op("Relu", "relu1", self._conv("images", "conv1", "bn1", 2))
        tensor = self._op("MaxPool", "pool", tensor, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for layer in (1, 2, 3, 4):
            for block in (0, 1):
                tensor = self._block(tensor, f"layer{layer}.{block}", 2 if layer > 1 and block == 0 else 1)
        tensor = self._op("Flatten", "flatten", self._op("GlobalAveragePool", "average", tensor), axis=1)
        tensor = self._op(
            "Gemm", "fc", tensor, self._weights["fc.weight"], self._weights["fc.bias"], transB=1
        )
        ends = [
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
            for name, shape in (("images", [1, 3, 224, 224]), (tensor, [1, 1000]))
        ]
        graph = helper.make_graph(self._nodes, "resnet18", ends[0], ends[1], self._constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
