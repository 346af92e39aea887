"""What an error says about how the device died."""

import pytest

from lightning_cudasafe._bundle.deaths import Death, death_of


@pytest.mark.parametrize(
    ("headline", "code", "death"),
    [
        ("RuntimeError: CUDA error: device-side assert triggered", None, Death.ASSERT),
        ("RuntimeError: Triton Error [CUDA]: an illegal memory access was encountered", None, Death.STRAY_KERNEL),
        ("RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution", None, Death.HARDWARE),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling", None, Death.UNKNOWN),
        ("AcceleratorError: HIP error: unspecified launch failure", 719, Death.UNKNOWN),
        ("AcceleratorError: CUDA error: Invalid access of peer GPU memory over nvlink", 226, Death.HARDWARE),
        ("SIGABRT: the process died without raising an exception", None, Death.UNKNOWN),
    ],
)
def test_errors_are_told_apart_by_their_code_or_their_words(headline, code, death):
    assert death_of(headline, code) is death
