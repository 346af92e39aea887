"""The `cudasafe` command. Each subcommand is a module of wiring that imports torch only once it runs."""

import sys
from pathlib import Path

import typer

from .bisect import BisectCommand, bisect
from .demo import demo
from .replay import replay
from .run import CONTEXT, run
from .show import show

app = typer.Typer(
    help="Explain a CUDA device-side assert from the bundle that CudaSafeCallback left. "
    "A bundle holds training data, and replaying or loading one runs its code.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for subcommand in (show, replay, demo):
    app.command()(subcommand)
app.command(cls=BisectCommand)(bisect)
app.command(context_settings=CONTEXT)(run)

_SHOW_FLAGS = {"--json": "as_json", "--markdown": "as_markdown", "--redact": "redact"}


def main() -> None:
    """A plain `show PATH` skips typer's parser, whose imports would be a third of its time."""
    words = [word for word in sys.argv[1:] if word not in _SHOW_FLAGS]
    if sys.argv[1:2] != ["show"] or len(words) != 2 or words[1].startswith("-"):
        return app(prog_name="cudasafe")
    flags = {name: flag in sys.argv for flag, name in _SHOW_FLAGS.items()}
    try:
        show(Path(words[1]), **flags)
    except typer.Exit as stop:
        sys.exit(stop.exit_code)
