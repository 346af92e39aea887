"""Follow the offending elements back along the tape, to batch elements and to where a NaN arose."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from .._report.model import Link, as_value
from .flow import Flow, Part, flow
from .ops import draws, tensors_in
from .sites import Site
from .tape import Entry, Key, Tape, TapedStep, key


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


@dataclass(frozen=True)
class Trace:
    hits: list[Hit]  # newest step first
    origin: tuple[int, Site] | None
    state: list[str]  # the module's tensors that the value was already in when the tape began
    poisoned: bool  # whether it was non-finite there
    random: bool


@dataclass(frozen=True)
class _Path:
    """How a storage's wanted elements lead to the failing op."""

    links: tuple[Link, ...] = ()
    exact: bool = True
    copied: bool = True


_COPYING = {"to", "clone", "copy", "cat", "stack", "index", "index_select", "gather", "masked_select", "repeat"}
_COPYING |= {"flip", "roll", "constant_pad_nd", "sort", "where", "masked_fill", "index_put", "pack_padded_sequence"}


@torch.no_grad()
def trace(
    tape: Tape, length: int, seeds: list[Part], state: Iterable[tuple[str, Tensor]], *, are_bad_values: bool
) -> Trace:
    """Walk back from the last step's first `length` entries. This undoes the steps, so it works once.

    Unless `are_bad_values`, the seeds are only what the op was given.
    """
    named = [(name, tensor, tape.known_key(tensor)) for name, tensor in state]
    weights = {known for _, tensor, known in named if known and isinstance(tensor, nn.Parameter)}
    from_batch = _derived_from_batches(tape.steps, weights)
    # The second follows one element, so that the values along a chain belong together.
    everything = _Slice(seeds, weights, from_batch, are_bad_values)
    first = _Slice(_first_element(seeds) if are_bad_values else seeds, weights, from_batch, are_bad_values)
    last = tape.steps[-1]
    for entry in reversed(last.entries[length:]):
        entry.undo()
    hits = []
    for step in reversed(tape.steps):
        for entry in reversed(step.entries[:length] if step is last else step.entries):
            taken = [(walk, walk.take(entry)) for walk in (everything, first)]
            entry.undo()
            for walk, outputs in taken:
                for output in outputs:
                    walk.pass_through(entry, output, step.serial)
        hits += [hit for path, leaf in step.leaves.items() if (hit := _hit(step.serial, path, leaf, everything, first))]
    ends = [(name, known) for name, _, known in named if known and everything.reaches(known)]
    poisoned = any(known in everything.holds_nan for _, known in ends)
    came_in_batch = any(hit.nonfinite for hit in hits)
    origin = None if poisoned or came_in_batch else everything.origin
    return Trace(hits, origin, [name for name, _ in ends], poisoned, everything.random)


def _derived_from_batches(steps: list[TapedStep], weights: set[Key]) -> set[Key]:
    derived = {key(leaf) for step in steps for leaf in step.leaves.values()}
    for entry in (entry for step in steps for entry in step.entries):
        only_shape = entry.name.endswith("_like") or entry.name.startswith("new_")
        if not only_shape and any(key(operand) in derived for operand in tensors_in(list(entry.arguments.values()))):
            derived |= {key(output) for output in entry.outputs} - weights
    return derived


def _first_element(seeds: list[Part]) -> list[Part]:
    operand, mask = seeds[0]
    return [(operand, mask & (mask.flatten().cumsum(0).view(mask.shape) == 1))]


def _hit(serial: int, path: str, leaf: Tensor, everything: "_Slice", first: "_Slice") -> Hit | None:
    mask = everything.wanted_in(leaf)
    if mask is None:
        return None
    shown, walk = (mask, everything) if (one := first.wanted_in(leaf)) is None else (one, first)
    magnitude = leaf.abs() if leaf.is_complex() else leaf.double().abs()
    position = torch.unravel_index(magnitude.nan_to_num(math.inf).masked_fill(~shown, -1).argmax(), leaf.shape or (1,))
    where = [int(index) for index in position][: leaf.dim()]
    route = everything.paths[key(leaf)]
    value = None if leaf.is_complex() else as_value(leaf[tuple(where)].item())
    chain = [Link(f"{path}{where or ''}", value), *walk.paths[key(leaf)].links]
    return Hit(serial, path, mask, route.exact, route.copied, not leaf[mask].isfinite().all(), chain, tuple(where))


@dataclass(frozen=True)
class _Output:
    index: int
    mask: Tensor
    values: Tensor  # of the wanted elements
    path: _Path


@dataclass
class _Slice:
    seeds: list[Part]
    weights: set[Key]
    from_batch: set[Key]
    are_bad_values: bool
    wanted: dict[Key, Tensor] = field(default_factory=dict)  # a mask over each whole storage
    paths: dict[Key, _Path] = field(default_factory=dict)
    holds_nan: set[Key] = field(default_factory=set)
    origin: tuple[int, Site] | None = None
    random: bool = False

    def __post_init__(self) -> None:
        for operand, mask in self.seeds:
            self._want(operand, mask, _Path(copied=self.are_bad_values))

    def reaches(self, storage: Key) -> bool:
        return storage in self.wanted and bool(self.wanted[storage].any())

    def wanted_in(self, tensor: Tensor) -> Tensor | None:
        if key(tensor) not in self.wanted or not tensor.numel():
            return None
        mask = _laid_out_like(tensor, self.wanted[key(tensor)])
        return mask.clone() if mask.any() else None

    def take(self, entry: Entry) -> list[_Output]:
        """The wanted elements that this entry wrote. Call before undoing it."""
        outputs = []
        for index, tensor in enumerate(entry.outputs):
            if (mask := self.wanted_in(tensor)) is not None:
                outputs.append(_Output(index, mask, tensor[mask], self.paths[key(tensor)]))
                _laid_out_like(tensor, self.wanted[key(tensor)]).fill_(False)
                if not self.reaches(key(tensor)):
                    del self.wanted[key(tensor)], self.paths[key(tensor)]
                    self.holds_nan.discard(key(tensor))
        return outputs

    def pass_through(self, entry: Entry, output: _Output, serial: int) -> None:
        found = flow(entry, output.index, output.mask)
        self.random |= draws(entry.op, entry.arguments)
        values = _nonfinite_sources(entry, found, output.values)
        if _starts_nonfinite(entry, output.values, values):
            self.origin = (serial, entry.site)  # the walk goes backwards, so the earliest one stays
        # Every batch has shaped the weights a little, so only what is non-finite is followed into them.
        values = values or [(t, mask) for t, mask in found.values if mask.any() and key(t) not in self.weights]
        unchanged = entry.name in _COPYING and not _rounds(entry, values, output.values)
        links = output.path.links if unchanged else (_link(entry, output.values), *output.path.links)
        exact = output.path.exact and found.exact
        for operand, mask in values:
            self._want(operand, mask, _Path(links, exact, exact and unchanged and output.path.copied))
        if not any(key(operand) in self.from_batch for operand, _ in values):  # a constant, which the batch chose
            for operand, mask in found.choices:
                self._want(operand, mask, _Path((_link(entry, output.values), *output.path.links), exact, False))

    def _want(self, tensor: Tensor, mask: Tensor, path: _Path) -> None:
        if not mask.any():
            return
        storage, size = key(tensor), tensor.untyped_storage().nbytes() // tensor.element_size()
        wanted = self.wanted.setdefault(storage, torch.zeros(size, dtype=torch.bool))
        if tensor.is_contiguous():
            _laid_out_like(tensor, wanted).logical_or_(mask)
        else:  # its elements may overlap
            wanted[_laid_out_like(tensor, torch.arange(size))[mask]] = True
        known = self.paths.get(storage, path)
        self.paths[storage] = _Path(known.links, known.exact and path.exact, known.copied and path.copied)
        if tensor.is_floating_point() and tensor[mask].isnan().any():
            self.holds_nan.add(storage)


def _laid_out_like(tensor: Tensor, flat: Tensor) -> Tensor:
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _link(entry: Entry, values: Tensor) -> Link:
    name = f"{entry.site.op} backward" if entry.site.backward else entry.name
    if entry.name == "to":
        name = str(values.dtype).removeprefix("torch.")
    alike = not values.is_complex() and bool(((values == values[0]) | values.isnan()).all())
    return Link(name, as_value(values[0].item()) if alike else None)


def _rounds(entry: Entry, sources: list[Part], values: Tensor) -> bool:
    if entry.name not in ("to", "copy") or not sources or values.is_complex():
        return False
    operand, mask = sources[0]
    before, after = operand[mask][0].item(), values[0].item()
    return before != after and not (before != before and after != after)


def _nonfinite_sources(entry: Entry, found: Flow, values: Tensor) -> list[Part]:
    """The NaNs that explain these output values, or failing that the infinities."""
    floats = [(operand, mask) for operand, mask in found.values if operand.is_floating_point()]
    if values.is_floating_point() or values.is_complex():
        tests = [] if values.isfinite().all() else [Tensor.isnan, Tensor.isinf]
    else:  # an index made from a NaN is garbage, while argmax over a -inf mask is routine
        tests = [Tensor.isnan, Tensor.isinf] if entry.name == "to" else [Tensor.isnan]
    for test in tests:
        parts = [(operand, mask & test(operand)) for operand, mask in floats]
        if not found.exact and values.is_floating_point() and not any(mask.any() for _, mask in parts):
            parts = [(operand, test(operand)) for operand, _ in floats]  # batch norm mixes rows, for one
        if parts := [(operand, mask) for operand, mask in parts if mask.any()]:
            return parts
    return []


def _starts_nonfinite(entry: Entry, values: Tensor, sources: list[Part]) -> bool:
    if not values.is_floating_point() or values.isfinite().all():
        return False
    if values.isnan().any():
        return not any(operand[mask].isnan().any() for operand, mask in sources)
    return not sources and not _is_deliberate(entry)


def _is_deliberate(entry: Entry) -> bool:
    """An infinity that the code spells out, or the logarithm of a mask."""
    if entry.name == "log":
        operand = entry.arguments["self"]
        return bool(((operand == 0) | (operand == 1)).all() and operand.any())
    return any(isinstance(value, float) and math.isinf(value) for value in entry.arguments.values())
