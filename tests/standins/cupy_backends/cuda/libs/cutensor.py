"""The constants and the error of CuPy's wrapper for cuTENSOR."""

COMPUTE_DESC_TF32 = 4096
WORKSPACE_MIN = 1
STATUS_INVALID_VALUE = 7
STATUS_NOT_SUPPORTED = 15


class CuTensorError(RuntimeError):
    def __init__(self, status):
        self.status = status
