from dataclasses import replace

from rich.console import Console

from .._bundle.bundle import load_bundle
from .._bundle.manifest import BundleError
from .._report.terminal import print_report
from .._report.wording import command
from .common import AsJson, BundlePath, bundle_errors


def show(bundle: BundlePath, as_json: AsJson = False) -> None:
    """Print a bundle's report, without running any of its code."""
    with bundle_errors():
        opened = load_bundle(bundle)
        report = opened.report
        if report is None:
            raise BundleError(f"This bundle has not been diagnosed. Run: {command('cudasafe', 'replay', str(bundle))}")
    report = replace(report, bundle=str(opened.path))  # it may have been moved
    print(report.to_json()) if as_json else print_report(report, Console())
