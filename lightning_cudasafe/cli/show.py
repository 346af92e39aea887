"""`cudasafe show`."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

import typer
from rich.console import Console
from rich.text import Text

from .._bundle.bundle import bundle_folder, read_report
from .._bundle.integrity import verify
from .._bundle.manifest import BundleError, read_manifest
from .._bundle.saving import bundles_in
from .._report.model import Verdict
from .._report.redaction import redacted
from .._report.report import markdown
from .._report.terminal import headline, print_report
from .._report.wording import command, listed, position, printable
from .common import AsJson, bundle_errors


class _Entry(NamedTuple):
    """One bundle in the listing of a folder. The fields are the keys of its JSON."""

    bundle: str
    verdict: Verdict | None
    summary: str


def show(
    path: Annotated[
        Path | None,
        typer.Argument(
            help="A bundle, or a folder of bundles. By default ./cudasafe, and any _cudasafe up to two levels down."
        ),
    ] = None,
    as_json: AsJson = False,
    as_markdown: Annotated[bool, typer.Option("--markdown", help="Print it for a bug tracker.")] = False,
    redact: Annotated[bool, typer.Option("--redact", help="Leave out data values and ids.")] = False,
) -> None:
    """Print a bundle's report, or list the bundles in a folder. Runs none of their code."""
    with bundle_errors():
        folder = bundle_folder(path or "cudasafe")
        bundles = bundles_in(folder) + _hugging_face_bundles(folder if path else None)
        if bundles:
            entries = [_entry(each, redact) for each in bundles]
            if as_json:
                print(json.dumps([entry._asdict() for entry in entries], indent=2))
            else:
                _print_listing(entries, Console())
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


def _hugging_face_bundles(output_dir: Path | None) -> list[Path]:
    """Return the bundles in a Trainer's `output_dir`, or without one in the folders near the working directory.

    They are in `_cudasafe`, because `push_to_hub` leaves that name out.
    """
    if output_dir is not None:
        return bundles_in(output_dir / "_cudasafe")
    near = [folder for depth in range(3) for folder in sorted(Path.cwd().glob("*/" * depth + "_cudasafe"))]
    return [bundle for folder in near for bundle in bundles_in(folder)]


def _entry(bundle: Path, redact: bool) -> _Entry:
    try:
        report = read_report(bundle)
        if report is None:
            return _Entry(str(bundle), None, _undiagnosed(bundle, redact))
    except BundleError as error:
        return _Entry(str(bundle), None, str(error))
    parts = [headline(report)]
    if report.step:
        parts.append(position(report.step))
    if report.culprit and report.culprit.dataset_indices and not redact:
        parts.append(f"dataset index {listed(report.culprit.dataset_indices, 3)}")
        inner = [record.index for record in report.culprit.records]
        if inner and inner != report.culprit.dataset_indices:
            parts.append(f"record {listed(inner, 3)}")
    return _Entry(str(bundle), report.verdict, "; ".join(parts))


def _print_listing(entries: list[_Entry], console: Console) -> None:
    for entry in entries:
        console.print(Text(printable(entry.bundle), style="bold"), soft_wrap=True)
        console.print(Text(f"  {printable(entry.summary)}"), soft_wrap=True)


def _undiagnosed(bundle: Path, redact: bool) -> str:
    cause = read_manifest(bundle).cause
    return f"Not diagnosed yet ({cause.type if redact else cause.headline}, in {position(cause.step)})"


def _versions(folder: Path) -> dict[str, str]:
    with suppress(BundleError):
        return read_manifest(folder).setup.versions
    return {}
