"""Open a bundle, and read and save its report."""

import os
import re
import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from .._report.model import TIME_LIMIT, UNFINISHED, Step
from .._report.report import Report, parse_report
from .integrity import verify_file
from .manifest import REPORT, BundleError, StepInfo, read_manifest
from .saving import put_file

_VERDICT_RANKS = {
    "replay_failed": 0,
    "not_reproduced": 1,
    "different_failure": 1,
    "witnessed": 2,
    "reproduced": 3,
    "device_only": 3,
}


class Bundle:
    """One crash, on disk. Reading `batch` or `batches` unpickles, and so runs the bundle's code."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._manifest = read_manifest(path)

    def __repr__(self) -> str:
        return f"load_bundle({str(self.path)!r})"

    @property
    def report(self) -> Report | None:
        """The best diagnosis so far, if there has been one."""
        return read_report(self.path)

    @property
    def steps(self) -> list[Step]:
        """Every recorded step, oldest first."""
        return [info.step for info in self._manifest.steps]

    @cached_property
    def batches(self) -> list[Any]:
        """The batch of each of `steps`, on CPU, as its loader gave it."""
        return [self._load(info) for info in self._manifest.steps]

    @cached_property
    def batch(self) -> Any:
        """The batch of the step whose op failed."""
        suspects = self._manifest.suspects
        report = self.report
        if report and report.step and report.verdict in ("reproduced", "device_only", "witnessed"):
            suspects = [info for info in suspects if info.step == report.step]
        if len(suspects) != 1:
            raise BundleError(
                f"The failing step is not known: it is one of {len(suspects)} suspects. "
                "Replay the bundle to find it, or look through .batches."
            )
        return self._load(suspects[0])

    def _load(self, info: StepInfo) -> Any:
        from . import revive

        verify_file(self.path, self._manifest, info.file)
        before = sys.path[:]
        sys.path += self._manifest.setup.import_path
        try:
            return revive.load_step(self.path / info.file)["batch"]
        except (ImportError, AttributeError) as error:
            raise BundleError(f"The batch needs code that does not import here: {error}") from error
        finally:
            sys.path[:] = before


def load_bundle(path: str | os.PathLike[str]) -> Bundle:
    """Open the folder that a crash left. Only open bundles that you trust."""
    return Bundle(bundle_folder(path))


def bundle_folder(path: str | os.PathLike[str]) -> Path:
    """Return the absolute path of a bundle that the user has named. A URL raises BundleError."""
    if re.match(r"\w\w+:/", str(path)) and not os.path.exists(path):
        raise BundleError(f"{path} is a URL. Download the bundle's folder, and give that.")
    return Path(path).expanduser().absolute()


def save_report(folder: Path, report: Report, earlier: Report | None) -> None:
    """Store the better of a new report and `earlier`, which the bundle had before this diagnosis began.

    A diagnosis may overwrite its own interim reports. It replaces `earlier` only if it has found more,
    or as much where `earlier` was not finished.
    """
    best = report
    if earlier is not None:
        new = _quality(report)
        old = _quality(earlier)
        if new < old or (new == old and old.is_finished):
            best = earlier
    with suppress(OSError, BundleError):  # the bundle may be read-only
        if best != read_report(folder):
            put_file(folder, REPORT, [best.to_json().encode()])


def earlier_report(folder: Path) -> Report | None:
    """Return the bundle's report, or None if it has none that can be read."""
    with suppress(BundleError):
        return read_report(folder)
    return None


def is_diagnosed(folder: Path) -> bool:
    report = read_report(folder)
    return report is not None and all(each.code != UNFINISHED for each in report.caveats)


class _Quality(NamedTuple):
    """How much a report has found. Two are compared field by field."""

    verdict: int
    is_finished: bool
    detail: int  # how many it has of a blame, samples and a confirmation


def _quality(report: Report) -> _Quality:
    verdict = _VERDICT_RANKS.get(report.verdict, _VERDICT_RANKS["reproduced"])
    is_finished = verdict > 0 and all(each.code not in (TIME_LIMIT, UNFINISHED) for each in report.caveats)
    culprit = report.culprit
    details = [report.blame, culprit and culprit.samples, culprit and culprit.confirmed]
    return _Quality(verdict, is_finished, sum(map(bool, details)))


def read_report(folder: Path) -> Report | None:
    try:
        return parse_report((folder / REPORT).read_text(encoding="utf-8"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError) as error:
        raise BundleError(f"{folder / REPORT} cannot be read ({error}). Delete it and replay the bundle.") from error
