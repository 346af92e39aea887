"""The preconditions that device kernels assert, checked before the kernel runs. One entry per op."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..._bundle.device_errors import DeviceErrorKind
from ..._report.model import ValidRange, Value, as_value
from ..._report.wording import number
from ..._util.shape_only_tensors import is_shape_only
from ..ops import MASK_DTYPES, Arguments
from . import fixes

Fix = str | Callable[[float], str] | None

_GROUP_ALIGNMENT = 16  # bytes


@dataclass(frozen=True)
class Violation:
    """A broken rule, with the elements that break it."""

    rule: str
    operand: Tensor
    offending: Tensor  # a mask over the operand
    value: Value | None
    problem: str
    fix: str | None = None
    excess: int | None = None  # how far the largest index lies past the end
    asserts: bool = True  # if not, the kernel goes out of bounds in silence, and may well survive
    device_error_kinds: tuple[DeviceErrorKind, ...] = (DeviceErrorKind.ASSERT,)  # none if the host makes the check
    size: int | None = None  # of what an index or a label picks from
    ignored: int | None = None  # the loss's ignore_index, if it has one
    also_holds: tuple[int, ...] = ()  # which of 0 and the ignored label are in the operand
    valid: ValidRange | None = None
    statement: str = ""  # the problem without its count of elements


Violations = Iterator[Violation]
Rule = Callable[[Arguments], Violations]


def first_violation(op: str, arguments: Arguments, rule: Rule | None = None) -> Violation | None:
    """Check a call against the op's rule, or against `rule` if one is given."""
    try:
        return next((rule or RULES[op])(arguments), None)
    except torch.OutOfMemoryError:
        raise
    except (IndexError, RuntimeError):  # a wrong shape or dim, which the op will report in its own words
        return None


def _broken(
    rule: str, operand: Tensor, offending: Tensor, noun: str, valid: ValidRange | str, fix: Fix = None, where: str = ""
) -> Violations:
    """Yield a violation if any element is offending."""
    if count := int(offending.sum()):
        value = operand[offending][0].item()
        statement = f"{noun} {number(value)}, valid {valid}{where}"
        problem = f"{statement} ({count} of {operand.numel()} elements)"
        words = fix(value) if callable(fix) else fix
        as_range = valid if isinstance(valid, ValidRange) else None
        yield Violation(rule, operand, offending, as_value(value), problem, words, valid=as_range, statement=statement)


def _unchecked(found: Violations) -> Violations:
    """Mark violations that the kernel does not assert. Going out of bounds may still trip a later kernel's assert."""
    return (
        replace(each, asserts=False, device_error_kinds=(DeviceErrorKind.STRAY_KERNEL, DeviceErrorKind.ASSERT))
        for each in found
    )


def _on_host(found: Violations) -> Violations:
    """Mark violations that the host refuses, so that they cannot kill the device."""
    return (replace(each, device_error_kinds=()) for each in found)


def _indices(
    index: Tensor, size: int, noun: str = "index", *, wraps: bool = False, fix: Fix = None, where: str = ""
) -> Violations:
    if index.is_floating_point():
        return
    low = -size if wraps else 0
    offending = (index < low) | (index >= size)
    for violation in _broken("index_out_of_range", index, offending, noun, ValidRange(low, size - 1), fix, where):
        yield replace(violation, excess=max(int(index.max()) - size + 1, 0) or None, size=None if fix else size)


def along_dim(*, wraps: bool = False) -> Rule:
    def rule(a: Arguments) -> Violations:
        size = a["self"].shape[a["dim"]] if a["self"].dim() else 1
        return _indices(a["index"], size, wraps=wraps, where=f" along dim {a['dim']}")

    return rule


def _advanced_indexing(a: Arguments) -> Violations:
    dim = 0
    shape = a["self"].shape
    by_dim = {}
    for index in a["indices"]:
        is_mask = index is not None and index.dtype in MASK_DTYPES
        if index is not None and not (index.any() if is_mask else index.numel()):
            return  # it selects nothing, so no kernel runs
        if index is not None and not is_mask:
            by_dim[dim] = index
        dim += index.dim() if is_mask else 1
    for dim, index in by_dim.items():
        found = _indices(index, shape[dim], wraps=True, where=f" along dim {dim}")
        if shape[dim] == 0:
            yield from _on_host(found)
        elif 0 not in shape:
            yield from found


def _flat_indexing(a: Arguments) -> Violations:
    return _indices(a["index"], a["self"].numel(), wraps=True)


def _embedding(a: Arguments) -> Violations:
    return _indices(a["indices"], len(a["weight"]), "id")


def _embedding_bag(a: Arguments) -> Violations:
    for found in _indices(a["indices"], len(a["weight"]), "id"):
        if isinstance(found.value, int) and found.value < 0:  # older kernels check only the upper end
            found = replace(found, device_error_kinds=(DeviceErrorKind.ASSERT, DeviceErrorKind.STRAY_KERNEL))
        yield found
    yield from _offsets(a["offsets"], len(a["indices"]))


def _offsets(offsets: Tensor, total: int) -> Violations:
    offending = (offsets.diff(prepend=offsets.new_zeros(1)) < 0) | (offsets > total)
    return _broken("bad_offsets", offsets, offending, "offset", f"0..{total}, never decreasing", fixes.OFFSETS)


def _grouped_mm(a: Arguments) -> Violations:
    left = a["self"]
    right = a["mat2"]
    offsets = a["offs"]
    if offsets is None:
        return
    # The groups split one dim of each 2-D operand. With a 3-D left one they split the result's columns too.
    if left.dim() == 3:
        split = [(right, 1)]
    elif right.dim() == 3:
        split = [(left, 0)]
    else:
        split = [(left, 1), (right, 0)]
    operand, dim = split[0]
    yield from _offsets(offsets, operand.shape[dim])
    widths = [operand.itemsize for operand, dim in split if operand.stride(dim) == 1]
    if left.dim() == 3:
        widths.append(torch.bfloat16.itemsize)  # of the result
    if widths and _asserts_alignment(left.dtype, a.get("capability")):
        sizes = offsets.diff(prepend=offsets.new_zeros(1))
        multiple = _GROUP_ALIGNMENT // min(widths)
        uneven = (sizes % multiple != 0) & (torch.arange(len(sizes), device=sizes.device) < len(sizes) - 1)
        valid = f"multiples of {multiple}, but for the last"
        yield from _broken("bad_offsets", offsets, uneven, "offset", valid, fixes.GROUP_SIZES)


def _asserts_alignment(dtype: torch.dtype, capability: int | None) -> bool:
    if dtype.itemsize == 1:
        return capability == 9
    return dtype == torch.bfloat16 and capability in (9, 10)


def _labels(target: Tensor, classes: int, *, ignored: int | None = None, is_settable: bool = False) -> Violations:
    offending = (target.long() < 0) | (target.long() >= classes)
    if ignored is not None:
        offending = offending & (target.long() != ignored)
    for found in _broken("label_out_of_range", target, offending, "label", ValidRange(0, classes - 1, ignored)):
        also_holds = tuple(label for label in (0, ignored) if label is not None and label in target.long())
        yield replace(found, size=classes, ignored=ignored if is_settable else None, also_holds=also_holds)


def _nll_loss(a: Arguments) -> Violations:
    classes = a["self"].shape[min(a["self"].dim() - 1, 1)]
    return _labels(a["target"], classes, ignored=a["ignore_index"], is_settable=True)


def _multilabel_margin_loss(a: Arguments) -> Violations:
    return _unchecked(_labels(a["target"], a["self"].shape[-1], ignored=-1))


def _one_hot(a: Arguments) -> Violations:
    classes = a["num_classes"] if a["num_classes"] >= 0 else max(int(a["self"].max()) + 1, 1)
    return _labels(a["self"], classes)


def _ctc_loss(a: Arguments) -> Violations:
    targets = a["targets"]
    classes = a["log_probs"].shape[-1]
    lengths = torch.as_tensor(a["target_lengths"]).to(targets.device)
    positions = torch.arange(targets.shape[-1], device=targets.device)
    used = positions < (lengths[:, None] if targets.dim() == 2 else lengths.sum())
    offending = used & ((targets < 0) | (targets >= classes))
    valid = ValidRange(0, classes - 1)
    return _unchecked(_broken("label_out_of_range", targets, offending, "label", valid, fixes.CTC))


def _probabilities(values: Tensor, noun: str, fix: Fix) -> Violations:
    return _broken("not_a_probability", values, ~((values >= 0) & (values <= 1)), noun, ValidRange(0, 1), fix)


def _binary_cross_entropy(a: Arguments) -> Violations:
    checks = [
        _probabilities(a["self"], "input", fixes.BCE_INPUT),
        _probabilities(a["target"], "target", fixes.bce_target),
    ]
    for found in reversed(checks) if is_shape_only(a["self"]) else checks:
        yield from found


def _bernoulli(a: Arguments) -> Violations:
    p = a.get("p", a["self"])
    if isinstance(p, Tensor):
        yield from _probabilities(p, "probability", fixes.PROBABILITY)


def _multinomial(a: Arguments) -> Violations:
    weights = a["self"]
    offending = ~weights.isfinite() | (weights < 0)
    yield from _broken("bad_sampling_weights", weights, offending, "weight", "finite and >= 0", fixes.WEIGHT)
    empty = (weights.sum(-1, keepdim=True) <= 0).expand_as(weights)
    yield from _broken("bad_sampling_weights", weights, empty, "every weight is", "row sum > 0", fixes.NO_MASS)


def _not_negative(rule: str, values: Tensor, noun: str, fix: str) -> Violations:
    return _broken(rule, values, ~(values >= 0), noun, ">= 0", fix)


def _count(operand: Tensor, involved: Tensor, problem: str, fix: str) -> Violation:
    return Violation("count_mismatch", operand, involved, None, problem, fix)


def _masked_scatter(a: Arguments) -> Violations:
    mask = a["mask"]
    available = a["source"].numel()
    needed = int(torch.broadcast_tensors(mask, a["self"])[0].sum())
    if needed > available:
        problem = f"the mask selects {needed} elements, but the source has {available}"
        yield _count(mask, mask.bool(), problem, fixes.MASKED_SCATTER)


def _repeat_interleave(a: Arguments) -> Violations:
    repeats = a["repeats"]
    if not isinstance(repeats, Tensor) or "self" in a:
        return
    yield from _not_negative("negative_count", repeats, "repeat count", fixes.REPEATS)
    total = int(repeats.sum())
    if a["output_size"] not in (None, total):
        problem = f"the repeats add up to {total}, but output_size is {a['output_size']}"
        yield _count(repeats, torch.ones_like(repeats, dtype=torch.bool), problem, fixes.OUTPUT_SIZE)


def max_unpool(*, wraps: bool = False) -> Rule:
    return lambda a: _indices(a["indices"], math.prod(a["output_size"]), wraps=wraps, fix=fixes.UNPOOL)


def _segment_reduce(a: Arguments) -> Violations:
    """Check the lengths, which the host checks too unless it is told `unsafe`, or the offsets, which nothing does."""
    if a["lengths"] is not None:
        found = _not_negative("negative_count", a["lengths"], "length", fixes.REPEATS)
        yield from _unchecked(found) if a["unsafe"] else _on_host(found)
    elif a["offsets"] is not None and a["offsets"].dim() == 1:
        yield from _unchecked(_offsets(a["offsets"], a["data"].shape[a["axis"]]))


def _assert_async(a: Arguments) -> Violations:
    if not a["self"]:
        problem = a.get("assert_msg", "the condition is false")
        yield Violation("failed_assertion", a["self"], a["self"] == 0, None, problem, fixes.ASSERTION)


RULES: dict[str, Rule] = {
    "index": _advanced_indexing,
    "index_put": _advanced_indexing,
    "take": _flat_indexing,
    "put": _flat_indexing,
    "index_fill": along_dim(wraps=True),
    **dict.fromkeys(("index_select", "index_copy", "index_add", "index_reduce"), along_dim()),
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), along_dim()),
    "embedding": _embedding,
    "embedding_renorm": lambda a: _indices(a["indices"], len(a["self"]), "id", wraps=True),
    "embedding_bag": _embedding_bag,
    "nll_loss": _nll_loss,
    "multi_margin_loss": lambda a: _labels(a["target"], a["self"].shape[-1]),
    "multilabel_margin_loss": _multilabel_margin_loss,
    "one_hot": _one_hot,
    "ctc_loss": _ctc_loss,
    "binary_cross_entropy": _binary_cross_entropy,
    "bernoulli": _bernoulli,
    "poisson": lambda a: _not_negative("negative_rate", a["self"], "rate", fixes.RATE),
    "multinomial": _multinomial,
    "bincount": lambda a: _on_host(_not_negative("index_out_of_range", a["self"], "bin", fixes.BINCOUNT)),
    "masked_scatter": _masked_scatter,
    "repeat_interleave": _repeat_interleave,
    "max_unpool2d": max_unpool(),
    "max_unpool3d": max_unpool(),
    "segment_reduce": _segment_reduce,
    "grouped_mm": _grouped_mm,
    "scaled_grouped_mm": _grouped_mm,
    "assert_async": _assert_async,
}
