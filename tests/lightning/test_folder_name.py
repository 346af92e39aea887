"""This folder has no __init__.py. With one it would hide the `lightning` package, whose tests would then be skipped."""

from importlib.util import find_spec
from pathlib import Path


def test_it_does_not_shadow_the_lightning_package():
    assert find_spec("lightning").origin != str(Path(__file__).with_name("__init__.py"))
