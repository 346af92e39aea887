"""Which errors could be a bad value's doing, and the one description of a crash."""

import re

import torch

from .._bundle.manifest import Cause
from .._bundle.witnesses import WitnessLog
from .._report.model import Step
from .._util import errors
from .._util.assertions import printed_assertion
from .._util.secrets import Secrets

_NOT_ABOUT_VALUES = re.compile(
    r"can't allocate memory|DataLoader worker|DataLoader timed out|"
    r"Connection (closed|reset) by peer|NCCL|gloo/|CUDNN_STATUS_NOT_SUPPORTED"
)
_COMPILER_FAILURES = ("BackendCompilerFailed", "InductorError", "InternalTorchDynamoError")
_COMPILERS = ("torch._dynamo.", "torch._inductor.", "torch._functorch._aot_autograd.")  # they word errors their own way
_KEEPS_COMPILER_OUT = "torch._dynamo.external_utils"  # its wrapper is around every `run.step`


class NonfiniteLoss(RuntimeError):
    """Stops a run under `stop_on_nonfinite`."""


def nonfinite_loss(step: Step) -> NonfiniteLoss:
    where = f"epoch {step.epoch}, batch {step.batch_idx}"
    return NonfiniteLoss(f"The loss was NaN or infinite in {where} (stop_on_nonfinite=True)")


def is_unrelated(error: BaseException) -> bool:
    """Whether no bad value can have caused it: an interrupt, or a failure of memory, a loader or communication.

    So is a failure to compile, since a compiler sees no values.
    """
    if type(error).__name__ in _COMPILER_FAILURES:
        return True
    communication = getattr(torch.distributed, "DistError", ())
    if not isinstance(error, Exception) or isinstance(error, (NotImplementedError, RecursionError, communication)):
        return True
    return errors.is_out_of_memory(error) or bool(_NOT_ABOUT_VALUES.search(str(error)))


def is_in_loader(error: BaseException) -> bool:
    """Whether it surfaced in the user's own code, under a DataLoader."""
    frames = [frame for frame, _ in errors.frames_of(error)]
    loaders = [
        at for at, frame in enumerate(frames) if frame.f_globals.get("__name__", "").startswith("torch.utils.data.")
    ]
    return bool(loaders) and any(errors.owner_of(frame) != "framework" for frame in frames[: loaders[-1]])


def cause_of(
    error: Exception, sticky: RuntimeError | None, phase: str, step: Step, witness_log: WitnessLog | None = None
) -> Cause:
    """Describe a crash. `sticky` is the device's own error, if it has died."""
    if sticky:
        kind = "device_fault"
    elif isinstance(error, NonfiniteLoss):
        kind = "nonfinite_loss"
    else:
        kind = "exception"
    frames = errors.frames_of(error)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    return Cause(
        kind=kind,
        type=type(error).__name__,
        message=Secrets().scrub(str(error)),  # it is printed before the bundle shows what else is secret
        phase=phase,
        step=step,
        source=errors.users_line(frames),
        compiled=any(name.startswith(_COMPILERS) and name != _KEEPS_COMPILER_OUT for name in modules),
        device_error=errors.gist(sticky) if sticky else None,
        error_code=errors.error_code(sticky),
        in_loader=is_in_loader(error),
        assertion=printed_assertion() if sticky else None,
        witness_log=witness_log,
    )
