"""What a device's sticky error says about its cause. The codes are CUDA's. Standard library only."""

import re
from enum import Enum, auto


class DeviceErrorKind(Enum):
    """The kinds of sticky error, by what can cause them."""

    ASSERT = auto()  # a kernel's own check failed
    STRAY_KERNEL = auto()  # a kernel touched a bad address, or never ended
    HARDWARE = auto()  # the hardware or the driver failed, which no input causes
    OTHER = auto()  # it has a name of its own, and no check of values gives it
    UNKNOWN = auto()


_LAUNCH_FAILURE = 719  # how ROCm words an assert
_BY_CODE = {
    710: DeviceErrorKind.ASSERT,
    **dict.fromkeys((700, 702, 714, 715, 716, 717, 718, 721), DeviceErrorKind.STRAY_KERNEL),
    **dict.fromkeys((214, 220, 226), DeviceErrorKind.HARDWARE),
}
_BY_WORDS = {  # torch 2.6 and 2.7 give no code, and nor do Triton and a loader's pinning thread
    "device-side assert": DeviceErrorKind.ASSERT,
    "illegal memory access|misaligned address|illegal instruction|launch timed out|hardware stack error|"
    "address space|invalid program counter": DeviceErrorKind.STRAY_KERNEL,
    # These may hide an assert.
    "CUBLAS_STATUS|CUDNN_STATUS|CUSPARSE_STATUS|unspecified launch failure": DeviceErrorKind.UNKNOWN,
    "ECC error|(?i:nvlink)": DeviceErrorKind.HARDWARE,
    "(CUDA|HIP) error: ": DeviceErrorKind.OTHER,
}


def device_error_kind(headline: str, code: int | None = None) -> DeviceErrorKind:
    if code is not None and code != _LAUNCH_FAILURE:
        return _BY_CODE.get(code, DeviceErrorKind.OTHER)
    for words, kind in _BY_WORDS.items():
        if re.search(words, headline):
            return kind
    return DeviceErrorKind.UNKNOWN
