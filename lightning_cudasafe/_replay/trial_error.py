"""Why a trial could not run. That is never a finding about the user's run."""

from dataclasses import dataclass
from enum import Enum
from traceback import format_exception

from .._bundle.manifest import BundleError
from .._util import bugs, errors
from .guard import refusals
from .spawn import describe_exit


class TrialErrorKind(Enum):
    """The reasons why a trial may not run, each with its message."""

    NO_DEVICE = "the device is not available here"
    BUSY = "the device is busy: another process has it to itself"
    FULL = "the device has too little free memory"
    NO_MEMORY = "there was not enough memory"
    LATE = "it did not finish in {}"
    DIED = "its process {}"
    OUR_BUG = "lightning_cudasafe has a bug ({})"
    UNKNOWN = "without the weights it cannot tell, since {}"
    OTHER = "{}"


@dataclass(frozen=True)
class TrialError:
    """Why one trial could not run. It can be sent between processes, which an exception cannot."""

    kind: TrialErrorKind
    detail: str = ""
    traceback: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "TrialError":
        if errors.is_out_of_memory(error):
            return cls(TrialErrorKind.NO_MEMORY if isinstance(error, MemoryError) else TrialErrorKind.FULL)
        if "busy or unavailable" in str(error):
            return cls(TrialErrorKind.BUSY)
        if refusal := refusals.refusal_behind(error):
            return cls(TrialErrorKind.OTHER, refusal)
        if isinstance(error, BundleError):
            detail = str(error).removesuffix(".")
            if refusals.in_imports:
                detail += f". An import was cut short, because {refusals.in_imports[0]}"
            return cls(TrialErrorKind.OTHER, detail)
        is_ours = bugs.is_our_bug(error) and not isinstance(error, OSError) and errors.error_code(error) is None
        error_kind = TrialErrorKind.OUR_BUG if is_ours else TrialErrorKind.OTHER
        return cls(error_kind, errors.headline(error), "".join(format_exception(error)))

    @classmethod
    def of_ending(cls, status: int, timeout: float | None) -> "TrialError":
        """Describe a process that gave no answer. `timeout` is given only if it had run out."""
        if timeout is None:
            return cls(TrialErrorKind.DIED, describe_exit(status))
        return cls(TrialErrorKind.LATE, f"{timeout:.0f} s")

    @property
    def is_the_devices(self) -> bool:
        return self.kind in (TrialErrorKind.NO_DEVICE, TrialErrorKind.BUSY, TrialErrorKind.FULL)

    def __str__(self) -> str:
        """Return the message. For a bug of ours, this also writes the log that the message points to."""
        log = f"; {bugs.logged(self.traceback)}" if self.kind is TrialErrorKind.OUR_BUG else ""
        return str(self.kind.value.format(self.detail + log))
