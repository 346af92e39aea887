"""Values in the suspect steps that are unlike anything in the healthy ones. It runs none of the bundle's code."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from .._bundle import tensorfile
from .._bundle.containers import is_within
from .._bundle.manifest import BARE, CAUGHT, Manifest, StepInfo, read_manifest
from .._report.model import Lead
from .._report.wording import counted, number

_HEALTHY_STEPS = 40
_SUSPECTS = 16
_MOST_LEADS = 5
_MARGIN = {True: 0.5, False: 0.2}  # widths of the healthy range, for floats and for integers
_FEWEST_VALUES = 8
_FETCHED_AHEAD = 2  # where only fetches are seen, a batch may be used so many steps later
_CERTAIN = 1e9


@dataclass
class _Usual:
    """One field in the healthy steps."""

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
            self.ranges.append((float(finite.min()), float(finite.max())))
            self.low, self.high = min(self.low, self.ranges[-1][0]), max(self.high, self.ranges[-1][1])
            self.count += len(finite)

    @property
    def counts_up(self) -> bool:
        """As a row number or a time does, which is new in every step."""
        ordered = sorted(self.ranges)
        return len(ordered) > 1 and all(first[1] < second[0] for first, second in pairwise(ordered))


@lru_cache(1)  # each stage of a diagnosis asks
def _found(folder: Path, run_id: str) -> list[Lead]:
    manifest = read_manifest(folder)
    scored: list[tuple[float, Lead]] = []
    known: dict[tuple[str, int, int], tuple[dict[str, _Usual], int]] = {}
    passed = [step for step in manifest.steps if not step.suspect]
    split = max(len(passed) - _FETCHED_AHEAD, _FETCHED_AHEAD) if manifest.setup.loop == BARE else len(passed)
    for info in [*passed[split:], *manifest.suspects[:_SUSPECTS]]:
        if info.loop not in known:
            healthy = [step for step in passed[:split] if step.loop == info.loop and CAUGHT not in step.then]
            usual: dict[str, _Usual] = defaultdict(_Usual)
            for name, tensor in (pair for step in healthy[-_HEALTHY_STEPS:] for pair in _tensors(folder, step)):
                usual[_field(name)].add(tensor.double())
            known[info.loop] = usual, min(len(healthy), _HEALTHY_STEPS)
        usual, steps = known[info.loop]
        for name, tensor in _tensors(folder, info):
            if _field(name) in usual:
                scored += _compare(info, name, tensor, usual[_field(name)], counted(steps, "healthy step"))
    return [lead for _, lead in sorted(scored, key=lambda pair: -pair[0])[:_MOST_LEADS]]


def find_leads(folder: Path, manifest: Manifest) -> list[Lead]:
    """The likeliest first."""
    return _found(folder, manifest.run_id)


def _compare(info: StepInfo, name: str, tensor: Tensor, usual: _Usual, steps: str) -> Iterator[tuple[float, Lead]]:
    values = tensor.double()
    is_float = tensor.is_floating_point()
    if not usual.has_nonfinite and (broken := ~values.isfinite()).any():
        yield _CERTAIN, _lead(info, name, broken, f"was finite in {steps}, and is {number(values[broken][0].item())}")
    elif usual.count >= _FEWEST_VALUES and not usual.counts_up and values.numel():
        width = usual.high - usual.low
        outside = torch.maximum(values - usual.high, usual.low - values).nan_to_num(0, 0, 0)
        is_complete = not is_float and usual.count > 10 * width  # so many integers that the range's ends were met
        margin = 0 if is_complete else _MARGIN[is_float] * width
        if (odd := (outside > margin) | (values.isfinite() & (values < 0) & (not is_float and usual.low >= 0))).any():
            worst = tensor.flatten()[outside.argmax()].item()
            low, high = (number(end if is_float else int(end)) for end in (usual.low, usual.high))
            words = f"was {low}..{high} in {steps}, and is {number(worst)}"
            row = int(outside.argmax()) // (values[0].numel() if values.dim() else 1)
            yield float(outside.max()) / (width or 1) * (1 if is_float else 10), _lead(info, name, odd, words, row)
    for dim, (size, widest) in enumerate(zip(tensor.shape, usual.widest, strict=False)):
        if dim and size > widest * (1 + _MARGIN[False]):
            message = f"dim {dim} of {name} was at most {widest} long in {steps}, and is {size}."
            yield size / max(widest, 1) - 1, Lead(info.step, name, None, None, message)


def _lead(info: StepInfo, name: str, where: Tensor, words: str, row: int | None = None) -> Lead:
    """`row` holds the value that `words` give. It is named first, since the others may hold harmless ones."""
    feed = next((feed for feed in info.feeds if is_within(name, feed.path)), None)
    samples = indices = None
    if feed and feed.default_collate and where.dim():
        samples = sorted(where.nonzero()[:, 0].unique().tolist(), key=lambda sample: sample != row)
        indices = [feed.indices[at] for at in samples] if feed.indices and len(feed.indices) == len(where) else None
    which, noun = (indices, "in dataset index") if indices else (samples, "in sample")
    place = f" {noun} {which[0]}" + (f" and {len(which) - 1} more" if which[1:] else "") if which else ""
    return Lead(info.step, name, samples, indices, f"{name} {words}{place}.")


def _tensors(folder: Path, info: StepInfo) -> Iterator[tuple[str, Tensor]]:
    found = tensorfile.read(folder / info.file)[0].items()
    return ((name, tensor) for name, tensor in found if name.startswith("batch") and tensor.dtype != torch.bool)


def _field(name: str) -> str:
    """A list within a field has an entry for each sample."""
    return re.sub(r"(?<!^batch)\[\d+\]", "[*]", name) if name.endswith("']") or "'" in name else name
