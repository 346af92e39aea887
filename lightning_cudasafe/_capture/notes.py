"""A step's record as plain tuples, which are several times quicker to make and to pickle. Standard library only."""

from .._bundle.manifest import Feed, StepRecord
from .._report.model import Step

Position = tuple[str, int, int, int, int, int]  # the fields of Step
FeedNote = tuple[str, int, bool, int | None, list[int] | None]  # of Feed
StepNote = tuple[int, Position, list[FeedNote], int, int | None, int, int | None]


def step_record(note: StepNote, *, suspect: bool = True, finite_loss: bool | None = None) -> StepRecord:
    serial, position, feed_notes, loaders, epoch_length, accumulate, fetches = note
    feeds = [Feed(*feed) for feed in feed_notes]
    return StepRecord(serial, Step(*position), feeds, loaders, epoch_length, accumulate, suspect, finite_loss, fetches)
