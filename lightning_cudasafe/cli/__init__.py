"""The `cudasafe` command. Each subcommand is a module of wiring that imports torch only once it runs."""

import typer

from .bisect import BisectCommand, bisect
from .checkpoint import checkpoint
from .demo import demo
from .replay import replay
from .run import RunCommand, run
from .scan import ScanCommand, scan
from .show import show

app = typer.Typer(
    help="Explain a CUDA device-side assert from the bundle that the crash left. "
    "A bundle holds training data, and replaying or loading one runs its code.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for subcommand in (show, replay, checkpoint, demo):
    app.command()(subcommand)
app.command(cls=BisectCommand)(bisect)
app.command(cls=RunCommand)(run)
app.command(cls=ScanCommand)(scan)


def main() -> None:
    app(prog_name="cudasafe")
