"""Turn a snapshot into a folder that `resume_from_checkpoint` accepts, in a process of its own."""

import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..._bundle import revive
from ..._bundle.manifest import Setup, read_manifest
from ..._bundle.resume import KEY, CannotResume
from ..._recover.rescue import Rescue
from ..._recover.writer import check_weights, main
from ..._util import rng
from ..._util.errors import headline


def dump(rescue: Rescue, setup: Setup, snapshot: Mapping[str, Any], scratch: Path) -> None:
    """Write the checkpoint under the Trainer's file names.

    The Trainer saves the model, so that peft gives only its adapters.
    """
    check_weights(snapshot["module"])
    trainer = snapshot["trainer"]
    folder = rescue.output
    try:
        trainer.save_model(str(folder), _internal_call=True)  # or it would push to the Hub
        trainer.state.save_to_json(str(folder / "trainer_state.json"))
        for name, parts in (("optimizer", "optimizers"), ("scheduler", "schedulers"), ("scaler", "scalers")):
            if snapshot[parts]:
                torch.save(snapshot[parts][0].state_dict(), folder / f"{name}.pt")
    except Exception as error:  # a subclass of the user's has run
        raise CannotResume(f"saving its state raised {headline(error)}") from error
    states = _random_states(rescue, setup) if setup.world_size == 1 else None
    if states:
        torch.save(states, folder / "rng_state.pth")
    (folder / KEY).touch()


def _random_states(rescue: Rescue, setup: Setup) -> dict[str, Any] | None:
    """Return the random states from just before the snapshot's step."""
    info = next((each for each in read_manifest(rescue.bundle).steps if each.serial == rescue.snapshot.serial), None)
    if info is None:
        return None
    saved = revive.load_step(rescue.bundle / info.file)["rng"]
    rng.set_states(saved, revive.CPU)
    states = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    if saved["device"] is not None:
        states[setup.device_type] = torch.frombuffer(bytearray(saved["device"]), dtype=torch.uint8)
    return states


if __name__ == "__main__":
    main(dump)
