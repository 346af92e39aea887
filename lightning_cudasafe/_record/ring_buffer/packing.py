"""Turn a StepInfo into plain tuples and back, since those are several times quicker to pickle.

The crash writer imports this, so it uses only the standard library.
"""

from operator import attrgetter
from typing import Any

from ..._bundle.manifest import Feed, StepInfo
from ..._report.model import Step

_step_fields = attrgetter(*Step.__match_args__)
_feed_fields = attrgetter(*Feed.__match_args__)
_other_fields = attrgetter(*StepInfo.__match_args__[3:])


def pack(info: StepInfo) -> tuple[Any, ...]:
    return info.serial, _step_fields(info.step), list(map(_feed_fields, info.feeds)), _other_fields(info)


def unpack(packed: tuple[Any, ...]) -> StepInfo:
    serial, step, feeds, others = packed
    return StepInfo(serial, Step(*step), [Feed(*feed) for feed in feeds], *others)
