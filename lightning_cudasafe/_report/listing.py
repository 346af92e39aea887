"""Bundles that have no report, and folders of bundles, on a terminal."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.text import Text

from .report import Report
from .terminal import headline
from .wording import listed, position, printable


@dataclass(frozen=True)
class Listed:
    bundle: str
    verdict: str | None  # None until it has been diagnosed
    summary: str


def summary_of(report: Report) -> str:
    parts = [headline(report), *([position(report.step)] if report.step else [])]
    if report.culprit and report.culprit.dataset_indices:
        parts.append(f"dataset index {listed(report.culprit.dataset_indices, 3)}")
    return "; ".join(parts)


def print_listing(entries: Sequence[Listed], console: Console) -> None:
    for entry in entries:
        console.print(Text(printable(entry.bundle), style="bold"), soft_wrap=True)
        console.print(Text(f"  {printable(entry.summary)}"), soft_wrap=True)
