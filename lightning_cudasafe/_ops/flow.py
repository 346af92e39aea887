"""For some elements of an op's output, the elements of its operands that they came from. One entry per op."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from .ops import Arguments, is_higher_order, map_tensors, tensors_in, uses_only_shape
from .tape import TapeEntry

Part = tuple[Tensor, Tensor]  # an operand, and a mask over it


@dataclass(frozen=True)
class Flow:
    """The elements of an op's operands that some elements of its output came from."""

    values: list[Part]
    choices: list[Part] = field(default_factory=list)  # indices and masks that chose those values
    exact: bool = True  # False if it was guessed from the shapes


_Rule = Callable[[TapeEntry, Tensor], Flow]


def flow(entry: TapeEntry, output: int, mask: Tensor) -> Flow:
    """Find where the elements of `entry.outputs[output]` that `mask` marks came from."""
    if entry.name.startswith("foreach_"):
        return _foreach(entry, output, mask)
    if is_higher_order(entry.op):
        return _by_shape(entry, mask)
    rule = _FLOWS.get(entry.name) if entry.op.namespace == "aten" else None
    if rule is None and uses_only_shape(entry.name):
        rule = _from_nothing
    if rule is None and torch.Tag.pointwise in entry.op.tags:
        rule = _pointwise
    try:
        if rule is not None and output == 0:
            return rule(entry, mask)
    except (RuntimeError, IndexError, KeyError):  # an overload that the rule does not know
        pass
    return _by_shape(entry, mask)


def _operands(entry: TapeEntry) -> list[Tensor]:
    return tensors_in([value for name, value in entry.arguments.items() if name != "out"])


def _unbroadcast(operand: Tensor, mask: Tensor) -> Part:
    return operand, mask if mask.shape == operand.shape else mask.sum_to_size(operand.shape) > 0


def _everything(operand: Tensor) -> Part:
    return operand, torch.ones(operand.shape, dtype=torch.bool)


def _from_nothing(entry: TapeEntry, mask: Tensor) -> Flow:
    return Flow([])


def _pointwise(entry: TapeEntry, mask: Tensor) -> Flow:
    return Flow([_unbroadcast(operand, mask) for operand in _operands(entry)])


def _pointwise_in(*names: str) -> _Rule:
    return lambda entry, mask: Flow(
        [_unbroadcast(operand, mask) for operand in tensors_in([entry.arguments.get(name) for name in names])]
    )


def _foreach(entry: TapeEntry, output: int, mask: Tensor) -> Flow:
    chosen = [v[output] if isinstance(v, list) and len(v) > output else v for v in entry.arguments.values()]
    parts = [(t, mask) if t.shape == mask.shape else _everything(t) for t in tensors_in(chosen)]
    return Flow(parts[1:] if entry.name == "foreach_copy" else parts, exact=entry.name != "foreach_norm")


def _selected(condition: Tensor, if_true: Tensor | float, if_false: Tensor | float, mask: Tensor) -> Flow:
    branches = ((if_true, mask & condition.bool()), (if_false, mask & ~condition.bool()))
    values = [_unbroadcast(branch, taken) for branch, taken in branches if isinstance(branch, Tensor)]
    return Flow(values, [_unbroadcast(condition, mask)])


def _where(entry: TapeEntry, mask: Tensor) -> Flow:
    return _selected(entry.arguments["condition"], entry.arguments["self"], entry.arguments["other"], mask)


def _masked_fill(entry: TapeEntry, mask: Tensor) -> Flow:
    return _selected(entry.arguments["mask"], entry.arguments["value"], entry.arguments["self"], mask)


def _moved(*names: str, choices: Callable[[Arguments, Tensor], list[Part]] | None = None) -> _Rule:
    """Make the rule for an op that only moves the elements of the arguments `names`.

    The rule numbers those elements, runs the op on the numbers, and sees which ones land under the mask.
    """

    def rule(entry: TapeEntry, mask: Tensor) -> Flow:
        numbered: list[tuple[Tensor, int]] = []
        total = 1  # 0 is for padding

        def number(operand: Tensor) -> Tensor:
            nonlocal total
            numbered.append((operand, total))
            total += operand.numel()
            return torch.arange(total - operand.numel(), total, dtype=torch.float64).view(operand.shape)

        arguments = entry.arguments | {name: map_tensors(number, entry.arguments[name]) for name in names}
        if "value" in arguments:
            arguments["value"] = 0
        reached = torch.zeros(total, dtype=torch.bool)
        reached[tensors_in(entry.op(**arguments))[0][mask].long()] = True
        values = [
            (operand, reached[start : start + operand.numel()].view(operand.shape)) for operand, start in numbered
        ]
        return Flow(values, choices(entry.arguments, mask) if choices else [])

    return rule


def _only_along(mask: Tensor, dim: int) -> Tensor:
    """Return which positions along `dim` have a masked element."""
    return mask.movedim(dim, 0).reshape(mask.shape[dim], -1).any(1)


def _index_choices(arguments: Arguments, mask: Tensor) -> list[Part]:
    """Find the indices that chose the masked elements of `self[indices]`.

    The indices' common shape takes up one run of the result's dims.
    """
    indices = arguments["indices"]
    used = [position for position, index in enumerate(indices) if index is not None]
    shapes = [(int(index.sum()),) if index.dtype == torch.bool else index.shape for index in tensors_in(indices)]
    common = torch.broadcast_shapes(*shapes)
    start = used[0] if used[-1] - used[0] + 1 == len(used) else 0
    others = [dim for dim in range(mask.dim()) if not start <= dim < start + len(common)]
    hit = mask.any(others) if others else mask
    return [
        (index, index.masked_scatter(index, hit.sum_to_size(shape) > 0))
        if index.dtype == torch.bool
        else _unbroadcast(index, hit)
        for index, shape in zip(tensors_in(indices), shapes, strict=True)
    ]


def _index_select(entry: TapeEntry, mask: Tensor) -> Flow:
    """Follow the elements to the rows that were picked. Compiled code accepts a negative index, so it is wrapped."""
    a = entry.arguments
    index = a["index"] % a["self"].shape[a["dim"]]
    values = _moved("self")(replace(entry, arguments=a | {"index": index}), mask).values
    return Flow(values, [(a["index"], _only_along(mask, a["dim"]).view(a["index"].shape))])


def _index_put(entry: TapeEntry, mask: Tensor) -> Flow:
    a = entry.arguments
    hit = torch.ops.aten.index(mask, a["indices"])
    kept = mask if a["accumulate"] else torch.ops.aten.index_put(mask, a["indices"], torch.tensor(False))
    written = hit.view((1,) * (a["values"].dim() - hit.dim()) + hit.shape)
    return Flow([(a["self"], kept), _unbroadcast(a["values"], written)], _index_choices(a, hit))


def _scatter(entry: TapeEntry, mask: Tensor) -> Flow:
    a = entry.arguments
    hit = mask.gather(a["dim"], a["index"])
    overwrites = entry.name == "scatter" and "reduce" not in a
    values = [(a["self"], mask.scatter(a["dim"], a["index"], False) if overwrites else mask)]
    if "src" in a:
        values.append((a["src"][tuple(map(slice, hit.shape))], hit))
    return Flow(values, [(a["index"], hit)])


def _index_write(entry: TapeEntry, mask: Tensor) -> Flow:
    a = entry.arguments
    index = a["index"].long() % mask.shape[a["dim"]]
    hit = mask.index_select(a["dim"], index)
    overwrites = entry.name in ("index_copy", "index_fill")
    values = [(a["self"], mask.index_fill(a["dim"], index, False) if overwrites else mask)]
    values += [_unbroadcast(source, hit) for source in tensors_in([a.get("source"), a.get("value")])]
    return Flow(values, [(a["index"], _only_along(hit, a["dim"]).view(a["index"].shape))])


def _bincount(entry: TapeEntry, mask: Tensor) -> Flow:
    hit = mask[entry.arguments["self"].long()]
    return Flow([(operand, hit) for operand in _operands(entry)])


def _searchsorted(entry: TapeEntry, mask: Tensor) -> Flow:
    """Follow the result to the value, and also to the sequence if each row has its own or it holds NaN."""
    found = _pointwise_in("self")(entry, mask)
    sequence = entry.arguments["sorted_sequence"]
    if sequence.dim() == 1 and not sequence.isnan().any():
        return found
    rows = mask.any(-1, keepdim=True) if sequence.dim() > 1 else mask.any()
    return Flow([*found.values, (sequence, rows.expand(sequence.shape))], exact=False)


def _picked(entry: TapeEntry, mask: Tensor) -> Flow:
    """Follow an op that returns values together with the indices that they came from."""
    operand = entry.arguments["self"]
    dim = entry.arguments["dim"]
    indices = entry.outputs[1]
    if indices.dim() < operand.dim():
        indices = indices.unsqueeze(dim)
        mask = mask.unsqueeze(dim)
    return Flow([(operand, torch.zeros(operand.shape, dtype=torch.bool).scatter(dim, indices, mask))])


def _extreme(entry: TapeEntry, mask: Tensor) -> Flow:
    if "other" in entry.arguments:
        won = [(t, mask & ((t == entry.outputs[0]) | t.isnan())) for t in _operands(entry)]
        return Flow([_unbroadcast(operand, taken) for operand, taken in won])
    if "dim" in entry.arguments:
        return _picked(entry, mask)
    operand = entry.arguments["self"]
    return Flow([(operand, (operand == entry.outputs[0]) | operand.isnan())])


def _product(entry: TapeEntry, mask: Tensor) -> Flow:
    *added, left, right = _operands(entry)
    parts = [
        (left, mask.any(-1, keepdim=True).expand(left.shape)),
        (right, mask.any(-2, keepdim=True).expand(right.shape)),
    ]
    return Flow(parts + [_unbroadcast(operand, mask) for operand in added], exact=False)


def _by_shape(entry: TapeEntry, mask: Tensor) -> Flow:
    """Guess by shape: an op with a `dim` mixes elements along it, and any other keeps the rows of dim 0 apart."""
    dim = entry.arguments.get("dim")
    dims = [each for each in (dim if isinstance(dim, list) else [dim]) if isinstance(each, int)]
    return Flow([_guess(operand, mask, dims) for operand in _operands(entry)], exact=False)


def _guess(operand: Tensor, mask: Tensor, dims: list[int]) -> Part:
    if not (operand.dim() and mask.dim()):
        return _everything(operand)
    mixed = sorted({dim % operand.dim() for dim in dims})
    if mixed and mask.dim() in (operand.dim(), operand.dim() - len(mixed)):
        rest = mask.any(mixed) if mask.dim() == operand.dim() else mask
        shape = [1 if dim in mixed else size for dim, size in enumerate(operand.shape)]
        if rest.numel() == torch.Size(shape).numel():
            return operand, rest.reshape(shape).expand(operand.shape)
    if not mixed and len(operand) == len(mask):
        return operand, _only_along(mask, 0).view(-1, *[1] * (operand.dim() - 1)).expand(operand.shape)
    return _everything(operand)


def _same_shape(name: str, arguments: Arguments, mask: Tensor) -> list[Part]:
    return [_unbroadcast(arguments[name], mask)]


_REARRANGING = (
    *("flip", "roll", "repeat", "tril", "triu", "diag_embed", "im2col", "pixel_shuffle", "pixel_unshuffle"),
    *("constant_pad_nd", "reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d"),
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_nearest_exact2d", "masked_select"),
)

_FLOWS: dict[str, _Rule] = {
    **dict.fromkeys(("zero", "normal", "uniform", "random", "exponential"), _from_nothing),
    **dict.fromkeys(("to", "clone", "bucketize", "poisson"), _pointwise_in("self")),
    "searchsorted": _searchsorted,
    **dict.fromkeys(("floor_divide", "rsub", "native_dropout"), _pointwise),
    "copy": _pointwise_in("src"),
    "fill": _pointwise_in("value"),
    "isin": _pointwise_in("elements"),
    "bernoulli": lambda entry, mask: _pointwise_in("p" if "p" in entry.arguments else "self")(entry, mask),
    "where": _where,
    "masked_fill": _masked_fill,
    **dict.fromkeys(_REARRANGING, _moved("self")),
    **dict.fromkeys(("cat", "stack"), _moved("tensors")),
    **dict.fromkeys(("slice_scatter", "select_scatter"), _moved("self", "src")),
    **dict.fromkeys(("slice_backward", "select_backward"), _moved("grad_output")),
    **dict.fromkeys(("gather", "take"), _moved("self", choices=partial(_same_shape, "index"))),
    "pack_padded_sequence": _moved("input"),
    "masked_scatter": _moved("self", "source", choices=partial(_same_shape, "mask")),
    "embedding": _moved("weight", choices=lambda a, mask: [(a["indices"], mask.any(-1))]),
    "index_select": _index_select,
    "index": _moved("self", choices=_index_choices),
    "index_put": _index_put,
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), _scatter),
    **dict.fromkeys(("index_add", "index_copy", "index_fill", "index_reduce"), _index_write),
    "bincount": _bincount,
    **dict.fromkeys(("sort", "topk", "kthvalue", "median"), _picked),
    **dict.fromkeys(("max", "min", "maximum", "minimum"), _extreme),
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), _product),
}
