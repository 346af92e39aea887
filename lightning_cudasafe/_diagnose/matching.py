"""Which row of a recorded batch is which dataset item, shown by comparing it with each item collated alone."""

from collections.abc import Iterable
from functools import cached_property

from torch import Tensor

from .._ops.layout import Layout, is_equal
from .samples import Items

_STEADY_SHARE = 0.75  # of the rows must match their items in a field, for it to count as steady and not random


class Matcher:
    """Compares the rows of a batch with its items, field by field."""

    def __init__(self, layout: Layout, items: Items) -> None:
        self._layout = layout
        self._items = items
        self._rows = [_parts(layout, row) for row in range(layout.size)]
        self._alone = [{} if batch is None else _parts(layout.of_one(batch), 0) for batch in items.alone]

    def row_of(self, item: int) -> int | None:
        """Return the row that is most like the item, or None if there is no single one, as for packed items.

        A tie goes to the item's place in the sampler's list. Only steady fields count: collated alone, every item has
        the offset 0, as the first row has.
        """
        scores = [sum(self._matches(row, item, name) for name in self._steady) for row in range(self._layout.size)]
        best = [row for row, score in enumerate(scores) if score == max(scores)]
        if item in best:
            return item
        return best[0] if len(best) == 1 else None

    def is_refuted(self, row: int) -> bool:
        """Whether a row of a batch that torch stacked is shown not to be the item at its place.

        A dataset may have given another item in place of one that failed to load.
        """
        others = [other for other in range(self._layout.size) if other != row]
        steady = [
            name
            for name in self._rows[row]
            if sum(self._matches(at, at, name) for at in others) >= _STEADY_SHARE * len(others)
        ]
        own = [name for name in self._rows[row] if self._matches(row, row, name) and _is_telling(self._rows[row][name])]
        is_identified = any(not any(self._matches(row, other, name) for other in others) for name in own)
        return bool(others) and not is_identified and not all(self._matches(row, row, name) for name in steady)

    def is_whole(self, row: int, item: int, paths: Iterable[str] | None = None) -> bool:
        """Whether the row is the item in the fields at `paths`, or by default in all fields."""
        names = self._rows[row] if paths is None else map(self._layout.field_of, paths)
        return all(self._matches(row, item, name) for name in names)

    def item_in(self, row: int) -> int | None:
        """Return the item that the row matches in all steady fields, if there is exactly one."""
        found = [
            item for item in range(self._items.size) if all(self._matches(row, item, name) for name in self._steady)
        ]
        return found[0] if len(found) == 1 and self._steady and self._keeps_items_apart() else None

    @cached_property
    def _steady(self) -> list[str]:
        """The fields in which most rows match an item, and which therefore are not random."""
        rows = range(self._layout.size)
        items = range(self._items.size)
        matched = {name: sum(any(self._matches(r, i, name) for i in items) for r in rows) for name in self._rows[0]}
        return [name for name, count in matched.items() if count >= _STEADY_SHARE * len(rows)]

    def _keeps_items_apart(self) -> bool:
        """Whether each row comes from one item. Mixing and packing put parts of one item into another's row."""
        batch = self._items.with_replacements({})
        if batch is None:
            return set(self._steady) == self._rows[0].keys()

        def is_one_item(row: dict[str, object]) -> bool:
            return any(all(_holds(part, item.get(name)) for name, part in row.items()) for item in self._alone)

        again = self._layout.of_one(batch)
        return all(is_one_item(_parts(again, row)) for row in range(self._layout.size))

    def _matches(self, row: int, item: int, name: str) -> bool:
        return _holds(self._rows[row].get(name), self._alone[item].get(name))


def _parts(layout: Layout, row: int) -> dict[str, object]:
    return {layout.field_of(path): part for path, part in layout.parts(row).items()}


def _is_telling(part: object) -> bool:
    """Whether a match in this part identifies an item. A label may match by chance."""
    return isinstance(part, str) or (isinstance(part, Tensor) and (part.numel() > 2 or part.is_floating_point()))


def _holds(row: object, alone: object) -> bool:
    """Whether the row's part equals that of an item collated alone, apart from padding at one end."""
    if not (isinstance(row, Tensor) and isinstance(alone, Tensor)):
        return alone is not None and is_equal(row, alone)
    if row.dim() != alone.dim() or row.shape == alone.shape:
        return is_equal(row, alone)
    corners = [slice(size) for size in alone.shape], [slice(-size, None) for size in alone.shape]
    return any(is_equal(row[tuple(corner)], alone) for corner in corners)
