"""`cudasafe bisect`."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text
from typer.core import TyperCommand

from .._bundle.bundle import bundle_folder
from .._bundle.manifest import BISECT
from .._diagnose.options import BISECT_DISK_LIMIT, BISECT_TIME_LIMIT, BisectError, BisectOptions
from .._launch import bisect as launch
from .._report.announce import say
from .._report.bisection import Bisection, print_bisection
from .._report.wording import printable
from .common import COULD_NOT_RUN, EXIT_STATUS, AsJson, bundle_errors

_GIB = 2**30


class BisectCommand(TyperCommand):
    """A command that gives the options after a script to the script, and takes those after a bundle itself."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.allow_interspersed_args = not any(word.endswith(".py") for word in args)
        return super().parse_args(ctx, args)


def bisect(
    target: Annotated[list[str], typer.Argument(metavar="BUNDLE | SCRIPT [ARGS]...", show_default=False)],
    find_all: Annotated[bool, typer.Option("--all", help="Go on past each fault, and list every bad sample.")] = False,
    output: Annotated[Path | None, typer.Option(help="Write the JSON here too.", dir_okay=False)] = None,
    device: Annotated[
        str | None, typer.Option(help="Where trials run. Default: the run's device, or else cpu.")
    ] = None,
    time_limit: Annotated[float, typer.Option(min=1, help="Seconds for the search.")] = BISECT_TIME_LIMIT,
    max_trials: Annotated[int | None, typer.Option(min=1, help="The most trials to run.")] = None,
    disk_limit: Annotated[float, typer.Option(min=1e-6, help="GiB for a script's epoch.")] = BISECT_DISK_LIMIT / _GIB,
    dirpath: Annotated[Path, typer.Option(help="Where the epoch and the reduced bundle go.")] = Path("cudasafe"),
    as_json: AsJson = False,
) -> None:
    """Find the fewest steps and samples that fail, in a bundle or in the epoch where a script crashes.

    Options go before a script. Exits 0 if nothing fails, 3 if the failure reproduces, 4 if another one occurs,
    2 if it could not run.
    """
    options = BisectOptions(str(dirpath.absolute()), find_all, device, time_limit, max_trials, int(disk_limit * _GIB))
    try:
        with bundle_errors():
            result = _bisect(target, options)
    except BisectError as error:
        say(str(error))
        raise typer.Exit(COULD_NOT_RUN) from None
    if as_json:
        print(result.to_json())
    else:
        print_bisection(result, Console())
    if output is None and result.by_loader and not result.bundle:  # the list must not be lost
        output = dirpath / f"bisect-{datetime.now():%Y%m%d-%H%M%S}.json"
    saved = output or (result.bundle and Path(result.bundle, BISECT))
    if output is not None:
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            output.write_text(result.to_json(), encoding="utf-8")
        except OSError as error:
            say(f"{output} cannot be written ({error.strerror}).")
            raise typer.Exit(COULD_NOT_RUN) from None
    if saved and not as_json:
        Console().print(Text(f"  As JSON: {printable(str(saved))}"), soft_wrap=True)
    raise typer.Exit(EXIT_STATUS[result.verdict])


def _bisect(target: list[str], options: BisectOptions) -> Bisection:
    path = bundle_folder(target[0])
    if path.is_file():
        for misplaced in sorted({"--all", "--json"}.intersection(target[1:])):
            say(f"{misplaced} follows the script, so the script gets it. Put options for bisect before the script.")
        return launch.bisect_script([str(path), *target[1:]], options)
    if not path.is_dir() or len(target) > 1:
        raise BisectError(f"Give one bundle's folder, or a script and its arguments, not: {' '.join(target)}")
    return launch.bisect_bundle(path, options)
