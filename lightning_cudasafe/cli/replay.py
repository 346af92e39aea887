from typing import Annotated

import typer
from rich.console import Console

from .._bundle.bundle import load_bundle
from .._investigate import launch
from .._report.terminal import print_report
from .common import EXIT_STATUS, AsJson, BundlePath, bundle_errors


def replay(
    bundle: BundlePath,
    device: Annotated[str, typer.Option(help="Where to start, such as cpu or cuda.")] = "cpu",
    time_limit: Annotated[float, typer.Option(min=1, help="Seconds for all trials.")] = launch.DEFAULT_TIME_LIMIT,
    once: Annotated[bool, typer.Option("--once", help="Only run the failing step, for compute-sanitizer.")] = False,
    as_json: AsJson = False,
) -> None:
    """Run the suspect steps again and diagnose them. This runs the bundle's code.

    Exits 0 if nothing fails, 3 if the failure reproduces, 4 if another one occurs, 2 if it could not run.
    """
    with bundle_errors():
        if once:
            from .._investigate.once import run_once

            run_once(load_bundle(bundle), device)
            return
        report = launch.replay(bundle, device=device, time_limit=time_limit)
    print(report.to_json()) if as_json else print_report(report, Console())
    raise typer.Exit(EXIT_STATUS[report.verdict])
