"""Values in the suspect steps that are unlike anything in the healthy ones. It runs none of the bundle's code."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .._bundle import tensorfile
from .._bundle.containers import is_within
from .._bundle.manifest import BARE, CAUGHT, Feed, Manifest, StepInfo, read_manifest
from .._report.model import Lead
from .._report.wording import counted, listed, number

_HEALTHY_STEPS = 40
_SUSPECTS = 16
_MOST_LEADS = 5
_FLOAT_MARGIN = 0.5  # widths of the healthy range, by which a value may lie outside it
_INTEGER_MARGIN = 0.2
_VALUES_TO_FILL_A_RANGE = 10  # values seen for each integer in a range, after which its ends are taken as known
_INTEGER_WEIGHT = 10  # in a lead's score, against a float that is as far outside
_FEWEST_VALUES = 8
_FETCHED_AHEAD = 2  # where only fetches are seen, a batch may be used so many steps later
_CERTAIN = 1e9  # the score of a value that is not finite


class _Scored(NamedTuple):
    """A lead, with how unusual it is."""

    score: float
    lead: Lead


@dataclass
class _Usual:
    """The values and shapes that one field had in the healthy steps."""

    low: float = torch.inf
    high: float = -torch.inf
    count: int = 0
    has_nonfinite: bool = False
    widest: list[int] = field(default_factory=list)
    ranges: list[tuple[float, float]] = field(default_factory=list)

    def add(self, tensor: Tensor) -> None:
        finite = tensor[tensor.isfinite()]
        self.has_nonfinite |= len(finite) < tensor.numel()
        self.widest = list(map(max, self.widest or tensor.shape, tensor.shape))
        if len(finite):
            low = float(finite.min())
            high = float(finite.max())
            self.ranges.append((low, high))
            self.low = min(self.low, low)
            self.high = max(self.high, high)
            self.count += len(finite)

    @property
    def counts_up(self) -> bool:
        """Whether the field has new values in every step, as a row number or a time does."""
        ordered = sorted(self.ranges)
        return len(ordered) > 1 and all(high < next_low for (_, high), (next_low, _) in pairwise(ordered))


@lru_cache(1)  # each stage of a diagnosis asks
def _found(folder: Path, run_id: str) -> list[Lead]:
    manifest = read_manifest(folder)
    scored: list[_Scored] = []
    usual_by_loop: dict[tuple[str, int, int], dict[str, _Usual]] = {}
    passed = [step for step in manifest.steps if not step.suspect]
    split = max(len(passed) - _FETCHED_AHEAD, _FETCHED_AHEAD) if manifest.setup.loop == BARE else len(passed)
    for info in [*passed[split:], *manifest.suspects[:_SUSPECTS]]:
        healthy = [step for step in passed[:split] if step.loop == info.loop and CAUGHT not in step.then]
        healthy = healthy[-_HEALTHY_STEPS:]
        if info.loop not in usual_by_loop:
            usual_by_loop[info.loop] = _usual_in(folder, healthy)
        usual = usual_by_loop[info.loop]
        for name, tensor in _tensors(folder, info):
            if _field(name) in usual:
                scored += _compare(info, name, tensor, usual[_field(name)], counted(len(healthy), "healthy step"))
    scored.sort(key=lambda each: -each.score)
    return [each.lead for each in scored[:_MOST_LEADS]]


def _usual_in(folder: Path, steps: list[StepInfo]) -> dict[str, _Usual]:
    usual: dict[str, _Usual] = defaultdict(_Usual)
    for step in steps:
        for name, tensor in _tensors(folder, step):
            usual[_field(name)].add(tensor.double())
    return usual


def find_leads(folder: Path, manifest: Manifest) -> list[Lead]:
    """Return the most unusual values and shapes in the suspect steps, the likeliest first."""
    return _found(folder, manifest.run_id)


def _compare(info: StepInfo, name: str, tensor: Tensor, usual: _Usual, steps: str) -> Iterator[_Scored]:
    """Yield what is unusual in one tensor. `steps` names the healthy steps, for the messages."""
    values = tensor.double()
    nonfinite = ~values.isfinite()
    if not usual.has_nonfinite and nonfinite.any():
        words = f"was finite in {steps}, and is {number(values[nonfinite][0].item())}"
        yield _Scored(_CERTAIN, _lead(info, name, nonfinite, words))
    elif usual.count >= _FEWEST_VALUES and not usual.counts_up and values.numel():
        width = usual.high - usual.low
        outside = torch.maximum(values - usual.high, usual.low - values).nan_to_num(0, 0, 0)
        is_float = tensor.is_floating_point()
        if is_float:
            odd = outside > _FLOAT_MARGIN * width
        else:
            is_filled = usual.count > _VALUES_TO_FILL_A_RANGE * width
            odd = outside > (0 if is_filled else _INTEGER_MARGIN * width)
            if usual.low >= 0:
                odd |= ~nonfinite & (values < 0)
        if odd.any():
            worst = int(outside.argmax())
            low, high = (number(end if is_float else int(end)) for end in (usual.low, usual.high))
            words = f"was {low}..{high} in {steps}, and is {number(tensor.flatten()[worst].item())}"
            row = worst // (values[0].numel() if values.dim() else 1)
            score = float(outside.max()) / (width or 1) * (1 if is_float else _INTEGER_WEIGHT)
            yield _Scored(score, _lead(info, name, odd, words, row))
    for dim, (size, widest) in enumerate(zip(tensor.shape, usual.widest, strict=False)):
        if dim and size > widest * (1 + _INTEGER_MARGIN):
            message = f"dim {dim} of {name} was at most {widest} long in {steps}, and is {size}."
            yield _Scored(size / max(widest, 1) - 1, Lead(info.step, name, None, None, message))


def _lead(info: StepInfo, name: str, where: Tensor, words: str, row: int | None = None) -> Lead:
    """Make a lead that names the samples in which `where` is true.

    `row` holds the value that `words` give. It is named first, since the others may hold harmless ones.
    """
    feed = next((feed for feed in info.feeds if is_within(name, feed.path)), None)
    samples = indices = None
    if feed and feed.default_collate and where.dim():
        samples = sorted(where.nonzero()[:, 0].unique().tolist(), key=lambda sample: sample != row)
        indices = [feed.indices[at] for at in samples] if feed.indices and len(feed.indices) == len(where) else None
    place = ""
    if samples:
        place = f" in {index_in_words(feed, samples[0])}" if feed and indices else f" in sample {samples[0]}"
        if len(samples) > 1:
            place += f", and unusual in {listed((indices or samples)[1:], 3)} too"
    return Lead(info.step, name, samples, indices, f"{name} {words}{place}.")


def index_in_words(feed: Feed, place: int) -> str:
    """Give the dataset index at this place in the batch, and the record's own if a split makes that another."""
    assert feed.indices
    record = feed.record_at(place)
    own = f" (index {record.index} of {record.dataset})" if feed.within else ""
    return f"dataset index {feed.indices[place]}{own}"


def _tensors(folder: Path, info: StepInfo) -> Iterator[tuple[str, Tensor]]:
    found = tensorfile.read(folder / info.file)[0].items()
    return ((name, tensor) for name, tensor in found if name.startswith("batch") and tensor.dtype != torch.bool)


def _field(name: str) -> str:
    """Return one name for all entries of a list within a field, since it has an entry for each sample."""
    return re.sub(r"(?<!^batch)\[\d+\]", "[*]", name) if "'" in name else name
