"""Search a batch for the samples whose replacement cures the step: among its items if possible, or else its rows.

Items are collated again for each trial, which serves graphs, packing, mixup, sorting and filtering. Swaps also work
where the trace is blind, as in NumPy or a custom kernel.
"""

from contextlib import suppress
from dataclasses import replace

from .._ops.layout import is_same_batch
from .samples import Items
from .suspect import Accused, Suspect
from .trials import Stopped

_COLLATE_SEEDS = (0, 1, 2)


def isolate(suspect: Suspect, hint: int | None = None) -> Suspect:
    """Return the suspect with its `accused` samples filled in, if there are any. `hint` is a row to try first."""
    if suspect.is_certain and suspect.has_only_bad_rows:
        return suspect
    rows = suspect.traced_rows if hint is None else [hint]
    with suppress(Stopped):
        items = _items_if_they_fail(suspect)
        found = _among_items(suspect, items, rows) if items else None
        if found is None:
            found = _among_rows(suspect, rows)
        if found.accused:
            return found
    return _by_trace_alone(suspect)


def _items_if_they_fail(suspect: Suspect) -> Items | None:
    """Return the batch's items if, collated again, they give the recorded batch or the same failure.

    Under torch's own collate function the rows are the items as the run had them, which is better than a second
    reading.
    """
    recorded = suspect.batch
    items = None if recorded.feed.default_collate else recorded.items
    if items is None:
        return None
    for seed in _COLLATE_SEEDS:
        before = items.with_replacements({})
        items.seed = seed
        batch = items.with_replacements({})
        if batch is None or (seed and is_same_batch(batch, before)):
            break
        if is_same_batch(batch, recorded.batch):
            return items
        if recorded.feed.changed:  # without the loop's work on them, sound items may fail too
            break
        if suspect.run(batch, "collating the items again").repeats(suspect.case.failure):
            return items
    return None


def _among_items(suspect: Suspect, items: Items, rows: list[int] | None) -> Suspect | None:
    """Search the items. Returns None if the rows should be searched instead."""
    prover = suspect.prover_for(items)
    matcher = suspect.batch.matcher
    likely = [item for item in range(items.size) if suspect.holds_the_value(items, item)]
    if not likely and matcher:
        likely = [item for item in range(items.size) if matcher.row_of(item) in (rows or ())]
    if (proof := prover.prove(likely, certain=False)) is None:
        return suspect
    if not is_same_batch(items.with_replacements({}), suspect.batch.batch):
        again = items.readings[1:2]
        if not (again and prover.fails_among_replacements({item: (again[0], item) for item in proof.samples})):
            return None  # a random dataset may have spoiled this item now, and another one in the run
    row_of = {item: matcher.row_of(item) if matcher else None for item in proof.samples}
    accused = [Accused(item if row is None else row, item, row is not None) for item, row in row_of.items()]
    return replace(suspect, accused=sorted(accused, key=lambda each: each.position), proof=proof, prover=prover)


def _among_rows(suspect: Suspect, rows: list[int] | None) -> Suspect:
    if suspect.batch.rows is None or rows is None:
        return suspect
    prover = suspect.prover_for(suspect.batch.rows)
    if (proof := prover.prove(rows, certain=suspect.is_certain)) is None:
        return suspect
    accused = [Accused(row, suspect.batch.item_in(row)) for row in proof.samples]
    return replace(suspect, accused=accused, proof=proof, prover=prover)


def _by_trace_alone(suspect: Suspect) -> Suspect:
    """Accuse the rows that the trace has led to, if they are surely dataset items.

    A collate function other than torch's may have put one item's value into another's row, or made it up.
    """
    feed = suspect.batch.feed
    items = suspect.batch.items
    is_the_items = feed.default_collate or (items is not None and items.size == 1 and suspect.holds_the_value(items, 0))
    if not (suspect.is_certain and is_the_items) or suspect.healthy_with_the_value:
        return suspect
    return replace(suspect, accused=[Accused(row, suspect.batch.item_in(row)) for row in suspect.traced_rows or ()])
