"""The failed op's precondition as a check of a batch's fields, which passes every healthy step.

A step may mask some values, so being out of range is not enough to make a record bad.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._bundle import revive
from .._bundle.containers import children, is_within, walk
from .._bundle.manifest import Feed, Manifest, StepInfo
from .._ops.edits import others_than
from .._ops.layout import leaves_of
from .._ops.ops import is_embedding
from .._ops.rules.fixes import MARKERS
from .._ops.table_fields import sequences_of_length
from .._report.model import BatchField, ValidRange, Value, as_value
from .._report.report import Report
from .._report.wording import listed
from .refusal import CannotScan

Route = tuple[str | None, ...]  # the suffixes of an expression, with None for each sample's place in a list

NOT_FINITE = "not finite"  # a kind of bad value

_HEALTHY_STEPS = 200
_MOST_FOR_PYTHON = 128
_MOST_MARKERS = 2  # values out of range that a step may be taken to mask


@dataclass(frozen=True)
class _Part:
    """One field, with the route that leads to it from one loader's batch."""

    field: BatchField
    route: Route
    width: int | None  # of its last dim, if only some columns are checked

    def tensors(self, batch: object) -> list[Tensor]:
        found = _tensors_at(batch, self.route)
        if self.field.columns is None:
            return found
        if any(each.shape[-1:] != (self.width,) for each in found):
            raise CannotScan(f"the step takes some columns of {self.field.path}, whose width varies")
        return [each[..., self.field.columns] for each in found]


@dataclass(frozen=True)
class FieldCheck:
    """A check of the fields that index one table. `root` is the part of a step's batch that their loader gives."""

    root: str
    parts: tuple[_Part, ...]
    valid: ValidRange | None  # None if any finite value will do
    takes_integers: bool
    allowed: tuple[float, ...] = ()
    bounds: tuple[tuple[Route, int], ...] = ()  # the dims of the batch that may be what the fields index

    def __str__(self) -> str:
        fields = " and ".join(str(part.field) for part in self.parts)
        others = f" or {listed([f'{each:g}' for each in self.allowed])}" if self.allowed else ""
        return f"{fields} {'are' if self.parts[1:] else 'is'} {self.valid or 'finite'}{others}"

    def fields(self, batch: object) -> list[Tensor]:
        """Return the batch's tensors that are checked, or an empty list if it has no such field."""
        return [tensor for part in self.parts for tensor in part.tensors(batch)]

    def offending(self, field: Tensor) -> Tensor | None:
        """Return a mask of the bad elements, or None if there are none."""
        if not field.numel():
            return None
        field = field if field.is_floating_point() or field.dtype == torch.int64 else field.long()
        if self.valid is None:
            values = field
            valid = field.isfinite()
        else:
            low, high = _extremes(field)
            if self.valid.low <= low and high <= self.valid.high:
                return None
            values = field.trunc() if self.takes_integers and field.is_floating_point() else field
            valid = (values >= self.valid.low) & (values <= self.valid.high)
        for value in self.allowed:
            valid |= values == value
        return None if valid.all() else ~valid

    def fails(self, fields: list[Tensor]) -> bool:
        return any(self.offending(each) is not None for each in fields)

    def bad_values(self, fields: list[Tensor]) -> list[Value]:
        """Return a few of the bad values, including the smallest and the largest."""
        masks = map(self.offending, fields)
        found = [each[mask].unique() for each, mask in zip(fields, masks, strict=True) if mask is not None]
        return [as_value(value) for each in found for value in each[: _MOST_MARKERS + 1].tolist() + each[-1:].tolist()]

    def require_same_range(self, batch: object) -> None:
        """Raise CannotScan if the valid range may be a size of the batch, and this batch has another size."""
        for route, dim in self.bounds:
            if self.valid and any(
                each.dim() > dim and each.shape[dim] != self.valid.high + 1 for each in _tensors_at(batch, route)
            ):
                raise CannotScan("the valid range may be a size of the batch, which differs from one to the next")


def field_check(bundle: Path, manifest: Manifest, report: Report) -> FieldCheck:
    """Return a check that fails the culprit and passes healthy samples. This unpickles the bundle's batches."""
    culprit = report.culprit
    valid = report.valid
    is_nan = bool(report.chain) and isinstance(report.chain[0].value, str)
    if not (culprit and report.checked_fields):
        raise CannotScan("the bad value is not a field of the batch that has left a range")
    feed = manifest.feed_of(culprit)
    info = next(each for each in manifest.steps if each.step == culprit.step)
    whole = revive.load_step(bundle / info.file)["batch"]
    batch = dict(walk(whole))[feed.path]
    parts = tuple(_part(field, whole, feed) for field in report.checked_fields)
    check = FieldCheck(feed.path, parts, None, takes_integers=report.rule != "not_a_probability")
    if valid and not is_nan:
        bounds = tuple(_bounds(report, valid.high + 1, whole, feed))
        allowed = () if valid.ignored is None else (valid.ignored,)
        check = replace(check, valid=replace(valid, ignored=None), allowed=allowed, bounds=bounds)
    guilty = check.fields(batch)
    if not check.fails(guilty):
        raise CannotScan(f"{culprit.inputs[0]} does not hold the bad value as the loader gives it")
    # Without a proof, nothing shows that the batch's other samples would have passed the calls after the fault.
    samples = culprit.samples if culprit.confirmed else None
    healthy = [each[others_than(samples, len(each))] for each in guilty if samples and _has_rows(each, feed)]
    for earlier in _healthy_batches(bundle, manifest, info, feed):
        check.require_same_range(earlier)
        healthy += check.fields(earlier)
    markers = set(check.bad_values(healthy))
    padding = sorted(each for each in markers if not isinstance(each, str) and (each < 0 or each in MARKERS))
    lenient = replace(check, allowed=(*check.allowed, *padding))
    if len(padding) == len(markers) <= _MOST_MARKERS and lenient.fails(guilty):
        return lenient
    raise CannotScan(f"healthy samples have values out of range in {culprit.inputs[0]} too, so it tells nothing")


def kind_of(value: Value, needed_size: int | None) -> object:
    """Return a key that is equal for bad values which a step would treat alike, since it may mask one kind.

    Each usual marker is a kind of its own, unless it lies among the values that a table of `needed_size` would take.
    """
    if isinstance(value, str):
        return NOT_FINITE
    if value in MARKERS and not 0 <= value < (needed_size or 0):
        return value
    return "negative" if value < 0 else "too large"


def _part(field: BatchField, whole: object, feed: Feed) -> _Part:
    path = field.path.replace("[*]", "[0]")
    width = leaves_of(whole)[path].shape[-1] if field.columns else None
    return _Part(field, _route(whole, feed, path), width)


def _healthy_batches(bundle: Path, manifest: Manifest, culprit: StepInfo, feed: Feed) -> Iterator[object]:
    for info in [each for each in manifest.steps if each.serial < culprit.serial][-_HEALTHY_STEPS:]:
        if any(each.path == feed.path for each in info.feeds):
            yield dict(walk(revive.load_step(bundle / info.file)["batch"])).get(feed.path)


def _route(whole: object, feed: Feed, target: str) -> Route:
    node = dict(walk(whole))[feed.path]
    path = feed.path
    route = list[str | None]()
    while True:
        for suffix, _, child in children(node):
            if is_within(target, path + suffix):
                route.append(None if _is_of_samples(node, feed) else suffix)
                node = child
                path += suffix
                break
        else:
            return tuple(route)


def _is_of_samples(node: Any, feed: Feed) -> bool:
    """Return whether the node is a list with one entry for each sample, as the targets of a detector are.

    A pair of inputs and labels in a batch of two is not such a list.
    """
    if feed.default_collate or type(node) not in (list, tuple) or len(node) != feed.size:
        return False
    kinds = {tuple((path, each.dtype, each.dim()) for path, each in leaves_of(part).items()) for part in node}
    return len(kinds) == 1


def _bounds(report: Report, size: int, whole: object, feed: Feed) -> Iterator[tuple[Route, int]]:
    """Yield the dims of the batch from which the valid range may come, if it is not a table's."""
    leaves = leaves_of(whole, feed.path)
    if report.rule == "label_out_of_range" and report.culprit and report.culprit.inputs[0] in leaves:
        for path in sequences_of_length(size, leaves, leaves[report.culprit.inputs[0]]):
            yield _route(whole, feed, path), 1
    elif report.rule == "index_out_of_range" and not is_embedding(report.op):
        for path, leaf in leaves.items():
            for dim, length in enumerate(leaf.shape):
                if length == size and (dim or length != feed.size):
                    yield _route(whole, feed, path), dim


def _extremes(field: Tensor) -> tuple[float, float]:
    """Return the smallest and the largest value. For a batch of labels, Python is quicker than torch."""
    if field.dim() == 1 and field.dtype == torch.int64 and len(field) <= _MOST_FOR_PYTHON:
        values = field.tolist()
        return min(values), max(values)
    low, high = field.aminmax()
    return low.item(), high.item()


def _tensors_at(batch: object, route: Route) -> list[Tensor]:
    nodes = [batch]
    for wanted in route:
        nodes = [child for node in nodes for suffix, _, child in children(node) if wanted in (None, suffix)]
    arrays = [
        torch.tensor(each.copy()) if isinstance(each, np.ndarray) and each.dtype.kind in "biuf" else each
        for each in nodes
    ]
    return [each for each in arrays if isinstance(each, Tensor)]


def _has_rows(field: Tensor, feed: Feed) -> bool:
    return feed.default_collate and field.dim() > 0 and len(field) == feed.size
