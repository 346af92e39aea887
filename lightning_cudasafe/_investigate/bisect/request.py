"""What the caller's process and the searching one tell each other, through files in a scratch folder."""

from dataclasses import dataclass

DEFAULT_TIME_LIMIT = 3600.0
DEFAULT_DISK_LIMIT = 20 * 2**30

REQUEST = "request.json"
RESULT = "bisect.json"
REFUSAL = "refusal.txt"
RECORDING = "recording"
FIT_ARGUMENTS = "fit.pickle"
FIT_ERROR = "fit-error.txt"
FIT_DATA = "fit.safetensors"


class BisectError(Exception):
    """The epoch could not be recorded or searched."""


@dataclass(frozen=True)
class Options:
    dirpath: str
    find_all: bool = False
    device: str | None = None
    time_limit: float = DEFAULT_TIME_LIMIT
    max_trials: int | None = None
    disk_limit: int = DEFAULT_DISK_LIMIT

    def __post_init__(self) -> None:
        for name in ("time_limit", "max_trials", "disk_limit"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name} must be positive, got {value}")


@dataclass(frozen=True)
class Request:
    options: Options
    import_path: list[str]
    cwd: str
    folder: str  # in a bundle's format
    is_fresh: bool  # the failure was seen just now, on this machine
