"""What is noted of a step as it begins. It is kept as plain tuples, and becomes a StepInfo only after a crash.

The crash writer imports this, so it uses only the standard library.
"""

from operator import attrgetter
from typing import Any, NamedTuple

from .._bundle.manifest import Feed, StepInfo
from .._report.model import Step

PackedStep = tuple[Any, ...]  # several times quicker to make and to pickle than a StepInfo

_feed_fields = attrgetter(*Feed.__match_args__)


class Place(NamedTuple):
    """What a loop knows of the step that is about to run. The fields are as in Step and StepInfo."""

    stage: str
    epoch: int
    batch_idx: int
    dataloader_idx: int
    global_step: int
    rank: int
    loaders: int = 1
    epoch_length: int | None = None
    accumulate: int = 1
    function: int = 0

    @property
    def step(self) -> Step:
        return Step(self.stage, self.epoch, self.batch_idx, self.dataloader_idx, self.global_step, self.rank)


class StepStart(NamedTuple):
    """A place, with what the recorder adds to it. The other fields are as in StepInfo."""

    serial: int
    place: Place
    feeds: list[Feed]
    fetches: int | None

    def packed(self) -> PackedStep:
        return self.serial, (*self.place,), list(map(_feed_fields, self.feeds)), self.fetches

    def info(self) -> StepInfo:
        place = self.place
        return StepInfo(
            self.serial,
            place.step,
            self.feeds,
            place.loaders,
            place.epoch_length,
            place.accumulate,
            fetches=self.fetches,
            function=place.function,
        )


def unpack(packed: PackedStep) -> StepInfo:
    serial, place, feeds, fetches = packed
    return StepStart(serial, Place(*place), [Feed(*feed) for feed in feeds], fetches).info()
