"""Expected output, kept in snapshots/. With UPDATE_SNAPSHOTS=1 it is written instead: read the diff."""

import os
from difflib import unified_diff

from . import TESTS


def assert_matches_snapshot(text, name):
    file = TESTS / "snapshots" / name
    if os.environ.get("UPDATE_SNAPSHOTS"):
        file.write_text(f"{text}\n")
    expected = file.read_text()
    diff = "\n".join(unified_diff(expected.splitlines(), text.splitlines(), name, "now", lineterm=""))
    assert expected == f"{text}\n", f"If this change is meant, run again with UPDATE_SNAPSHOTS=1.\n{diff}"
