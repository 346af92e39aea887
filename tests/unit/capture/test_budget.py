"""How host memory is shared out."""

import os

import pytest

from lightning_cudasafe._capture.budget import Budget, memory_limit, share_out

GIB = 2**30


@pytest.mark.parametrize(
    ("total", "ranks", "batches", "anchors"),
    [(1000, 1, 250, 750), (1000, 2, 125, 375), (1000, 0, 250, 750), (7, 2, 0, 3), (100 * GIB, 1, 2 * GIB, 98 * GIB)],
)
def test_batches_get_a_quarter_of_a_ranks_share_up_to_2_gib(total, ranks, batches, anchors):
    assert share_out(total, ranks) == Budget(batches, anchors)


def test_the_default_is_a_quarter_of_what_the_job_may_use():
    budget = share_out(None, 1)
    assert budget.batches + budget.anchors == memory_limit() // 4
    assert 0 < memory_limit() <= os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
