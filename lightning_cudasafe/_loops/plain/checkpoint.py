"""Turn a snapshot of a loop without Lightning into a file of state dicts, in a process of its own."""

from pathlib import Path

from ..._bundle.manifest import Setup
from ..._bundle.resume import KEY
from ..._bundle.revive import LoadedSnapshot
from ..._recover.rescue import Rescue
from ..._recover.writer import check_weights, main


def dump(rescue: Rescue, setup: Setup, snapshot: LoadedSnapshot, scratch: Path) -> dict[str, object]:
    check_weights(snapshot["module"])
    step = rescue.snapshot.step
    return {
        "models": {name: model.state_dict() for name, model in snapshot["models"].items()},
        "optimizers": [each.state_dict() for each in snapshot["optimizers"]],
        "schedulers": [each.state_dict() for each in snapshot["schedulers"]],
        "scalers": [each.state_dict() for each in snapshot["scalers"]],
        "epoch": step.epoch,
        "batch_idx": step.batch_idx,
        "global_step": step.global_step,
        KEY: {},
    }


if __name__ == "__main__":
    main(dump)
