"""Open a bundle."""

import os
import re
import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from .._report.model import TIME_LIMIT, UNFINISHED, Step
from .._report.report import Report, parse_report
from .integrity import verify_file
from .manifest import REPORT, BundleError, StepInfo, read_manifest
from .saving import put_file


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
    if re.match(r"\w\w+:/", str(path)) and not os.path.exists(path):
        raise BundleError(f"{path} is a URL. Download the bundle's folder, and give that.")
    return Path(path).expanduser().absolute()


def save_report(folder: Path, report: Report, earlier: Report | None) -> None:
    """`earlier` was there before this diagnosis began, which may take back its own reports so far.

    That one gives way only to one that has found more, or as much where it had not finished.
    """
    new = _worth(report)
    old = earlier and _worth(earlier)
    best = earlier if earlier and old and (new < old or (new == old and old[1])) else report
    with suppress(OSError, BundleError):  # the bundle may be read-only
        if best != read_report(folder):
            put_file(folder, REPORT, [best.to_json().encode()])


def earlier_report(folder: Path) -> Report | None:
    with suppress(BundleError):
        return read_report(folder)
    return None


def is_diagnosed(folder: Path) -> bool:
    return (report := read_report(folder)) is not None and all(each.code != UNFINISHED for each in report.caveats)


def _worth(report: Report) -> tuple[int, bool, int]:
    found = {"replay_failed": 0, "not_reproduced": 1, "different_failure": 1, "witnessed": 2}.get(report.verdict, 3)
    is_whole = found > 0 and all(each.code not in (TIME_LIMIT, UNFINISHED) for each in report.caveats)
    culprit = report.culprit
    return found, is_whole, bool(report.blame) + bool(culprit and culprit.samples) + bool(culprit and culprit.confirmed)


def read_report(folder: Path) -> Report | None:
    try:
        return parse_report((folder / REPORT).read_text(encoding="utf-8"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError) as error:
        raise BundleError(f"{folder / REPORT} cannot be read ({error}). Delete it and replay the bundle.") from error
