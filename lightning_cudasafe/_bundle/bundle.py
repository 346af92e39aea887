"""Open a bundle."""

import os
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

from .._report.model import Step
from .._report.report import Report, parse_report
from .integrity import verify_file
from .manifest import REPORT, BundleError, StepRecord, read_manifest


class Bundle:
    """One crash, on disk. Reading `batch` or `batches` unpickles, and so runs the bundle's code."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._manifest = read_manifest(path)

    def __repr__(self) -> str:
        return f"load_bundle({str(self.path)!r})"

    @property
    def report(self) -> Report | None:
        """The first diagnosis, if there has been one."""
        return read_report(self.path)

    @property
    def steps(self) -> list[Step]:
        """Every recorded step, oldest first."""
        return [record.step for record in self._manifest.steps]

    @cached_property
    def batches(self) -> list[Any]:
        """The batch of each of `steps`, on CPU, as its loader gave it."""
        return [self._load(record) for record in self._manifest.steps]

    @cached_property
    def batch(self) -> Any:
        """The batch of the step whose op failed."""
        suspects, report = self._manifest.suspects, self.report
        if report and report.step and report.verdict in ("reproduced", "device_only"):
            suspects = [record for record in suspects if record.step == report.step]
        if len(suspects) != 1:
            raise BundleError(
                f"The failing step is not known: it is one of {len(suspects)} suspects. "
                "Replay the bundle to find it, or look through .batches."
            )
        return self._load(suspects[0])

    def _load(self, record: StepRecord) -> Any:
        from . import revive

        verify_file(self.path, self._manifest, record.file)
        before = sys.path[:]
        sys.path += self._manifest.setup.import_path
        try:
            return revive.load_step(self.path / record.file)["batch"]
        except (ImportError, AttributeError) as error:
            raise BundleError(f"The batch needs code that does not import here: {error}") from error
        finally:
            sys.path[:] = before


def load_bundle(path: str | os.PathLike[str]) -> Bundle:
    """Open the folder that a crash left. Only open bundles that you trust."""
    return Bundle(bundle_folder(path))


def bundle_folder(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser().absolute()


def read_report(folder: Path) -> Report | None:
    try:
        return parse_report((folder / REPORT).read_text(encoding="utf-8"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError) as error:
        raise BundleError(f"{folder / REPORT} cannot be read ({error}). Delete it and replay the bundle.") from error
