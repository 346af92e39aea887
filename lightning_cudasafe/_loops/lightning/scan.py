"""In the script's process, make each `fit`, `validate`, `test` and `predict` a scan of its loaders, and nothing else.

Its private data sources give the loaders without starting ranks or moving the model.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ... import _attach
from ..._data.skip_list import SkipList
from ..._recover.scanner import Scanner, scanner
from ..._replay import guard
from ..._replay.ranks import join_group
from ..._report import announce
from ..._util.errors import headline
from ..._util.patches import Patches
from ..trial_run.start import close_network, end_script
from .hooks import RecordingCallback
from .loaders import named
from .state import lightning_package

if TYPE_CHECKING:
    from .annotations import Trainer

_ENTRIES = {"fit": ("train", "validate"), "validate": ("validate",), "test": ("test",), "predict": ("predict",)}
_ENUM_MEMBERS = {
    "fit": "FITTING",
    "train": "TRAINING",
    "validate": "VALIDATING",
    "test": "TESTING",
    "predict": "PREDICTING",
}


def attach(bundle: str, report: str) -> RecordingCallback:
    """Take over the Trainer's methods as it is made. By a callback's first hook, the ranks would have been started."""
    _take_over(scanner(bundle, report))
    return RecordingCallback()


@cache
def _take_over(scanner: Scanner) -> None:
    patches = Patches()  # never closed

    def scan_instead(entry: str, method: Callable[..., Any], trainer: "Trainer", *args: Any, **kwargs: Any) -> object:
        if not scanner.seen:
            join_group(scanner.manifest.setup, 0, patches)  # for a DistributedSampler of the script's own
        skips = [getattr(each, "_skips", None) for each in trainer.callbacks]
        lists = [each for each in skips if isinstance(each, SkipList)]
        stock = inspect.signature(getattr(sys.modules[lightning_package(trainer)].Trainer, entry))
        with guard.open_network():
            loaders = dict(_loaders(trainer, entry, stock.bind(trainer, *args, **kwargs).arguments))
        if not scanner.scan(loaders, lists):
            end_script()
        close_network()
        sys.excepthook = _print_in_one_line
        return None if entry == "fit" else []

    _attach.take_over()
    for package in {"pytorch_lightning", "lightning.pytorch"} & sys.modules.keys():
        for entry in _ENTRIES:
            patches.wrap_all(sys.modules[package].Trainer, entry, partial(scan_instead, entry))


def _loaders(trainer: "Trainer", entry: str, given: dict[str, Any]) -> Iterator[tuple[str, object]]:
    package = lightning_package(trainer)
    states = import_module(f"{package}.trainer.states")
    utilities = import_module(f"{package}.utilities")
    model = given.get("model") or trainer.lightning_module
    data = given.get("datamodule")
    first = given.get("train_dataloaders", given.get("dataloaders"))
    if isinstance(first, sys.modules[package].LightningDataModule):
        data = first
        first = None
    keyword = {"fit": "train", "validate": "val"}.get(entry, entry)
    loaders = {"val_dataloaders": given.get("val_dataloaders"), f"{keyword}_dataloaders": first}
    trainer.state.fn = states.TrainerFn[_ENUM_MEMBERS[entry]]
    trainer.strategy.connect(model)
    trainer._data_connector.attach_data(model, datamodule=data, **loaders)
    owners = [each for each in (trainer.datamodule, model) if each is not None]
    for owner in owners:
        owner.prepare_data()
    for owner in owners:
        owner.setup(stage=trainer.state.fn)
    within_fit: dict[str, Any] = {"train": trainer.fit_loop, "validate": trainer.fit_loop.epoch_loop.val_loop}
    for stage in _ENTRIES[entry]:
        source = (within_fit[stage] if entry == "fit" else getattr(trainer, f"{stage}_loop"))._data_source
        trainer.state.stage = states.RunningStage[_ENUM_MEMBERS[stage]]
        combined = source.dataloader() if source.is_defined() else None
        if combined is not None:
            if not isinstance(combined, utilities.CombinedLoader):
                combined = utilities.CombinedLoader(combined, "max_size_cycle" if stage == "train" else "sequential")
            yield from named(stage, combined).items()
    trainer.state.stage = None


def _print_in_one_line(kind: type, error: BaseException, traceback: object) -> None:
    announce.say(f"With nothing trained or saved, the script raised {headline(error)}")
