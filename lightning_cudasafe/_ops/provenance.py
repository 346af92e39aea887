"""Follow the offending elements back along the tape, to batch elements and to where a NaN arose."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from .._report.model import Link, as_value
from . import nonfinite
from .flow import Part, flow
from .ops import draws, tensors_in, uses_only_shape
from .sites import Site
from .tape import StorageKey, Tape, TapedStep, TapeEntry, key


@dataclass(frozen=True)
class Hit:
    """Elements of one batch tensor that reached the failing op."""

    serial: int
    path: str
    mask: Tensor
    exact: bool  # every op on the way was followed element by element
    copied: bool  # and none of them changed the value
    nonfinite: bool
    chain: list[Link]
    element: tuple[int, ...]  # where the chain begins
    # If several elements went into the bad value, there is a hit here for each, and `chain` names no element.
    candidates: tuple["Hit", ...] = ()

    @property
    def holds_the_value(self) -> bool:
        """Whether these elements are the bad value itself, so that neither weights nor draws had a part in it."""
        return self.copied or self.nonfinite


@dataclass(frozen=True)
class Start:
    """Where a NaN or infinity first arose."""

    serial: int
    site: Site
    is_overflow: bool
    given: str | None  # what the op was given, in words


@dataclass(frozen=True)
class Trace:
    """Where the offending elements came from."""

    hits: list[Hit]  # newest step first
    origin: Start | None
    state: list[str]  # the module's tensors that the value was already in when the tape began
    poisoned: bool  # whether it was non-finite there
    random: bool


@dataclass(frozen=True)
class _Path:
    """How a storage's wanted elements lead to the failing op."""

    links: tuple[Link, ...] = ()
    exact: bool = True
    copied: bool = True
    nonfinite: bool = False  # they are wanted for being NaN or infinite, and do not just happen to be

    def joined(self, other: "_Path") -> "_Path":
        links = other.links if other.nonfinite and not self.nonfinite else self.links
        return _Path(links, self.exact and other.exact, self.copied and other.copied, self.nonfinite or other.nonfinite)


_MOST_ROUTES = 8
_MOST_CANDIDATES = 16  # a value that more elements went into is a total, and its largest term is shown
_COPYING = {"to", "clone", "copy", "cat", "stack", "index", "index_select", "gather", "masked_select", "repeat"}
_COPYING |= {"flip", "roll", "constant_pad_nd", "sort", "where", "masked_fill", "index_put", "pack_padded_sequence"}


@torch.no_grad()
def trace(
    tape: Tape, length: int, seeds: list[Part], state: Iterable[tuple[str, Tensor]], *, are_bad_values: bool
) -> Trace:
    """Find where the elements `seeds` came from. The failing op follows the last step's first `length` entries.

    `are_bad_values` is False if the failure names no bad value, so that the seeds are just what the op was given.
    The walk undoes the tape's in-place writes, so a tape can be traced only once.
    """
    named = [(name, tensor, tape.known_key(tensor)) for name, tensor in state]
    weights = {known for _, tensor, known in named if known and isinstance(tensor, nn.Parameter)}
    from_batch = _derived_from_batches(tape.steps, weights)
    everything = _Walk(seeds, weights, from_batch, are_bad_values)
    # These follow one element, each by one route, so that the values along a chain belong together.
    routes: list[_Walk] = []
    one = _first_element(seeds) if are_bad_values else seeds
    routes.append(_Walk(one, weights, from_batch, are_bad_values, routes))
    last = tape.steps[-1]
    for entry in reversed(last.entries[length:]):
        entry.undo()
    hits = []
    for step in reversed(tape.steps):
        for entry in reversed(step.entries[:length] if step is last else step.entries):
            taken = [(walk, walk.take(entry)) for walk in (everything, *routes)]
            entry.undo()
            for walk, outputs in taken:
                for output in outputs:
                    walk.pass_through(entry, output, step.serial)
        for path, leaf in step.leaves.items():
            if hit := _hit(step.serial, path, leaf, everything, routes):
                hits.append(hit)
    ends = [(name, known) for name, _, known in named if known and everything.reaches(known)]
    poisoned = any(known in everything.poisoned for _, known in ends)
    came_in_batch = any(hit.nonfinite for hit in hits)
    origin = None if poisoned or came_in_batch else everything.origin
    return Trace(hits, origin, [name for name, _ in ends], poisoned, everything.random)


def _derived_from_batches(steps: list[TapedStep], weights: set[StorageKey]) -> set[StorageKey]:
    derived = {key(leaf) for step in steps for leaf in step.leaves.values()}
    for entry in (entry for step in steps for entry in step.entries):
        operands = tensors_in(list(entry.arguments.values()))
        if not uses_only_shape(entry.name) and any(key(operand) in derived for operand in operands):
            derived |= {key(output) for output in entry.outputs} - weights
    return derived


def _first_element(seeds: list[Part]) -> list[Part]:
    operand, mask = seeds[0]
    return [(operand, mask & (mask.flatten().cumsum(0).view(mask.shape) == 1))]


def _hit(serial: int, path: str, leaf: Tensor, everything: "_Walk", routes: list["_Walk"]) -> Hit | None:
    """Describe the elements of this batch tensor that the walks have reached, if there are any."""
    mask = everything.wanted_in(leaf)
    if mask is None:
        return None
    route = everything.paths[key(leaf)]
    mask = mask & ~leaf.isfinite() if route.nonfinite else mask
    if not mask.any():
        return None

    def starting_at(element: tuple[int, ...], way: _Path) -> Hit:
        value = None if leaf.is_complex() else as_value(leaf[element].item())
        chain = [Link(f"{path}{list(element) or ''}", value), *way.links]
        return Hit(serial, path, mask, route.exact, route.copied, route.nonfinite, chain, element)

    masks = ((walk.wanted_in(leaf), walk) for walk in routes)
    reached = [(wanted, walk.paths[key(leaf)]) for wanted, walk in masks if wanted is not None]
    shown, way = reached[0] if reached else (mask, route)
    hit = starting_at(_largest(leaf, shown), way)
    terms = _terms(reached) if everything.are_bad_values and not (route.copied or route.nonfinite) else {}
    if len(terms) < 2:
        return hit
    candidates = tuple(starting_at(element, way) for element, way in terms.items())
    return replace(hit, chain=[Link(path, None), *_common_end(list(terms.values()))], candidates=candidates)


def _largest(leaf: Tensor, mask: Tensor) -> tuple[int, ...]:
    """Return the place of the masked element that has the largest magnitude."""
    magnitude = leaf.abs() if leaf.is_complex() else leaf.double().abs()
    flat_index = magnitude.nan_to_num(math.inf).masked_fill(~mask, -1).argmax()
    position = torch.unravel_index(flat_index, leaf.shape or (1,))
    return tuple(map(int, position))[: leaf.dim()]


def _terms(reached: list[tuple[Tensor, _Path]]) -> dict[tuple[int, ...], _Path]:
    """Return the few elements that are known to have gone into the bad value, each with its way there."""
    terms: dict[tuple[int, ...], _Path] = {}
    for mask, way in reached:
        if way.exact and mask.sum() <= _MOST_CANDIDATES:
            for element in mask.nonzero().tolist():
                terms.setdefault(tuple(element), way)
    return terms


def _common_end(ways: list[_Path]) -> list[Link]:
    shared: list[Link] = []
    for links in zip(*(reversed(way.links) for way in ways), strict=False):
        if any(link != links[0] for link in links):
            break
        shared.insert(0, links[0])
    return shared


@dataclass(frozen=True)
class _WantedOutput:
    """The wanted elements of one of an op's outputs."""

    index: int
    mask: Tensor
    values: Tensor  # of the wanted elements
    path: _Path


@dataclass
class _Walk:
    """One walk back along the tape. The elements that it has yet to explain are called wanted."""

    seeds: list[Part]
    weights: set[StorageKey]
    from_batch: set[StorageKey]
    are_bad_values: bool
    # The list that this walk is in, if it follows a single route. A second route into a storage adds a walk to it.
    routes: list["_Walk"] | None = None
    wanted: dict[StorageKey, Tensor] = field(default_factory=dict)  # a mask over each whole storage
    paths: dict[StorageKey, _Path] = field(default_factory=dict)
    poisoned: set[StorageKey] = field(default_factory=set)
    origin: Start | None = None
    random: bool = False

    def __post_init__(self) -> None:
        for operand, mask in self.seeds:
            is_nonfinite = self.are_bad_values and not operand[mask].isfinite().all()
            self._want(operand, mask, _Path(copied=self.are_bad_values, nonfinite=is_nonfinite))

    def reaches(self, storage: StorageKey) -> bool:
        return storage in self.wanted and bool(self.wanted[storage].any())

    def wanted_in(self, tensor: Tensor) -> Tensor | None:
        if key(tensor) not in self.wanted or not tensor.numel():
            return None
        mask = _laid_out_like(tensor, self.wanted[key(tensor)])
        return mask.clone() if mask.any() else None

    def take(self, entry: TapeEntry) -> list[_WantedOutput]:
        """Remove and return the wanted elements that this entry wrote. Call it before undoing the entry."""
        outputs = []
        for index, tensor in enumerate(entry.outputs):
            if (mask := self.wanted_in(tensor)) is not None:
                outputs.append(_WantedOutput(index, mask, tensor[mask], self.paths[key(tensor)]))
                _laid_out_like(tensor, self.wanted[key(tensor)]).fill_(False)
                if not self.reaches(key(tensor)):
                    del self.wanted[key(tensor)], self.paths[key(tensor)]
                    self.poisoned.discard(key(tensor))
        return outputs

    def pass_through(self, entry: TapeEntry, output: _WantedOutput, serial: int) -> None:
        """Want the elements of the entry's operands that this output came from."""
        found = flow(entry, output.index, output.mask)
        self.random |= draws(entry.op, entry.arguments)
        makes_integers = not (output.values.is_floating_point() or output.values.dtype == torch.bool)
        values = nonfinite.sources(entry, found, output.values) if output.path.nonfinite or makes_integers else []
        is_nonfinite = bool(values)
        if output.path.nonfinite and nonfinite.starts_at(entry, output.values, values):
            # The walk goes backwards, so the earliest one stays.
            is_overflow = nonfinite.is_overflow(entry, found, output.values)
            given = nonfinite.given(entry, found, output.mask, output.values)
            self.origin = Start(serial, entry.site, is_overflow, given)
        # Every batch has shaped the weights a little, so only what is non-finite is followed into them.
        values = values or [(t, mask) for t, mask in found.values if mask.any() and key(t) not in self.weights]
        unchanged = entry.name in _COPYING and not _rounds(entry, values, output.values)
        links = output.path.links if unchanged else (_link(entry, output.values), *output.path.links)
        exact = output.path.exact and found.exact
        copied = exact and unchanged and output.path.copied
        for operand, mask in values:
            self._want(operand, mask, _Path(links, exact, copied, is_nonfinite))
        if not any(key(operand) in self.from_batch for operand, _ in values):  # a constant, which the batch chose
            for operand, mask in found.choices:
                self._want(operand, mask, _Path((_link(entry, output.values), *output.path.links), exact, False))

    def _want(self, tensor: Tensor, mask: Tensor, path: _Path) -> None:
        if not mask.any():
            return
        storage = key(tensor)
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        known = self.paths.get(storage)
        if self.routes is not None and known and known.links != path.links and not path.nonfinite:
            is_in_batch = storage in self.from_batch
            if self.are_bad_values and is_in_batch and path.exact and len(self.routes) < _MOST_ROUTES:
                other = _Walk([], self.weights, self.from_batch, self.are_bad_values, self.routes)
                other._want(tensor, mask, path)
                self.routes.append(other)
            return
        wanted = self.wanted.setdefault(storage, torch.zeros(size, dtype=torch.bool))
        if tensor.is_contiguous():
            _laid_out_like(tensor, wanted).logical_or_(mask)
        else:  # its elements may overlap
            wanted[_laid_out_like(tensor, torch.arange(size))[mask]] = True
        self.paths[storage] = self.paths.get(storage, path).joined(path)
        if path.nonfinite and (storage in self.weights or tensor[mask].isnan().any()):  # a buffer's -inf is a mask
            self.poisoned.add(storage)


def _laid_out_like(tensor: Tensor, flat: Tensor) -> Tensor:
    """View `flat`, which has an element for each of the storage's, as `tensor` views that storage."""
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _link(entry: TapeEntry, values: Tensor) -> Link:
    name = f"{entry.site.forward_op} backward" if entry.site.backward else entry.name
    if entry.name == "to":
        name = str(values.dtype).removeprefix("torch.")
    alike = not values.is_complex() and bool(((values == values[0]) | values.isnan()).all())
    return Link(name, as_value(values[0].item()) if alike else None)


def _rounds(entry: TapeEntry, sources: list[Part], values: Tensor) -> bool:
    """Whether the op is a cast that changed the value."""
    if entry.name not in ("to", "copy") or not sources or values.is_complex():
        return False
    operand, mask = sources[0]
    before = operand[mask][0].item()
    after = values[0].item()
    return before != after and not (before != before and after != after)
