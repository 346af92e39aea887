"""In the script's process, scan loaders for `cudasafe scan`, and leave what is found for the command."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from .. import _attach
from .._bundle.containers import ROOT
from .._bundle.manifest import read_manifest
from .._bundle.saving import put_file
from .._data.datasets import has_indices, indices_of, mark_of
from .._data.field_check import FieldCheck, field_check, kind_of
from .._data.refusal import CannotScan
from .._data.skip_list import SkipList, stage_of
from .._data.skipping import misfit
from .._data.sweep import every_record, sweep
from .._replay import guard
from .._report import announce
from .._report.model import Value
from .._report.report import parse_report
from .._report.wording import counted, number
from .scan import FINDINGS, Findings


class Scanner:
    """Scans each loader that it is given once, and saves the findings as they grow."""

    def __init__(self, bundle: str, report: str) -> None:
        guard.keep_readable(Path(bundle))
        self._bundle = Path(bundle)
        self.manifest = read_manifest(Path(bundle))
        self.loop = self.manifest.setup.loop
        self.seen: set[str] = set()
        self._report = parse_report(Path(report).read_text(encoding="utf-8"))
        self._findings = Findings(is_whole=True)
        self._check: FieldCheck | None = None

    def scan(self, loaders: Mapping[str, Any], lists: list[SkipList]) -> bool:
        """Scan the new loaders, and return False if no scan can find such records. `lists` are the script's own."""
        findings = self._findings
        try:
            self._check = self._check or field_check(self._bundle, self.manifest, self._report)
            findings.check = str(self._check)
            for name, loader in loaders.items():
                if name not in self.seen:
                    self.seen.add(name)
                    findings.stages.append(stage_of(name))
                    self._scan(name, loader, self._check, lists)
        except CannotScan as refusal:
            findings.refusal = str(refusal)
        for skips in lists:
            for name, indices in skips.by_loader.items():
                findings.skipped.by_loader[name] = indices
                findings.skipped.datasets[name] = skips.datasets.get(name, {})
        self._save()
        return findings.refusal is None

    def _scan(self, name: str, loader: Any, check: FieldCheck, lists: list[SkipList]) -> None:
        findings = self._findings
        root = name[name.find(ROOT) :] if ROOT in name else ROOT
        if not has_indices(loader):
            findings.notes.append(f"{name} was not scanned: it is no DataLoader over a dataset with indices.")
            return
        if root != check.root:
            findings.notes.append(f"{name} was not scanned: it gives another part of the batch.")
            return
        was_whole = findings.is_whole
        findings.is_whole = False
        self._save()  # the process may be killed
        with announce.progress_bar(f"scanning {name}", len(indices_of(loader))) as advance:
            swept = sweep(loader, check, every_record(loader), advance)
        findings.is_whole = was_whole and not swept.error
        if swept.error:
            findings.notes.append(f"{name} was scanned only in part: it raised {swept.error}")
        elif not swept.records:
            findings.notes.append(f"{name} was not scanned: its batches lack that field.")
            return
        if swept.unexplained:
            among = counted(len(swept.unexplained), "record")
            findings.notes.append(f"{name} gave a bad value among {among}, none of which holds it on its own.")
        if 2 * len(swept.bad) > swept.records and not swept.error:
            text = f"most of its records fail ({len(swept.bad)}), so it has other labels, or the model is at fault"
            findings.notes.append(f"{name} is not listed: {text}.")
            return
        if unseen := self._of_other_kinds(swept.bad):
            which = f"{counted(len(unseen), 'record')} of {name}"
            doubt = "The crash had no such value. If the step masks it, they are sound"
            findings.notes.append(f"Listed only for a value like {number(unseen[0])}: {which}. {doubt}.")
        bad = set(swept.bad)
        for skips in lists:  # what the script skips already may be for another fault
            if skips.by_loader.get(name) and not misfit(skips, name, loader):
                bad.update(skips.by_loader[name])
        findings.by_loader[name] = sorted(bad)
        findings.datasets[name] = mark_of(loader.dataset, findings.by_loader[name])

    def _of_other_kinds(self, bad: Mapping[int, list[Value]]) -> list[Value]:
        """Return a value of each record that holds none of the crash's kind."""
        report = self._report
        seen = kind_of(report.chain[0].value or 0, report.needed_size)
        return [each[0] for each in bad.values() if all(kind_of(value, report.needed_size) != seen for value in each)]

    def _save(self) -> None:
        put_file(Path(_attach.option("scratch")), FINDINGS, [json.dumps(asdict(self._findings)).encode()])


scanner = cache(Scanner)  # all the loops of a process share one
