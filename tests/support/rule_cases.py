"""One use of each op that has a rule. Each gets a batch of `healthy` values, of which one element is `bad`."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

INDEX, LABEL, PROBABILITY = "index_out_of_range", "label_out_of_range", "not_a_probability"


class Case(NamedTuple):
    op: str
    rule: str
    bad: float
    valid: str
    function: object
    healthy: float = 1


def table(x, *shape):
    return torch.rand(shape, device=x.device)


def ctc(x):
    lengths = torch.full((len(x),), 2), torch.full((len(x),), 9)
    return F.ctc_loss(table(x, 9, len(x), 5).log_softmax(-1), x, lengths[1], lengths[0])


def offsets(x):
    starts = torch.cat([x.new_zeros(1), x.flatten()])
    return F.embedding_bag(x.new_zeros(9), table(x, 5, 2), starts)


def asserted(x):
    torch._assert_async((x < 5).all(), "too large")
    return x


CASES = {
    "index": Case("index", INDEX, -6, "-5..4", lambda x: table(x, 3, 5)[:, x]),
    "index_put": Case("index_put", INDEX, 5, "-5..4", lambda x: table(x, 5).index_put_((x,), table(x, 1))),
    "accumulate": Case("index_put", INDEX, 5, "-5..4", lambda x: table(x, 5).index_put_((x,), table(x, 1), True)),
    "index_fill": Case("index_fill", INDEX, 5, "-5..4", lambda x: table(x, 5).index_fill(0, x.flatten(), 1)),
    "take": Case("take", INDEX, 6, "-6..5", lambda x: table(x, 2, 3).take(x)),
    "put": Case("put", INDEX, -7, "-6..5", lambda x: table(x, 2, 3).put_(x, table(x, *x.shape))),
    "index_copy": Case("index_copy", INDEX, -1, "0..4", lambda x: table(x, 5).index_copy(0, x[:, 1], table(x, 4))),
    "index_select": Case("index_select", INDEX, -1, "0..4", lambda x: table(x, 5).index_select(0, x[:, 1])),
    "index_add": Case("index_add", INDEX, 5, "0..4", lambda x: table(x, 5).index_add(0, x[:, 1], table(x, 4))),
    "gather": Case("gather", INDEX, 5, "0..4", lambda x: table(x, 4, 5).gather(1, x)),
    "scatter": Case("scatter", INDEX, -1, "0..4", lambda x: table(x, 4, 5).scatter(1, x, 1)),
    "scatter_add": Case("scatter_add", INDEX, 5, "0..4", lambda x: table(x, 4, 5).scatter_add(1, x, x.float())),
    "scatter_reduce": Case(
        "scatter_reduce", INDEX, 5, "0..4", lambda x: table(x, 4, 5).scatter_reduce(1, x, x.float(), "amax")
    ),
    "embedding": Case("embedding", INDEX, 5, "0..4", lambda x: F.embedding(x, table(x, 5, 2))),
    "renorm": Case("embedding_renorm", INDEX, 5, "-5..4", lambda x: F.embedding(x, table(x, 5, 2), max_norm=1)),
    "embedding_bag": Case("embedding_bag", INDEX, 5, "0..4", lambda x: F.embedding_bag(x, table(x, 5, 2))),
    "offsets": Case("embedding_bag", "bad_offsets", 0, "0..9", offsets),
    "nll_loss": Case("nll_loss", LABEL, 255, "0..4 or -100", lambda x: F.cross_entropy(table(x, 4, 5), x[:, 1])),
    "nll_loss2d": Case("nll_loss", LABEL, -1, "0..4 or -100", lambda x: F.cross_entropy(table(x, 4, 5, 2), x)),
    "multi_margin": Case("multi_margin_loss", LABEL, 5, "0..4", lambda x: F.multi_margin_loss(table(x, 4, 5), x[:, 1])),
    "multilabel": Case(
        "multilabel_margin_loss", LABEL, 2, "0..1 or -1", lambda x: F.multilabel_margin_loss(table(x, 4, 2), x)
    ),
    "one_hot": Case("one_hot", LABEL, 5, "0..4", lambda x: F.one_hot(x, 5)),
    "ctc": Case("ctc_loss", LABEL, 10**9, "0..4", ctc),
    "bce_input": Case(
        "binary_cross_entropy", PROBABILITY, 1.5, "0..1", lambda x: F.binary_cross_entropy(x, table(x, 4, 2)), 0.5
    ),
    "bce_target": Case(
        "binary_cross_entropy", PROBABILITY, -1.0, "0..1", lambda x: F.binary_cross_entropy(table(x, 4, 2), x), 0.5
    ),
    "bernoulli": Case("bernoulli", PROBABILITY, 1.5, "0..1", torch.bernoulli, 0.5),
    "poisson": Case("poisson", "negative_rate", -0.5, ">= 0", torch.poisson, 0.5),
    "multinomial": Case("multinomial", "bad_sampling_weights", -0.5, ">= 0", lambda x: x.multinomial(1), 0.5),
    "replacement": Case("multinomial", "bad_sampling_weights", -0.5, ">= 0", lambda x: x.multinomial(3, True), 0.5),
    "bincount": Case("bincount", INDEX, -1, ">= 0", lambda x: x.flatten().bincount()),
    "max_unpool": Case(
        "max_unpool2d", INDEX, 8, "0..7", lambda x: F.max_unpool2d(table(x, 4, 1, 1, 2), x.view(4, 1, 1, 2), 2)
    ),
    "repeats": Case(
        "repeat_interleave", "negative_count", -1, ">= 0", lambda x: x.flatten().repeat_interleave(x.flatten())
    ),
    "output_size": Case(
        "repeat_interleave",
        "count_mismatch",
        3,
        "output_size is 8",
        lambda x: x.flatten().repeat_interleave(x.flatten(), output_size=8),
    ),
    "masked_scatter": Case(
        "masked_scatter", "count_mismatch", 2, "source has 0", lambda x: x.masked_scatter(x > 1, x.new_zeros(0))
    ),
    "assert_async": Case("assert_async", "failed_assertion", 7, "too large", asserted),
}


def values(case):
    """Three batches of four, with the bad element at dataset index 6."""
    data = torch.full((12, 2), case.healthy)
    data[6, 1] = case.bad
    return data
