"""The `cudasafe` command."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from ._bundle.bundle import load_bundle
from ._bundle.manifest import BundleError
from ._investigate import launch
from ._report.announce import say
from ._report.model import Report
from ._report.terminal import print_report
from ._report.wording import command

COULD_NOT_RUN = 2
EXIT_STATUS = {"not_reproduced": 0, "reproduced": 3, "device_only": 3, "different_failure": 4, "replay_failed": 2}

BundlePath = Annotated[Path, typer.Argument(help="The folder that a crash left.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]

app = typer.Typer(
    help="Explain a CUDA device-side assert from the bundle that CudaSafeCallback left. "
    "A bundle holds training data, and replaying one runs its code.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@app.command()
def show(bundle: BundlePath, as_json: AsJson = False) -> None:
    """Print a bundle's report, without running any of its code."""
    with _bundle_errors():
        opened = load_bundle(bundle)
        report = opened.report
        if report is None:
            raise BundleError(f"This bundle has not been diagnosed. Run: {command('cudasafe', 'replay', str(bundle))}")
    _print(replace(report, bundle=str(opened.path)), as_json)  # it may have been moved


@app.command()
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
    with _bundle_errors():
        if once:
            from ._investigate.once import run_once

            run_once(load_bundle(bundle), device)
            return
        report = launch.replay(bundle, device=device, time_limit=time_limit)
    _print(report, as_json)
    raise typer.Exit(EXIT_STATUS[report.verdict])


@app.command()
def demo() -> None:
    """Crash a small model, on CUDA if there is one, and print the report."""
    from ._demo import run_demo

    run_demo()


def _print(report: Report, as_json: bool) -> None:
    if as_json:
        print(report.to_json())
    else:
        print_report(report, Console())


@contextmanager
def _bundle_errors() -> Iterator[None]:
    try:
        yield
    except BundleError as error:
        say(str(error))
        raise typer.Exit(COULD_NOT_RUN) from None
