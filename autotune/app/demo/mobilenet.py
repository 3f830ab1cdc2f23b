"""MobileNetV3-Small as ONNX, built from timm's weights without torch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from autotune.runtime.tasks.base import Array

_STRIDED_BLOCKS = ("blocks.0.0", "blocks.1.0", "blocks.2.0", "blocks.4.0")
_RELU_STAGES = ("blocks.0.", "blocks.1.")


class MobileNetV3:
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

    def _conv(self, source: str, name: str, norm: str = "", activation: str = "", stride: int = 1) -> str:
        """With its batch norm folded in."""
        weights, kernel = self._weights, self._weights[f"{name}.weight"]
        if norm:
            scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + np.float32(1e-5))
            bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
            kernel = kernel * scale[:, None, None, None]
        else:
            bias = weights[f"{name}.bias"]
        geometry = {
            "kernel_shape": kernel.shape[2:],
            "strides": [stride] * 2,
            "pads": [kernel.shape[2] // 2] * 4,
            "dilations": [1, 1],
            "group": len(kernel) if name.endswith("_dw") else 1,
        }
        tensor = self._op("Conv", name, source, kernel, bias, **geometry)
        return self._op(activation, f"{name}.act", tensor) if activation else tensor

    def _squeeze_and_excite(self, source: str, name: str) -> str:
        tensor = self._op("GlobalAveragePool", f"{name}.pool", source)
        tensor = self._conv(self._conv(tensor, f"{name}.conv_reduce", "", "Relu"), f"{name}.conv_expand")
        return self._op("Mul", name, source, self._op("HardSigmoid", f"{name}.gate", tensor, alpha=1 / 6))

    def _block(self, source: str, name: str) -> str:
        activation = "Relu" if name.startswith(_RELU_STAGES) else "HardSwish"
        stride, norms = 2 if name in _STRIDED_BLOCKS else 1, (f"{name}.bn{n}" for n in (1, 2, 3))
        expands = f"{name}.conv_pwl.weight" in self._weights
        tensor = self._conv(source, f"{name}.conv_pw", next(norms), activation) if expands else source
        tensor = self._conv(tensor, f"{name}.conv_dw", next(norms), activation, stride)
        if f"{name}.se.conv_reduce.weight" in self._weights:
            tensor = self._squeeze_and_excite(tensor, f"{name}.se")
        tensor = self._conv(tensor, f"{name}.conv_pwl" if expands else f"{name}.conv_pw", next(norms))
        # The first block of a stage changes the shape, so it has no shortcut.
        return tensor if name.endswith(".0") else self._op("Add", f"{name}.add", source, tensor)

    def model(self, side: int, head: tuple[Array, Array] | None = None) -> onnx.ModelProto:
        """Without the weights and the bias of a `head`, it gives the pooled features."""
        weights, depthwise = self._weights, ".conv_dw.weight"
        tensor = self._conv("images", "conv_stem", "bn1", "HardSwish", 2)
        for block in sorted(key.removesuffix(depthwise) for key in weights if key.endswith(depthwise)):
            tensor = self._block(tensor, block)
        tensor = self._conv(tensor, "blocks.5.0.conv", "blocks.5.0.bn1", "HardSwish")
        return self.finished(tensor, side, head)

    def finished(self, tensor: str, side: int, head: tuple[Array, Array] | None) -> onnx.ModelProto:
        tensor = self._op("Flatten", "flatten", self._op("GlobalAveragePool", "pool", tensor), axis=1)
        width = len(head[1] if head else self._weights["blocks.5.0.conv.weight"])
        tensor = self._op("Gemm", "classifier", tensor, *head, transB=1) if head else tensor
        ends = [
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
            for name, shape in (("images", [1, 3, side, side]), (tensor, [1, width]))
        ]
        graph = helper.make_graph(self._nodes, "mobilenetv3", ends[0], ends[1], self._constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
