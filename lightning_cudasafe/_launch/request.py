"""What a caller asks of the investigating process, and the files that they share in a scratch folder."""

from dataclasses import dataclass

from .._diagnose.options import BisectOptions

MODEL = "model.safetensors"  # a fresh one, if there is one
QUESTION = "question.pickle"  # the child's, to a parent that has the dataset
RECORDS = "records.safetensors"  # the answer to that
READING = "reading records"  # the line of progress that announces a question


@dataclass(frozen=True)
class Request:
    """Asks for a diagnosis, or with `bisect` for a search that ends in one."""

    folder: str  # in a bundle's format
    import_path: list[str]
    cwd: str
    device: str
    time_limit: float
    bisect: BisectOptions | None = None
    is_fresh: bool = False  # the failure was seen just now, on this machine
    has_dataset: bool = False  # the caller is the crashed process, and answers a question
