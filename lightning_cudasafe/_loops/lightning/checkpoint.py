"""Turn a snapshot into a Lightning checkpoint, in a process of its own. A Trainer writes it, with the user's hooks."""

import pickle
import time
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from ..._bundle import revive
from ..._bundle.manifest import Setup, SnapshotInfo
from ..._bundle.migrate import upgraded_loop_position
from ..._bundle.resume import KEY, CannotResume
from ..._bundle.revive import LoadedSnapshot
from ..._recover import peers
from ..._recover.rescue import Rescue
from ..._recover.writer import check_weights, main
from ..._replay.runner import HookLog
from ..._report.wording import listed
from ..._util.errors import headline
from ..._util.patches import Patches
from .runner import LightningRunner


def dump(rescue: Rescue, setup: Setup, snapshot: LoadedSnapshot, scratch: Path) -> dict[str, Any]:
    if not snapshot.get("bookmark"):
        raise CannotResume("its weights were saved without the loop's progress")
    runner = LightningRunner(setup, snapshot, rescue.snapshot.step, revive.CPU, True, None, HookLog())
    check_weights(runner.module)
    _check_callbacks(snapshot)
    lost = snapshot["bookmark"].get("changes", {}).get("lost")
    if lost:
        raise CannotResume(f"its state is not whole: the run had changed {listed(lost, 3)}")
    try:
        checkpoint = _dump(runner.trainer, snapshot["bookmark"])
    except Exception as error:  # the user's hooks have run
        raise CannotResume(f"saving its state raised {headline(error)}") from error
    return checkpoint | {KEY: _extra_state(runner.module, snapshot, rescue.bundle, rescue.snapshot)}


def _check_callbacks(snapshot: LoadedSnapshot) -> None:
    saved = snapshot.get("callbacks", ())
    for place, name in enumerate(snapshot["bookmark"]["stateful"]):
        if name and (place >= len(saved) or isinstance(saved[place], revive.Placeholder)):
            raise CannotResume(f"the callback {name} has a state, and could not be rebuilt")


def _dump(trainer: Any, loop_position: dict[str, Any]) -> dict[str, Any]:
    trainer.training = True
    trainer.fit_loop.load_state_dict(loop_position["loop"])
    trainer.fit_loop._combined_loader = None
    trainer._logger_connector._callback_metrics.update(loop_position["metrics"])
    with Patches() as patches:
        patches.set(time, "monotonic", lambda: loop_position["clock"])  # a Timer's state is the time since it began
        return dict(trainer._checkpoint_connector.dump_checkpoint(False))


def _extra_state(module: nn.Module, snapshot: LoadedSnapshot, bundle: Path, info: SnapshotInfo) -> dict[str, Any]:
    """Return what an exact resumption needs and Lightning does not save: loop positions and gradients."""
    own = upgraded_loop_position(snapshot["bookmark"], module)
    others = peers.read(bundle, own["batches"], besides=info.step.rank)
    return {
        "bookmarks": [_without_pickles({k: v for k, v in each.items() if k != "loop"}) for each in (own, *others)],
        "gradients": {name: each.grad for name, each in module.named_parameters() if each.grad is not None},
    }


def _without_pickles(value: object) -> object:
    """Turn pickled random states into plain numbers, which load under `weights_only`."""
    if type(value) is list:
        return list(map(_without_pickles, value))
    if type(value) is not dict:
        return value
    if value.keys() != {"python", "numpy", "torch", "device"}:
        return {name: _without_pickles(part) for name, part in value.items()}
    python = value["python"]
    numpy = value["numpy"]
    if isinstance(numpy, bytes):  # the script had put another kind of generator in NumPy's place
        name, key, *rest = np.random.RandomState(pickle.loads(numpy).random_raw() % 2**32).get_state()
        numpy = name, np.asarray(key).tobytes(), *rest
    return value | {"python": pickle.loads(python) if isinstance(python, bytes) else python, "numpy": numpy}


if __name__ == "__main__":
    main(dump)
