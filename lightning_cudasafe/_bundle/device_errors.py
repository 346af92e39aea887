"""What a device's sticky error says about its cause. The codes are CUDA's. Standard library only."""

import re
from enum import Enum, auto


class DeviceErrorKind(Enum):
    """The kinds of sticky error, by what can cause them."""

    ASSERT = auto()  # a kernel's own check failed
    STRAY_KERNEL = auto()  # a kernel touched a bad address, or never ended
    HARDWARE = auto()  # or the driver: no input causes these
    OTHER = auto()  # it has a name of its own, and no check of values gives it
    UNKNOWN = auto()


_LAUNCH_FAILURE = 719  # how ROCm words an assert
_BY_CODE = {
    710: DeviceErrorKind.ASSERT,
    **dict.fromkeys((700, 702, 714, 715, 716, 717, 718, 721), DeviceErrorKind.STRAY_KERNEL),
}
_BY_CODE |= dict.fromkeys((214, 220, 226), DeviceErrorKind.HARDWARE)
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
    if code not in (None, _LAUNCH_FAILURE):
        return _BY_CODE.get(code or 0, DeviceErrorKind.OTHER)
    return next(
        (device_error_kind for words, device_error_kind in _BY_WORDS.items() if re.search(words, headline)),
        DeviceErrorKind.UNKNOWN,
    )
