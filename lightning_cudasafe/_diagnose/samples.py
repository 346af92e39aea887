"""A batch's samples, in the two forms in which a trial can exchange them: as dataset items, or as rows."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._bundle import revive
from .._bundle.containers import copied, replace_parts
from .._data.dataset_sample import ReadItems
from .._ops.edits import by_itself, fits, substitute
from .._ops.layout import Layout, leaves_of
from .._replay.trial import Outcome
from .._replay.trial_error import TrialError, TrialErrorKind
from .._util import rng

Fields = dict[str, Tensor]

UNCOLLATED = Outcome(trial_error=TrialError(TrialErrorKind.OTHER, "the items could not be collated"))

_HUGE = 1e300  # takes the place of NaN, which lies outside any range


class Rows:
    """Slices of the recorded batch. Exchanging them keeps every shape."""

    def __init__(self, layout: Layout, indices: list[int] | None, is_whole_batch: bool) -> None:
        self.layout = layout
        self.size = layout.size
        self.indices = indices
        self._stands_alone = layout.size == 1 and is_whole_batch  # then its shapes are its own

    def accepts(self, replacement: "Samples") -> bool:
        return isinstance(replacement, Rows) and (self._stands_alone or fits(self.layout, replacement.layout))

    def with_replacements(self, swaps: Mapping[int, tuple[Any, int]], only: str | None = None) -> object:
        """Return the batch with some rows replaced, in every field or `only` one.

        `swaps` gives, for each row to replace, the Rows of another batch and the row to take from there.
        """
        for other, _ in swaps.values():
            if not fits(self.layout, other.layout):  # only a batch of one accepts that, and it is replaced whole
                return other.layout.batch
        return substitute(self.layout, {row: (other.layout, at) for row, (other, at) in swaps.items()}, only)

    def by_itself(self, sample: int) -> object:
        return by_itself(self.layout, sample)

    def fields(self, sample: int) -> Fields:
        parts = self.layout.parts(sample).items()
        numeric = (Tensor, int, float, np.number)
        return {self.layout.field_of(path): torch.as_tensor(part) for path, part in parts if isinstance(part, numeric)}


class Items:
    """What the dataset gave when it was read again, with the user's own collate function."""

    def __init__(
        self, saved: ReadItems, collate: Callable[[Any], Any] | None, indices: list[int], whole: object, root: str
    ) -> None:
        self.size = len(indices)
        self.indices = indices
        self.items = saved.get("items")
        self.root = root
        self.is_collate_portable = "alone" not in saved
        self.seed = 0  # for a collate function that draws
        self._collate = collate
        self._whole = whole
        self._alone = saved.get("alone")
        self._further = [each for each in (saved.get("again"), *saved.get("more", ())) if each is not None]

    def accepts(self, replacement: "Samples") -> bool:
        return isinstance(replacement, Items) and replacement.items is not None

    def with_replacements(self, swaps: Mapping[int, tuple[Any, int]], only: str | None = None) -> object:
        """Return the batch with some items replaced, as `Rows` does for rows, or None if they cannot be collated."""
        if self.items is None:
            return None
        chosen = [swaps.get(place, (self, place)) for place in range(self.size)]
        return self.collated([other.items[at] for other, at in chosen])

    def collated(self, items: Sequence[object]) -> object:
        rng.reseed(self.seed, revive.CPU)
        with suppress(Exception):
            if self._collate is not None:
                return self._in_place(self._collate([copied(item) for item in items]))
        return None

    @cached_property
    def alone(self) -> list[object]:
        """Each item as a batch of its own, or None where the collate function refuses that."""
        if self._alone is not None:
            return [self._in_place(batch) for batch in self._alone]
        return [self.collated([item]) for item in self.items or [None] * self.size]

    def fields(self, sample: int) -> Fields:
        return {} if self.alone[sample] is None else leaves_of(self.alone[sample], self.root)

    def by_itself(self, sample: int) -> object:
        return self.alone[sample]

    @cached_property
    def readings(self) -> list["Items"]:
        """These items, followed by those of each further time that the same indices were read."""
        if not self.is_collate_portable:
            return [self]
        return [self, *map(self.with_items, self._further)]

    def with_items(self, items: list[object]) -> "Items":
        return Items({"items": items}, self._collate, self.indices, self._whole, self.root)

    def _in_place(self, batch: object) -> object:
        """Return the step's whole batch, with this loader's part beside what the step's other loaders gave."""
        return batch if self.root == "batch" else replace_parts(copied(self._whole), {self.root: batch})


Samples = Rows | Items


def oddness(samples: Samples, accused: Sequence[int], healthy: Sequence[Samples] = ()) -> dict[str, float]:
    """Return, by field, how far the accused samples lie outside the range of the others, in widths of that range.

    Both their values and their number of elements count.
    """
    rest = [samples.fields(sample) for sample in range(samples.size) if sample not in accused]
    rest += [peer.fields(sample) for peer in healthy for sample in range(peer.size)]
    found: dict[str, float] = {}
    for sample in accused:
        for name, own in samples.fields(sample).items():
            others = [fields[name] for fields in rest if name in fields]
            counts = torch.tensor([each.numel() for each in others])
            by_count = _outside(torch.tensor([own.numel()]), [counts])
            found[name] = max(found.get(name, 0), _outside(own, others), by_count)
    return found


def _outside(own: Tensor, others: list[Tensor]) -> float:
    ends = [each.double().nan_to_num(0, 0, 0).aminmax() for each in others if each.numel() and not each.is_complex()]
    if not (ends and own.numel()) or own.is_complex():
        return 0
    low = min(float(end.min) for end in ends)
    high = max(float(end.max) for end in ends)
    values = own.double()
    if any(not each.isfinite().all() for each in others):  # then that is how the field marks its gaps
        values = values.nan_to_num(low, low, low)
    values = values.nan_to_num(_HUGE)
    distance = max(float(values.max()) - high, low - float(values.min()), 0)
    width = high - low or max(abs(high), 1)
    return distance / width
