"""In the script's process, make each `fit`, `validate`, `test` and `predict` a scan of its loaders, and nothing else.

Its private data sources give the loaders without starting ranks or moving the model.
"""

import atexit
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from ..._base.errors import headline
from ..._base.patches import Patches
from ..._bundle.containers import ROOT
from ..._bundle.manifest import read_manifest
from ..._bundle.seal import put_file
from ..._capture.datasets import has_indices, indices_of, mark_of
from ..._data.field_check import field_check
from ..._data.refusal import CannotScan
from ..._data.sweep import every_record, sweep
from ..._recovery.scan import FINDINGS, Findings
from ..._recovery.skip_list import SkipList
from ..._recovery.skipping import misfit
from ..._replay.guard import guarded, kept_alive
from ..._replay.ranks import join_group
from ..._report import announce
from ..._report.report import parse_report
from ..._report.wording import counted
from .hooks import RecordingCallback
from .loaders import named
from .state import lightning_package

_ENTRIES = {"fit": ("train", "validate"), "validate": ("validate",), "test": ("test",), "predict": ("predict",)}
_MEMBERS = {
    "fit": "FITTING",
    "train": "TRAINING",
    "validate": "VALIDATING",
    "test": "TESTING",
    "predict": "PREDICTING",
}  # of Lightning's enums


def attach(bundle: str, report: str, scratch: str) -> Any:
    """Each new Trainer calls it. By the time of a callback's first hook, the ranks would have been started."""
    _scanner(bundle, report, scratch)
    return RecordingCallback()


class _Scanner:
    """Owns the findings. Between scans the script cannot write, or it would save a model that was never trained."""

    def __init__(self, bundle: str, report: str, scratch: str) -> None:
        self._bundle, self._scratch, self._manifest = Path(bundle), scratch, read_manifest(Path(bundle))
        self._report = parse_report(Path(report).read_text(encoding="utf-8"))
        self._findings, self._seen = Findings(is_whole=True), set[str]()
        self._patches, self._guard = Patches(), Patches()
        for package in {"pytorch_lightning", "lightning.pytorch"} & sys.modules.keys():
            for entry in _ENTRIES:
                self._patches.wrap_all(sys.modules[package].Trainer, entry, partial(self._instead, entry))

    def _instead(self, entry: str, method: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        self._guard.close()
        try:
            if not self._findings.check:
                join_group(self._manifest.setup, 0, self._patches)  # for a DistributedSampler of the script's own
                self._check = field_check(self._bundle, self._manifest, self._report)
                self._findings.check = str(self._check)
            lists = [each._skips for each in trainer.callbacks if isinstance(getattr(each, "_skips", None), SkipList)]
            stock = inspect.signature(getattr(sys.modules[lightning_package(trainer)].Trainer, entry))
            for name, loader in _loaders(trainer, entry, stock.bind(trainer, *args, **kwargs).arguments):
                if name not in self._seen:
                    self._seen.add(name)
                    self._scan(name, loader, lists)
            for skips in lists:
                self._findings.skipped |= {
                    name: [each, skips.datasets.get(name, {})] for name, each in skips.by_loader.items()
                }
        except CannotScan as refusal:
            self._findings.refusal = str(refusal)
            self._save()
            os._exit(0)
        self._save()
        self._guard.enter_context(guarded(Path(self._scratch)))
        self._guard.enter_context(kept_alive())
        self._guard.set(sys, "excepthook", _in_one_line)
        atexit.register(self._guard.close)
        return None if entry == "fit" else []

    def _scan(self, name: str, loader: Any, lists: list[SkipList]) -> None:
        findings, root = self._findings, name[name.find(ROOT) :] if ROOT in name else ROOT
        if not has_indices(loader):
            return findings.notes.append(f"{name} was not scanned: it is no DataLoader over a dataset with indices.")
        if root != self._check.root:
            return findings.notes.append(f"{name} was not scanned: it gives another part of the batch.")
        was_whole, findings.is_whole = findings.is_whole, False
        self._save()  # the process may be killed
        with announce.progress_bar(f"scanning {name}", len(indices_of(loader))) as advance:
            swept = sweep(loader, self._check, every_record(loader), advance)
        findings.is_whole = was_whole and not swept.error
        if swept.error:
            findings.notes.append(f"{name} was scanned only in part: it raised {swept.error}")
        elif not swept.records:
            return findings.notes.append(f"{name} was not scanned: its batches lack that field.")
        if swept.unexplained:
            among = counted(len(swept.unexplained), "record")
            findings.notes.append(f"{name} gave a bad value among {among}, none of which holds it on its own.")
        if 2 * len(swept.bad) > swept.records and not swept.error:
            text = f"most of its records fail ({len(swept.bad)}), so it has other labels, or the model is at fault"
            return findings.notes.append(f"{name} is not listed: {text}.")
        bad = set(swept.bad)
        for skips in lists:  # what the script skips already may be for another fault
            if skips.by_loader.get(name) and not misfit(skips, name, loader):
                bad.update(skips.by_loader[name])
        findings.by_loader[name] = sorted(bad)
        findings.datasets[name] = mark_of(loader.dataset, findings.by_loader[name][:64])

    def _save(self) -> None:
        put_file(Path(self._scratch), FINDINGS, [json.dumps(asdict(self._findings)).encode()])


_scanner = cache(_Scanner)


def _loaders(trainer: Any, entry: str, given: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    package = lightning_package(trainer)
    states, utilities = (import_module(f"{package}.{name}") for name in ("trainer.states", "utilities"))
    model, data = given.get("model") or trainer.lightning_module, given.get("datamodule")
    first = given.get("train_dataloaders", given.get("dataloaders"))
    if isinstance(first, sys.modules[package].LightningDataModule):
        first, data = None, first
    model = trainer.lightning_module if model is None else model
    keyword = {"fit": "train", "validate": "val"}.get(entry, entry)
    loaders = {"val_dataloaders": given.get("val_dataloaders"), f"{keyword}_dataloaders": first}
    trainer.state.fn = states.TrainerFn[_MEMBERS[entry]]
    trainer.strategy.connect(model)
    trainer._data_connector.attach_data(model, datamodule=data, **loaders)
    owners = [each for each in (trainer.datamodule, model) if each is not None]
    for owner in owners:
        owner.prepare_data()
    for owner in owners:
        owner.setup(stage=trainer.state.fn)
    within_fit = {"train": trainer.fit_loop, "validate": trainer.fit_loop.epoch_loop.val_loop}
    for stage in _ENTRIES[entry]:
        source = (within_fit[stage] if entry == "fit" else getattr(trainer, f"{stage}_loop"))._data_source
        trainer.state.stage = states.RunningStage[_MEMBERS[stage]]
        if source.is_defined() and (combined := source.dataloader()) is not None:
            if not isinstance(combined, utilities.CombinedLoader):
                combined = utilities.CombinedLoader(combined, "max_size_cycle" if stage == "train" else "sequential")
            yield from named(stage, combined).items()
    trainer.state.stage = None


def _in_one_line(kind: type, error: BaseException, traceback: Any) -> None:
    announce.say(f"With nothing trained or saved, the script raised {headline(error)}")
