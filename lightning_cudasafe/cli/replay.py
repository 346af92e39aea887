"""`cudasafe replay`."""

from typing import Annotated

import typer
from rich.console import Console

from .._bundle.bundle import bundle_folder
from .._bundle.cleanup import remove_partial_files
from .._launch import replay as launch
from .._report.terminal import print_report
from .common import EXIT_STATUS, AsJson, BundlePath, bundle_errors


def replay(
    bundle: BundlePath,
    device: Annotated[
        str, typer.Option(help="Where to start, such as cpu or cuda. With meta, no weights are used.")
    ] = "cpu",
    model: Annotated[
        str | None, typer.Option(metavar="MODULE:FACTORY", help="Try a fix: use the model that this function builds.")
    ] = None,
    pdb: Annotated[bool, typer.Option("--pdb", help="Stop in your own frame at the failing op, on the CPU.")] = False,
    once: Annotated[bool, typer.Option("--once", help="Only run the failing step, for compute-sanitizer.")] = False,
    time_limit: Annotated[float, typer.Option(min=1, help="Seconds for all trials.")] = launch.DEFAULT_TIME_LIMIT,
    as_json: AsJson = False,
) -> None:
    """Run the suspect steps again and diagnose them. A bundle holds training data, and this runs its code.

    Exits 0 if nothing fails, 3 if the failure reproduces, 4 if another one occurs, 2 if it could not run.
    """
    if [pdb, once, as_json].count(True) > 1:
        raise typer.BadParameter("give only one of --pdb, --once and --json")
    if pdb and device not in ("cpu", "meta"):
        raise typer.BadParameter("--pdb works on the CPU only")
    with bundle_errors():
        folder = bundle_folder(bundle)
        if pdb or once:
            from .._launch.debugger import debug, run_once

            if once:
                return run_once(folder, device, model)
            raise typer.Exit(EXIT_STATUS[debug(folder, device, model)])
        report = launch.replay(folder, device=device, model=model, time_limit=time_limit)
    remove_partial_files(folder.parent)
    if as_json:
        print(report.to_json())
    else:
        print_report(report, Console())
    raise typer.Exit(EXIT_STATUS[report.verdict])
