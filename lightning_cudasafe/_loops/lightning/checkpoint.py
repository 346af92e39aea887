"""Turn an anchor into a Lightning checkpoint, in a process of its own. A Trainer writes it, with the user's hooks."""

import pickle
import time
from pathlib import Path
from typing import Any

import numpy as np

from ..._base.errors import headline
from ..._base.patches import Patches
from ..._bundle import revive
from ..._bundle.manifest import AnchorRecord, Setup
from ..._bundle.resume import KEY, CannotResume
from ..._recover import peers
from ..._recover.rescue import Rescue
from ..._recover.writer import check_weights, main
from ..._replay.runner import HookLog
from ..._report.wording import listed
from .migrate import upgraded_bookmark
from .runner import LightningRunner


def dump(rescue: Rescue, setup: Setup, anchor: dict[str, Any], scratch: Path) -> dict[str, Any]:
    if not anchor.get("bookmark"):
        raise CannotResume("its weights were saved without the loop's progress")
    runner = LightningRunner(setup, anchor, rescue.anchor.step, revive.CPU, True, None, HookLog())
    check_weights(runner.module)
    _check_callbacks(anchor)
    if lost := anchor["bookmark"].get("changes", {}).get("lost"):
        raise CannotResume(f"its state is not whole: the run had changed {listed(lost, 3)}")
    try:
        checkpoint = _dump(runner.trainer, anchor["bookmark"])
    except Exception as error:  # the user's hooks have run
        raise CannotResume(f"saving its state raised {headline(error)}") from error
    return checkpoint | {KEY: _beyond_lightning(runner.module, anchor, rescue.bundle, rescue.anchor)}


def _check_callbacks(anchor: dict[str, Any]) -> None:
    saved = anchor.get("callbacks", ())
    for place, name in enumerate(anchor["bookmark"]["stateful"]):
        if name and (place >= len(saved) or isinstance(saved[place], revive.Placeholder)):
            raise CannotResume(f"the callback {name} has a state, and could not be rebuilt")


def _dump(trainer: Any, bookmark: dict[str, Any]) -> dict[str, Any]:
    trainer.training = True
    trainer.fit_loop.load_state_dict(bookmark["loop"])
    trainer.fit_loop._combined_loader = None
    trainer._logger_connector._callback_metrics.update(bookmark["metrics"])
    with Patches() as patches:
        patches.set(time, "monotonic", lambda: bookmark["clock"])  # a Timer's state is the time since it began
        return dict(trainer._checkpoint_connector.dump_checkpoint(False))


def _beyond_lightning(module: Any, anchor: dict[str, Any], bundle: Path, record: AnchorRecord) -> dict[str, Any]:
    own = upgraded_bookmark(anchor["bookmark"], module)
    others = peers.read(bundle, own["batches"], besides=record.step.rank)
    return {
        "bookmarks": [_without_pickles({k: v for k, v in each.items() if k != "loop"}) for each in (own, *others)],
        "gradients": {name: each.grad for name, each in module.named_parameters() if each.grad is not None},
    }


def _without_pickles(value: Any) -> Any:
    """Random states as plain numbers."""
    if type(value) is list:
        return list(map(_without_pickles, value))
    if type(value) is not dict:
        return value
    if value.keys() != {"python", "numpy", "torch", "device"}:
        return {name: _without_pickles(part) for name, part in value.items()}
    python, numpy = value["python"], value["numpy"]
    if isinstance(numpy, bytes):  # the script had put another kind of generator in NumPy's place
        name, key, *rest = np.random.RandomState(pickle.loads(numpy).random_raw() % 2**32).get_state()
        numpy = name, np.asarray(key).tobytes(), *rest
    return value | {"python": pickle.loads(python) if isinstance(python, bytes) else python, "numpy": numpy}


if __name__ == "__main__":
    main(dump)
