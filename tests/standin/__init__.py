"""A stand-in GPU for the real CUDA build of torch. See README.md."""

from .build import BuildError
from .control import (
    DEVICE_ASSERT,
    ECC_ERROR,
    ILLEGAL_ACCESS,
    LAUNCH_FAILURE,
    Counters,
    capturing_a_graph,
    counters,
    driver_is_started,
    is_active,
    launch_fatal_kernel,
)
from .launch import activate, environment

__all__ = [
    "DEVICE_ASSERT",
    "ECC_ERROR",
    "ILLEGAL_ACCESS",
    "LAUNCH_FAILURE",
    "BuildError",
    "Counters",
    "activate",
    "capturing_a_graph",
    "counters",
    "driver_is_started",
    "environment",
    "is_active",
    "launch_fatal_kernel",
]
