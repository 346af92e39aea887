"""`cudasafe scan`, from the caller's process: whether a crash allows one, and what the script's process found."""

import json
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import _attach
from .._bundle.manifest import BundleError, read_manifest
from .._data.refusal import CannotScan
from .._data.skip_list import SkipList
from .._launch.replay import open_for_replay, replay
from .._launch.script import run_script
from .._replay.spawn import describe_exit
from .._report.from_json import from_plain
from .._report.report import Report
from .._util.bugs import PACKAGE
from .._util.signals import unwinding
from .rescue import diagnosed

FINDINGS = "findings.json"

_IN_LIGHTNING = f"{PACKAGE}._loops.lightning.scan:attach"
_IN_OTHER_LOOPS = f"{PACKAGE}._loops.trial_run.scan:visitor"


@dataclass
class Findings:
    """What the script's process has found so far. `by_loader` and `datasets` are as in a skip list."""

    by_loader: dict[str, list[int]] = field(default_factory=dict)
    datasets: dict[str, dict[str, Any]] = field(default_factory=dict)
    skipped: SkipList = field(default_factory=SkipList)  # what the script skips already
    stages: list[str] = field(default_factory=list)  # of the loaders that were met
    check: str = ""
    notes: list[str] = field(default_factory=list)
    refusal: str | None = None
    is_whole: bool = False  # no loader was left part way

    @property
    def newly_found(self) -> int:
        """How many of the listed records the script does not skip yet."""
        known = self.skipped.by_loader
        return sum(len(set(indices).difference(known.get(name, ()))) for name, indices in self.by_loader.items())

    @property
    def length(self) -> int:
        """The number of records in all the listed datasets together."""
        return sum(mark["length"] for mark in self.datasets.values())


def _check_scannable(report: Report) -> None:
    culprit = report.culprit
    if not (culprit and (culprit.samples or culprit.dataset_indices)):
        raise CannotScan("no sample is to blame for this crash")
    if not (report.is_copied and culprit.inputs):
        raise CannotScan("the bad value was computed, and not copied from a field of the batch")
    if report.valid is None:
        raise CannotScan(f"what {report.op} accepts is not a range of values")
    if not culprit.dataset_indices:
        raise CannotScan("the guilty sample has no dataset index")
    if not (culprit.confirmed or report.verdict == "witnessed"):
        raise CannotScan("the accusation is not confirmed")


def scan_script(bundle: Path, command: Sequence[str]) -> tuple[Report, Findings]:
    """Scan the script's loaders, and return the crash's report and what was found.

    Raises CannotScan, and BundleError for a damaged bundle or a script that does not get as far.
    """
    if leader := read_manifest(bundle).follows:
        bundle = bundle.with_name(leader)
    manifest, _ = open_for_replay(bundle, has_model=False)
    is_lightning = manifest.setup.loop == "lightning"
    report = diagnosed(bundle)
    if report.is_copied and not report.checked_fields:  # its diagnosis was cut short, or is an earlier release's
        report = replay(bundle)
    _check_scannable(report)
    with unwinding(), tempfile.TemporaryDirectory(prefix="cudasafe-", ignore_cleanup_errors=True) as scratch:
        arguments = {"bundle": str(bundle), "report": str(Path(scratch, "report.json"))}
        Path(arguments["report"]).write_text(report.to_json(), encoding="utf-8")  # the bundle may be read-only
        callback = _IN_LIGHTNING if is_lightning else None
        attached = _attach.environment(callback, arguments, scratch=scratch, visitor=_IN_OTHER_LOOPS, scan=arguments)
        status = run_script([sys.executable, *command], attached)
        file = Path(scratch, FINDINGS)
        if not file.exists():
            ending = describe_exit(status) if status else "ended"
            raise BundleError(f"Nothing was scanned: the script {ending} before it had used a loader.")
        findings = from_plain(Findings, json.loads(file.read_bytes()))
    if findings.refusal:
        raise CannotScan(findings.refusal)
    if status:
        findings.notes.append(f"The script then {describe_exit(status)}, so any later loader was not scanned.")
    if report.step and report.step.stage not in findings.stages and not is_lightning:
        findings.notes.append(f"The crash's own loader was not scanned: the script did not get to {report.step.stage}.")
        findings.is_whole = False
    return report, findings
