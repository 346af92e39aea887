"""Which tests are slow: all that tests/quick.txt does not list. So a new test cannot slow plain `pytest` down."""

from support import TESTS

DEFAULT = "not slow"

_LINES = (TESTS / "quick.txt").read_text().splitlines()
QUICK = [f"tests/{line}" for line in _LINES if line and not line.startswith("#")]


def has_chosen_tests(config):
    """Tests that are asked for by path, keyword, marker or last failure run whether or not they are slow."""
    return any(config.getoption(name, None) for name in ("file_or_dir", "keyword", "markexpr", "lf"))


def covers(entry, test_id):
    """An entry is a folder, a file, a function, or one case of a function."""
    return test_id == entry or test_id.startswith((f"{entry}/", f"{entry}::", f"{entry}["))


def is_slow(test_id):
    return not any(covers(entry, test_id) for entry in QUICK)
