"""What a caller asks of the investigating process. Both it and the answer are pickles in a scratch folder."""

from dataclasses import dataclass

DEFAULT_TIME_LIMIT = 240.0
BISECT_TIME_LIMIT = 3600.0
BISECT_DISK_LIMIT = 20 * 2**30

REQUEST = "request.pickle"
ANSWER = "answer.pickle"
MODEL = "model.safetensors"  # a fresh one, if there is one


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
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name} must be positive, got {value}")


@dataclass(frozen=True)
class Request:
    """For a diagnosis, or with `bisect` for a search that ends in one."""

    folder: str  # in a bundle's format
    import_path: list[str]
    cwd: str
    device: str
    time_limit: float
    bisect: BisectOptions | None = None
    is_fresh: bool = False  # the failure was seen just now, on this machine
