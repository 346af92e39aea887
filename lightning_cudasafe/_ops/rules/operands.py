"""Which arguments each rule reads the values of. Of the others it needs only the shapes."""

from typing import NamedTuple


class Operands(NamedTuple):
    """What the live check must copy for one rule."""

    names: tuple[str, ...]
    by_element: bool = True  # each element is checked by itself, so the extremes of a large operand decide
    by_row: bool = False  # the sum of each row is checked too
    is_rare: bool = False  # a step has few of these ops, and they cause most crashes


_INDEX = Operands(("index",))
_IDS = Operands(("indices",), is_rare=True)
_LABELS = Operands(("target",), is_rare=True)
_GROUPS = Operands(("offs",), by_element=False)

OPERANDS: dict[str, Operands] = {
    **dict.fromkeys(("index", "index_put", "max_unpool2d", "max_unpool3d"), Operands(("indices",))),
    **dict.fromkeys(("take", "put", "index_fill", "index_select", "index_copy", "index_add", "index_reduce"), _INDEX),
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), _INDEX),
    **dict.fromkeys(("embedding", "embedding_renorm"), _IDS),
    **dict.fromkeys(("nll_loss", "multi_margin_loss"), _LABELS),
    **dict.fromkeys(("grouped_mm", "scaled_grouped_mm"), _GROUPS),
    "embedding_bag": Operands(("indices", "offsets"), by_element=False, is_rare=True),
    "multilabel_margin_loss": Operands(("target",), by_element=False, is_rare=True),
    "ctc_loss": Operands(("targets", "target_lengths"), by_element=False, is_rare=True),
    "binary_cross_entropy": Operands(("self", "target"), is_rare=True),
    "bernoulli": Operands(("p",)),
    "poisson": Operands(("self",)),
    "multinomial": Operands(("self",), by_row=True, is_rare=True),
    "masked_scatter": Operands(("mask",), by_element=False, is_rare=True),
    "repeat_interleave": Operands(("repeats",), by_element=False),
    "segment_reduce": Operands(("lengths", "offsets"), by_element=False),
    "assert_async": Operands(("self",), is_rare=True),
}
# `one_hot` reaches a device as `scatter`, and `bincount` is checked on the host.
