"""The limits of a diagnosis, and what all ways into a bisect share. Imports no torch."""

from dataclasses import dataclass

DEFAULT_TIME_LIMIT = 240.0
BISECT_TIME_LIMIT = 3600.0
BISECT_DISK_LIMIT = 20 * 2**30


class BisectError(Exception):
    """The epoch could not be recorded or searched."""


@dataclass(frozen=True)
class BisectOptions:
    """The arguments that all ways into a bisect share."""

    dirpath: str
    find_all: bool = False
    device: str | None = None
    time_limit: float = BISECT_TIME_LIMIT
    max_trials: int | None = None
    disk_limit: int = BISECT_DISK_LIMIT

    def __post_init__(self) -> None:
        for name in ("time_limit", "max_trials", "disk_limit"):
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise ValueError(f"{name} must be positive, got {value}")
