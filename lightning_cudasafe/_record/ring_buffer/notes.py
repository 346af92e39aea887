"""A step's record as plain tuples, which are several times quicker to make and to pickle. Standard library only."""

from ..._bundle.manifest import Feed, FeedNote, StepInfo
from ..._report.model import Step

Position = tuple[str, int, int, int, int, int]  # the fields of Step
Place = tuple[Position, int, int | None, int, int]  # and StepInfo's loaders, epoch_length, accumulate and function
StepNote = tuple[int, Place, list[FeedNote], int | None]  # with `serial` before and `fetches` after


def as_part(feeds: list[FeedNote], path: str) -> list[FeedNote]:
    """For a batch that has become this part of a larger one."""
    return [(feed[0].replace("batch", path, 1), *feed[1:]) for feed in feeds]


def step_info(note: StepNote, suspect: bool = True, finite_loss: bool | None = None) -> StepInfo:
    serial, (position, loaders, length, accumulate, function), feeds, fetches = note
    fed = [Feed(*feed) for feed in feeds]
    where = Step(*position), fed, loaders, length, accumulate
    return StepInfo(serial, *where, suspect, finite_loss, fetches, function=function)
