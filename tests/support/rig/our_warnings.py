"""A warning of ours fails the test, unless `pytest.warns`, `recwarn` or a filter of the test's own takes it.

pyproject.toml makes it an error. That is not enough, because the product catches the error so that training goes on.
"""

import re
import tempfile
import warnings
from contextlib import contextmanager

import pytest

PREFIX = "cudasafe"


@contextmanager
def unexpected_ones_fail():
    """They are noted in a file, which forks of this process share, and fail the block when it ends."""

    def show(message, *details):
        if str(message).startswith(PREFIX):
            print(message, file=noted, flush=True)
        else:
            show_others(message, *details)

    with tempfile.TemporaryFile("a+") as noted, warnings.catch_warnings():
        # In its place, so that a test's `filterwarnings` mark still comes first.
        warnings.filters[:] = [("always", *rule[1:]) if _is_our_error(*rule) else rule for rule in warnings.filters]
        show_others, warnings.showwarning = warnings.showwarning, show
        try:
            yield
        finally:  # even if the block failed: the warning may say why
            noted.seek(0)
            if unexpected := noted.read():
                pytest.fail(f"The test did not expect this warning:\n{unexpected}")


def _is_our_error(action, message, *rest):
    return action == "error" and getattr(message, "pattern", None) == PREFIX


def printed_in(stderr):
    """Lightning's format leaves the category out, for any file with "lightning" in its path."""
    return re.findall(rf":\d+: (?:\w+: )?({PREFIX}.*)", stderr)


def relay(stderr):
    """Give another process's warnings again in this one, where a test expects them as it does any other."""
    for message in printed_in(stderr):
        warnings.warn(message, stacklevel=2)
