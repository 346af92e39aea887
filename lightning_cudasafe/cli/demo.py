"""`cudasafe demo`."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import typer

from .._report.announce import say
from .run import run


def demo() -> None:
    """Run a small script that crashes, on CUDA if there is one, and print the report."""
    say("This is `cudasafe run train.py` on an unedited script. One of its 256 records is bad.")
    with tempfile.TemporaryDirectory(prefix="cudasafe-") as folder, suppress(typer.Exit):
        script = shutil.copy(Path(__file__).with_name("demo_script.py"), Path(folder, "train.py"))
        run([str(script)])
