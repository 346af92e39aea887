"""Show that a witnessed operand is a field of a batch: the whole operand must match, not only its bad value."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path

import torch
from torch import Tensor

from .._bundle import tensorfile
from .._bundle.containers import ROOT, is_within
from .._bundle.manifest import BARE, Feed, Manifest, StepInfo
from .._ops.layout import is_equal
from .._ops.reduction import reduced
from .._ops.table_fields import as_fields
from .._report.model import BatchField
from .fault import WitnessedFault, operands_like, unexpanded

_MOST_DIMS = 4  # that are tried in every order
_MOST_COLUMNS = 8
_MOST_WINDOWS = 1024
_FEWEST_ELEMENTS = 4  # of a slice, which could otherwise match by chance


@dataclass(frozen=True)
class Match:
    """Where in a step's batch the operand came from."""

    info: StepInfo
    inputs: list[str]  # each field that matches
    offending: Tensor  # a mask over the first of them
    values: Tensor  # the bad elements
    may_be_chance: bool  # the operand is one number, which a counter or a position may share with the field

    @property
    def feed(self) -> Feed | None:
        return next((feed for feed in self.info.feeds if is_within(self.inputs[0], feed.path)), None)

    @property
    def rows(self) -> list[int] | None:
        """The samples with a bad element, where the field is known to have a row for each."""
        feed = self.feed
        mask = self.offending
        if feed and feed.size == 1:
            return [0]
        if feed is None or not (feed.default_collate and mask.dim() and len(mask) == feed.size):
            return None
        return list(mask.nonzero()[:, 0].unique().tolist())


def find_in_batch(finding: WitnessedFault, folder: Path, manifest: Manifest) -> Match | None:
    """Find the field of a recorded batch that the operand came from.

    If only the loop's fetches are seen, it may have fetched ahead, so earlier batches are tried too.
    """
    if finding.serial is None or finding.violation.value is None:
        return None
    is_bare = manifest.setup.loop == BARE
    for info in reversed(manifest.steps):
        if info.serial == finding.serial or (is_bare and info.serial < finding.serial):
            tensors = tensorfile.read(folder / info.file)[0]
            masks = {name: offending_in(field, finding) for name, field in tensors.items() if name.startswith(ROOT)}
            inputs = [name for name, mask in masks.items() if mask is not None]
            if inputs:
                mask = masks[inputs[0]]
                assert mask is not None
                return Match(info, inputs, mask, tensors[inputs[0]][mask], _may_be_chance(finding))
    return None


def fields_given(fault: WitnessedFault, match: Match, folder: Path, manifest: Manifest) -> list[BatchField]:
    """Return the fields of the same loader that the failing table was seen to be given, in this step or the last."""
    assert manifest.cause.witness_log is not None
    near = replace(manifest, steps=[info for info in manifest.steps if 0 <= match.info.serial - info.serial <= 1])
    used = []
    for whole in operands_like(fault, manifest.cause.witness_log):
        other = find_in_batch(whole, folder, near)
        is_same_loader = other and other.feed and match.feed and other.feed.loader == match.feed.loader
        if other and is_same_loader and not other.may_be_chance:
            used.append((other.inputs[0], other.offending))
    return as_fields(used)


def _may_be_chance(finding: WitnessedFault) -> bool:
    """Whether the operand is one repeated number that need not come from the batch. A loss's labels always do."""
    is_label = finding.violation.rule == "label_out_of_range" and finding.op != "one_hot"
    return not is_label and finding.reduction is None and len(finding.violation.operand.unique()) == 1


def offending_in(field: Tensor, finding: WitnessedFault) -> Tensor | None:
    """Mask the bad elements in the field, if the operand is that field up to a cast, reshape, transpose or slice.

    Labels that were shifted for a causal loss match too.
    """
    violation = finding.violation
    if field.dtype == torch.bool or field.is_complex():
        return None
    values = field.to(violation.operand.dtype).flatten()
    if not holds(values, violation.operand[violation.offending][:1]):
        return None
    places = torch.arange(field.numel()).view(field.shape)
    find = _by_whole_operand if finding.reduction is None else _by_reduction
    found = find(values, places, finding)
    if found is None:
        return None
    return torch.zeros(field.numel(), dtype=torch.bool).index_fill(0, found, True).view(field.shape)


def holds(field: Tensor, bad_values: Tensor) -> bool:
    """Whether the field has any of the bad values."""
    values = field.double()
    wanted = bad_values.double()
    return bool(torch.isin(values, wanted).any() or (wanted.isnan().any() and values.isnan().any()))


def _by_whole_operand(values: Tensor, places: Tensor, finding: WitnessedFault) -> Tensor | None:
    """Return the places in the field of the operand's bad elements, if the whole operand matches."""
    operand, offending = map(Tensor.flatten, unexpanded(finding.violation))
    rows = len(places) if places.dim() else 1
    is_distinctive = len(operand) >= min(_FEWEST_ELEMENTS, rows) and len(operand.unique()) > 1
    if places.numel() == len(operand) and places.dim() and places.shape[-1] > 1:
        # A causal loss drops each row's first label, and pads its end.
        shifted = operand.view(places.shape)[..., :-1].flatten()
        bad = offending.view(places.shape)[..., :-1].flatten()
        moved = places[..., 1:].flatten()
        if is_distinctive and bad.any() and is_equal(values[moved], shifted):
            return moved[bad]
    if not is_distinctive and places.numel() != len(operand):
        return None
    for part in _parts(places, len(operand)):
        dims = range(part.dim())
        for order in permutations(dims) if len(dims) <= _MOST_DIMS else [dims]:
            flat = part.permute(tuple(order)).flatten()
            if is_equal(values[flat], operand):
                return flat[offending]
    return None


def _by_reduction(values: Tensor, places: Tensor, finding: WitnessedFault) -> Tensor | None:
    """Return the places of the bad elements if a reduced operand matches. Only integers have an exact reduction."""
    if values.is_floating_point() or finding.reduction is None:
        return None
    shifted = [places[..., 1:]] if places.numel() == finding.size and finding.ignored is not None else []
    for part in (*_parts(places, finding.size), *shifted):
        flat = part.flatten()
        if len(flat) and reduced(values[flat], finding.ignored, by_row=False).equal(finding.reduction):
            violation = finding.violation
            return flat[torch.isin(values[flat].long(), violation.operand[violation.offending])]
    return None


def _parts(places: Tensor, size: int, may_pick: bool = True) -> Iterator[Tensor]:
    """Yield the parts with `size` elements: the whole, a slice along one dim, or such a part of one column."""
    if places.numel() == size:
        yield places
    if places.numel() <= size:
        return
    for dim, length in enumerate(places.shape):
        width = size * length / places.numel()
        if width == math.floor(width):
            starts = range(min(length - int(width) + 1, _MOST_WINDOWS))
            yield from (places.narrow(dim, start, int(width)).squeeze() for start in starts)
        elif may_pick and dim and length <= _MOST_COLUMNS:
            for column in places.unbind(dim):
                yield from _parts(column, size, may_pick=False)
