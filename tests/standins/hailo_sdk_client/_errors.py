"""Exceptions of other packages, or whose module is unconfirmed. They share no base class."""

_ACCELERAS = "hailo_model_optimization.acceleras.utils.acceleras_exceptions"


def _exception(name, module=__name__):
    return type(name, (Exception,), {"__module__": module})


AccelerasNumerizationError = _exception("AccelerasNumerizationError", _ACCELERAS)
AccelerasResourceError = _exception("AccelerasResourceError", _ACCELERAS)
AccelerasUnsupportedError = _exception("AccelerasUnsupportedError", _ACCELERAS)
BadInputsShape = _exception("BadInputsShape", _ACCELERAS)
NegativeSlopeExponentNonFixable = _exception("NegativeSlopeExponentNonFixable", _ACCELERAS)
BackendAllocatorException = _exception("BackendAllocatorException")
HailoNNException = _exception("HailoNNException")
HailoToolsException = _exception("HailoToolsException")
InvalidArgumentError = _exception("InvalidArgumentError", "tensorflow.python.framework.errors_impl")
InvalidStateException = _exception("InvalidStateException")
NMSConfigPostprocessException = _exception(
    "NMSConfigPostprocessException", "hailo_sdk_client.tools.core_postprocess.nms_postprocess"
)
