"""A StepInfo as plain tuples, which are several times quicker to pickle. Standard library only."""

from typing import Any

from ..._bundle.manifest import Feed, StepInfo
from ..._report.model import Step


def pack(info: StepInfo) -> tuple[Any, ...]:
    serial, step, feeds, *others = vars(info).values()
    return serial, (*vars(step).values(),), [(*vars(feed).values(),) for feed in feeds], others


def unpack(packed: tuple[Any, ...]) -> StepInfo:
    serial, step, feeds, others = packed
    return StepInfo(serial, Step(*step), [Feed(*feed) for feed in feeds], *others)
