"""Which row of a recorded batch is which dataset item, shown by comparing it with each item collated alone."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from torch import Tensor

from .._ops.layout import Layout, is_equal
from .samples import Items

_MOST = 0.75  # of the other rows must be their items in a field, for that field to count as not random


class Matcher:
    """Owns the parts of each row and of each item."""

    def __init__(self, layout: Layout, items: Items) -> None:
        self._layout = layout
        self._items = items
        self._rows = [_parts(layout, row) for row in range(layout.size)]
        self._alone = [{} if batch is None else _parts(layout.of_one(batch), 0) for batch in items.alone]

    def row_of(self, item: int) -> int | None:
        """The row that is most like it, and of several such its place in the sampler's list. Packed items have none.

        Only steady fields count. Collated alone, every item has the offset 0, as the first row has.
        """
        scores = [sum(self._is(row, item, name) for name in self._steady) for row in range(self._layout.size)]
        best = [row for row, score in enumerate(scores) if score == max(scores)]
        return item if item in best else best[0] if len(best) == 1 else None

    def is_refuted(self, row: int) -> bool:
        """For a batch that torch stacked. A dataset may have given another item in place of one that failed to load."""
        others = [other for other in range(self._layout.size) if other != row]
        steady = [
            name for name in self._rows[row] if sum(self._is(at, at, name) for at in others) >= _MOST * len(others)
        ]
        own = [name for name in self._rows[row] if self._is(row, row, name) and _is_telling(self._rows[row][name])]
        is_identified = any(not any(self._is(row, other, name) for other in others) for name in own)
        return bool(others) and not is_identified and not all(self._is(row, row, name) for name in steady)

    def is_whole(self, row: int, item: int, paths: Iterable[str] | None = None) -> bool:
        """In these fields, or in all."""
        names = self._rows[row] if paths is None else map(self._layout.field_of, paths)
        return all(self._is(row, item, name) for name in names)

    def item_in(self, row: int) -> int | None:
        """The only item that the row is, in all the fields that are not random."""
        found = [item for item in range(self._items.size) if all(self._is(row, item, name) for name in self._steady)]
        return found[0] if len(found) == 1 and self._steady and self._keeps_items_apart() else None

    @cached_property
    def _steady(self) -> list[str]:
        rows = range(self._layout.size)
        items = range(self._items.size)
        matched = {name: sum(any(self._is(r, i, name) for i in items) for r in rows) for name in self._rows[0]}
        return [name for name, count in matched.items() if count >= _MOST * len(rows)]

    def _keeps_items_apart(self) -> bool:
        """Mixing and packing put parts of one item into another's row."""
        if (batch := self._items.with_seats({})) is None:
            return set(self._steady) == self._rows[0].keys()
        again = self._layout.of_one(batch)
        rows = [_parts(again, row) for row in range(self._layout.size)]
        return all(any(all(_holds(p, one.get(name)) for name, p in row.items()) for one in self._alone) for row in rows)

    def _is(self, row: int, item: int, name: str) -> bool:
        return _holds(self._rows[row].get(name), self._alone[item].get(name))


def _parts(layout: Layout, row: int) -> dict[str, Any]:
    return {layout.field_of(path): part for path, part in layout.parts(row).items()}


def _is_telling(part: Any) -> bool:
    """A label may match by chance."""
    return isinstance(part, str) or (isinstance(part, Tensor) and (part.numel() > 2 or part.is_floating_point()))


def _holds(row: Any, alone: Any) -> bool:
    """Whether the row is that, perhaps padded at one end."""
    if not (isinstance(row, Tensor) and isinstance(alone, Tensor)):
        return alone is not None and is_equal(row, alone)
    if row.dim() != alone.dim() or row.shape == alone.shape:
        return is_equal(row, alone)
    corners = [slice(size) for size in alone.shape], [slice(-size, None) for size in alone.shape]
    return any(is_equal(row[tuple(corner)], alone) for corner in corners)
