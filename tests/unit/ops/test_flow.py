"""One op, backwards: which elements an output came from, and whether a NaN or an infinity began there."""

import pytest
import torch
from torch import inf, nan, tensor

from lightning_cudasafe._ops.flow import flow
from lightning_cudasafe._ops.nonfinite import is_overflow, sources, starts_at
from lightning_cudasafe._ops.ops import bind, short_name, tensors_in
from lightning_cudasafe._ops.sites import Site
from lightning_cudasafe._ops.tape import TapeEntry

aten = torch.ops.aten
ROW, GRID = tensor([30.0, 10, 20]), torch.arange(6.0).view(2, 3)


def taped(op, *arguments):
    outputs = tensors_in(op(*arguments))
    return TapeEntry(op, short_name(op), bind(op, arguments, {}), Site(None, None, None), [], [], outputs)


def flow_at(entry, place):
    mask = torch.zeros(entry.outputs[0].shape, dtype=torch.bool)
    mask[place] = True
    return flow(entry, 0, mask)


def marked(parts):
    return [operand[mask].tolist() for operand, mask in parts]


EXACT = {  # the call, a place in its output, the values that went there, and the indices that chose them
    "broadcast": ((aten.add.Tensor, GRID, ROW), (1, 2), [[5], [20]], []),
    "where": ((aten.where.self, ROW > 15, ROW, -ROW), 1, [[], [-10]], [[False]]),
    "flip": ((aten.flip.default, ROW, [0]), 0, [[20]], []),
    "cat": ((aten.cat.default, [ROW, -ROW]), 4, [[], [-10]], []),
    "padding": ((aten.constant_pad_nd.default, ROW, [1, 0], 2), 0, [[]], []),
    "gather": ((aten.gather.default, ROW, 0, tensor([2, 0])), 0, [[20]], [[2]]),
    "embedding": ((aten.embedding.default, GRID, tensor([1, 0])), (0, 2), [[5]], [[1]]),
    "index": ((aten.index.Tensor, GRID, [None, tensor([2, 0])]), (1, 0), [[5]], [[2]]),
    "index_put": ((aten.index_put.default, ROW, [tensor([2, 0])], tensor([7.0, 8])), 0, [[], [8]], [[0]]),
    "scatter": ((aten.scatter.src, ROW, 0, tensor([2, 0]), tensor([7.0, 8])), 2, [[], [7]], [[2]]),
    "scatter_add": ((aten.scatter_add.default, ROW, 0, tensor([2, 2]), tensor([7.0, 8])), 2, [[20], [7, 8]], [[2, 2]]),
    "index_add": ((aten.index_add.default, ROW, 0, tensor([2, 0]), tensor([7.0, 8])), 0, [[30], [8]], [[0]]),
    "sort": ((aten.sort.default, ROW), 0, [[10]], []),
    "max": ((aten.max.dim, GRID, 1), 0, [[2]], []),
    "maximum": ((aten.maximum.default, ROW, 45 - ROW), 1, [[], [35]], []),
    "zeros_like": ((aten.zeros_like.default, ROW), 0, [], []),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_flows(name):
    call, place, values, choices = EXACT[name]
    found = flow_at(taped(*call), place)
    assert (marked(found.values), marked(found.choices), found.exact) == (values, choices, True)


@pytest.mark.parametrize(
    ("call", "place", "values"),
    [
        ((aten.mm.default, GRID, GRID.T), (0, 1), [[0, 1, 2], [3, 4, 5]]),
        ((aten.sum.dim_IntList, GRID, [0]), 1, [[1, 4]]),
        ((aten.cumsum.default, GRID, 1), (1, 0), [[3, 4, 5]]),
        ((aten.mean.default, ROW), (), [[30, 10, 20]]),
    ],
    ids=["product", "reduction", "along a dim", "everything"],
)
def test_a_guess_by_shape_says_that_it_is_one(call, place, values):
    found = flow_at(taped(*call), place)
    assert (marked(found.values), found.exact) == (values, False)


NONFINITE = {  # the call, what its first output inherited, and whether the trouble starts there
    "finite": ((aten.exp.default, tensor([-inf])), [], False),
    "a NaN passed on": ((aten.add.Tensor, tensor([nan]), tensor([inf])), ["nan"], False),
    "an infinity passed on": ((aten.neg.default, tensor([inf])), ["inf"], False),
    "a NaN made": ((aten.sqrt.default, tensor([-1.0, nan])), [], True),
    "a NaN made of infinities": ((aten.sub.Tensor, tensor([inf]), tensor([inf])), ["inf", "inf"], True),
    "a deliberate infinity": ((aten.masked_fill.Scalar, ROW, ROW > 0, -inf), [], False),
    "the log of a mask": ((aten.log.default, tensor([0.0, 1])), [], False),
    "the log of a zero": ((aten.log.default, tensor([0.0, 0.5])), [], True),
    "argmax over a mask": ((aten.argmax.default, tensor([[-inf, 1]]), 1), [], False),
    "argmax over a NaN": ((aten.argmax.default, tensor([[nan, 1]]), 1), ["nan"], False),
}


@pytest.mark.parametrize("name", NONFINITE)
def test_whether_an_op_made_it_or_passed_it_on(name):
    call, expected, starts = NONFINITE[name]
    entry = taped(*call)
    inherited = sources(entry, flow_at(entry, 0), values := entry.outputs[0][:1])
    assert [str(value) for part in marked(inherited) for value in part] == expected
    assert starts_at(entry, values, inherited) == starts


@pytest.mark.parametrize(
    ("call", "overflows"),
    [
        ((aten.exp.default, tensor([1000.0])), True),
        ((aten.div.Tensor, tensor([1e30]), tensor([1e-30])), True),
        ((aten.div.Tensor, tensor([1.0]), tensor([0.0])), False),
        ((aten.log.default, tensor([0.0])), False),
        ((aten.sqrt.default, tensor([-1.0])), False),
    ],
)
def test_an_overflow_is_told_from_a_singularity(call, overflows):
    entry = taped(*call)
    assert is_overflow(entry, flow_at(entry, 0), entry.outputs[0]) == overflows
