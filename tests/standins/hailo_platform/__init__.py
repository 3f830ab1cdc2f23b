"""A strict stand-in for HailoRT's Python binding. `StandinDevice.install_python` installs it."""

from .pyhailort.pyhailort import (
    HEF,
    VERSION,
    ConfigureParams,
    FormatOrder,
    FormatType,
    HailoRTException,
    HailoSchedulingAlgorithm,
    HailoStreamInterface,
    InferVStreams,
    InputVStreamParams,
    OutputVStreamParams,
    VDevice,
)

__version__ = ".".join(map(str, VERSION))
__all__ = [
    "HEF",
    "ConfigureParams",
    "FormatOrder",
    "FormatType",
    "HailoRTException",
    "HailoSchedulingAlgorithm",
    "HailoStreamInterface",
    "InferVStreams",
    "InputVStreamParams",
    "OutputVStreamParams",
    "VDevice",
]
