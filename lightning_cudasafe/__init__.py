"""Name the module, op, value and sample behind a CUDA device-side assert."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._bundle.bundle import load_bundle
    from ._bundle.manifest import BundleError
    from ._diagnose.options import BisectError
    from ._launch.replay import replay
    from ._live.kernels import strict
    from ._live.strict import OperandError
    from ._loops.lightning.bisect import bisect_epoch
    from ._report.bisection import Bisection
    from ._report.report import Report
    from ._watch import watch
    from .callback import CudaSafeCallback

__version__ = "0.1.0"
__all__ = [
    "BisectError",
    "Bisection",
    "BundleError",
    "CudaSafeCallback",
    "OperandError",
    "Report",
    "bisect_epoch",
    "load_bundle",
    "replay",
    "strict",
    "watch",
]

# The names are imported on first use, so that `cudasafe show` does not wait for torch.
_HOMES = {
    "BisectError": "._diagnose.options",
    "Bisection": "._report.bisection",
    "BundleError": "._bundle.manifest",
    "CudaSafeCallback": ".callback",
    "OperandError": "._live.strict",
    "Report": "._report.report",
    "bisect_epoch": "._loops.lightning.bisect",
    "load_bundle": "._bundle.bundle",
    "replay": "._launch.replay",
    "strict": "._live.kernels",
    "watch": "._watch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
