import json
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from .._bundle.bundle import bundle_folder, bundles_in, read_report
from .._bundle.integrity import verify
from .._bundle.manifest import BundleError, read_manifest
from .._report.listing import Listed, print_listing, summary_of
from .._report.markdown import markdown
from .._report.redaction import redacted
from .._report.terminal import print_report
from .._report.wording import command, position
from .common import AsJson, bundle_errors


def show(
    path: Annotated[Path, typer.Argument(help="A bundle, or a folder of bundles.")] = Path("cudasafe"),
    as_json: AsJson = False,
    as_markdown: Annotated[bool, typer.Option("--markdown", help="Print it for a bug tracker.")] = False,
    redact: Annotated[bool, typer.Option("--redact", help="Leave out data values and ids.")] = False,
) -> None:
    """Print a bundle's report, or list the bundles in a folder. Runs none of their code."""
    folder = bundle_folder(path)
    with bundle_errors():
        if bundles := bundles_in(folder):
            entries = [_listed(bundle, redact) for bundle in bundles]
            print(json.dumps(list(map(asdict, entries)), indent=2)) if as_json else print_listing(entries, Console())
            return
        report = read_report(folder)
        if report is None:
            raise BundleError(f"{_undiagnosed(folder, redact)}. Run: {command('cudasafe', 'replay', str(folder))}")
        report = replace(report, bundle=str(folder))  # it may have been moved
        report = redacted(report) if redact else report
        if as_json:
            print(report.to_json())
        elif as_markdown:
            print(markdown(report, _versions(folder)))
        else:
            print_report(report, Console())
        verify(folder, read_manifest(folder), contents=False)  # last, so that what is readable has been shown


def _listed(bundle: Path, redact: bool) -> Listed:
    try:
        report = read_report(bundle)
        if report is None:
            return Listed(str(bundle), None, _undiagnosed(bundle, redact))
    except BundleError as error:
        return Listed(str(bundle), None, str(error))
    return Listed(str(bundle), report.verdict, summary_of(redacted(report) if redact else report))


def _undiagnosed(bundle: Path, redact: bool) -> str:
    cause = read_manifest(bundle).cause
    return f"Not diagnosed yet ({cause.type if redact else cause.headline}, in {position(cause.step)})"


def _versions(folder: Path) -> dict[str, str]:
    with suppress(BundleError):
        return read_manifest(folder).setup.versions
    return {}
