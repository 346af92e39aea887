"""Ask the census whether a bad index is common. If a table is a little too small, some sound record must fail first."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._capture.census import column_of
from .._replay.trial import Outcome
from .._trace.edits import copied
from .._trace.failure import Failure
from .._trace.layout import leaves_of
from .._trace.provenance import Hit
from .batches import LoaderBatch
from .finding import Finding
from .trials import Stopped

_COMMON, _FEWEST_ALIKE = 0.05, 3  # a share and a count of the other records
_MOST_COLUMNS = 4


class Prevalence:
    """The census holds only values, so trials must show that it is a value's size that makes the step fail."""

    def __init__(
        self,
        failure: Failure,
        hit: Hit,
        batch: LoaderBatch,
        healthy: Sequence[LoaderBatch],
        run: Callable[[Any, str], Outcome],
    ) -> None:
        self._failure, self._hit, self._batch, self._run = failure, hit, batch, run
        self._leaves, self._healthy = leaves_of(batch.batch), healthy

    @cached_property
    def _peers(self) -> list[dict[str, Tensor]]:
        return [leaves_of(peer.batch) for peer in self._healthy]

    def models_fault(self, field: str) -> Finding | None:
        """`field` is what one record calls the hit's tensor."""
        value, size, hit = self._failure.value, self._failure.size, self._hit
        if not (size and isinstance(value, int) and size <= value < 2 * size) or self._may_be_this_batchs(size):
            return None
        leaf = self._leaves[hit.path]
        columns = hit.mask.nonzero()[:, -1].unique().tolist() if leaf.dim() > 1 else []
        for column in (None, *columns[:_MOST_COLUMNS]):  # each may have a table of its own
            others = self._batch.largest_in_other_records(column_of(field, column))
            if not others:
                continue
            own = int(_values(leaf, column)[_column(hit.mask, column).flatten()].max())
            near = sorted(each for each in others if each < own + 2 * size - value)  # the rest are bad records too
            needed = max(math.ceil(_COMMON * len(others)), _FEWEST_ALIKE)
            if len(near) < needed:
                continue
            least = size if hit.copied else min(near[-needed], own)
            if near[-needed] >= least and self._is_too_large(least, column):
                explanation = (
                    f"{sum(each >= least for each in near)} of {len(others)} records that the run had not reached "
                    f"also have {least} or more in {column_of(hit.path, column)}: "
                    "the model does not fit the data, and no one sample is at fault."
                )
                return Finding("model", explanation, lead=hit)
        return None

    def _may_be_this_batchs(self, size: int) -> bool:
        """If the size is one that the batch was padded to, another record has another."""
        padded = [path for path, leaf in self._leaves.items() if size in leaf.shape[1:]]
        return any(path in peer and size not in peer[path].shape[1:] for path in padded for peer in self._peers)

    def _is_too_large(self, least: int, column: int | None) -> bool:
        """Whether `least` fails where the bad values are, and only smaller values pass."""
        hit, leaf = self._hit, self._leaves[self._hit.path]
        healthy = [_values(peer[hit.path], column) for peer in self._peers if hit.path in peer]
        if any((values >= least).any() for values in healthy):
            return False
        bystanders = _values(leaf, column)[~_column(hit.mask, column).flatten()]
        smaller = torch.cat([*healthy, bystanders[bystanders < least]])
        try:
            if not (hit.copied or self._run_capped(least, column).fails_like(self._failure)):
                return False
            control = self._run_capped(int(smaller.max()) if smaller.numel() else min(0, least - 1), column)
        except Stopped:
            return hit.copied
        if control.fails_like(self._failure):  # a copied value is surely a cause, so there is a second one
            return hit.copied
        return not (control.passed and (bystanders >= least).any())

    def _run_capped(self, most: int, column: int | None) -> Outcome:
        batch = copied(self._batch.batch)
        leaf, mask = (_column(each, column) for each in (leaves_of(batch)[self._hit.path], self._hit.mask))
        leaf.masked_fill_(mask & (leaf > most), most)
        return self._run(batch, "trying a smaller value")


def _column(tensor: Tensor, column: int | None) -> Tensor:
    return tensor if column is None else tensor[..., column : column + 1]


def _values(tensor: Tensor, column: int | None) -> Tensor:
    return _column(tensor, column).flatten().long()
