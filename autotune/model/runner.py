"""Running a graph in onnxruntime."""

from collections.abc import Mapping

import numpy as np
import onnx
import onnxruntime

from autotune.errors import AutotuneError
from autotune.runtime.tasks.base import Array, Tensors
from autotune.threads import CORES_EACH

onnxruntime.set_default_logger_severity(4)


class CannotRun(AutotuneError):
    def __init__(self, error: Exception) -> None:
        self.reason = " ".join(str(error).split())[:400]
        super().__init__(
            f"onnxruntime cannot run the model: {self.reason} Export it again with standard operators."
        )


class Runner:
    def __init__(
        self, model: onnx.ModelProto, *, optimize: bool = True, light: bool = False, for_stream: bool = False
    ) -> None:
        """A `light` session keeps no threads or memory, so that hundreds can exist at once.

        One `for_stream` is called through `mapped`, which divides the cores better than onnxruntime does.
        """
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.disable_quant_qdq", "1")  # rounding stays as it is written
        options.intra_op_num_threads = CORES_EACH if for_stream else 0
        if light:
            options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.outputs = [output.name for output in model.graph.output]
        self._types = {
            value.name: onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            for value in model.graph.input
        }
        try:
            data = model.SerializeToString()
            self._session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's exceptions share no base class
            raise CannotRun(error) from None

    def __call__(self, inputs: Mapping[str, Array]) -> Tensors:
        feed = {name: np.ascontiguousarray(inputs[name], dtype) for name, dtype in self._types.items()}
        try:
            return dict(zip(self.outputs, self._session.run(None, feed), strict=True))
        except Exception as error:
            raise CannotRun(error) from None
