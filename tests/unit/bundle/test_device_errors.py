"""What an error says about how the device died."""

import pytest

from lightning_cudasafe._bundle.device_errors import DeviceErrorKind, device_error_kind


@pytest.mark.parametrize(
    ("headline", "code", "kind"),
    [
        ("RuntimeError: CUDA error: device-side assert triggered", None, DeviceErrorKind.ASSERT),
        (
            "RuntimeError: Triton Error [CUDA]: an illegal memory access was encountered",
            None,
            DeviceErrorKind.STRAY_KERNEL,
        ),
        (
            "RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution",
            None,
            DeviceErrorKind.HARDWARE,
        ),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling", None, DeviceErrorKind.UNKNOWN),
        ("AcceleratorError: HIP error: unspecified launch failure", 719, DeviceErrorKind.UNKNOWN),
        ("AcceleratorError: CUDA error: Invalid access of peer GPU memory over nvlink", 226, DeviceErrorKind.HARDWARE),
        ("SIGABRT: the process died without raising an exception", None, DeviceErrorKind.UNKNOWN),
    ],
)
def test_errors_are_told_apart_by_their_code_or_their_words(headline, code, kind):
    assert device_error_kind(headline, code) is kind
