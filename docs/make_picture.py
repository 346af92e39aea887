"""Make the README's picture from a run of `cudasafe demo` on the stand-in GPU: python docs/make_picture.py"""

import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

ROOT = Path(__file__).resolve().parents[1]
WIDTH = 80


def run_demo() -> list[Text]:
    """The lines that it prints, in their colours."""
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    variables = os.environ | {"PYTHONPATH": path, "COLUMNS": str(WIDTH), "FORCE_COLOR": "1", "TERM": "xterm"}
    variables.pop("NO_COLOR", None)
    command = [sys.executable, "-m", "standin", "-m", "lightning_cudasafe", "demo"]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, check=True)
    return list(Text.from_ansi(done.stderr.rstrip()).split())


def main() -> None:
    lines = run_demo()
    error = next(line for line in lines if line.plain.endswith("device-side assert triggered"))
    heading = max(number for number, line in enumerate(lines) if line.plain.startswith("cudasafe:"))
    console = Console(record=True, width=WIDTH, file=io.StringIO())
    for line in [error, Text("...", style="dim"), *lines[heading:]]:  # the lines left out hold temporary paths
        console.print(line)
    console.print()  # or the last line would lose its underscores
    picture = console.export_svg(title="cudasafe demo", unique_id="report")
    (ROOT / "docs" / "report.svg").write_text(picture, encoding="utf-8")


if __name__ == "__main__":
    main()
