"""Read what only the bundles of older releases hold. Standard library only.

What needs Lightning or the layers above this one is in `_loops/lightning/`: `migrate.py` and `old_demo.py`.
"""

import json
from pathlib import Path
from typing import Any

from .._util.bugs import DEMO, PACKAGE
from .manifest import COLLATION, BundleError

# The classes of ours that older pickles name, each with its present module and name.
_MOVED = {
    f"{PACKAGE}._capture.recording.Options": (f"{PACKAGE}._record.recent", "Options"),
    f"{PACKAGE}._run.AttachedCallback": (f"{PACKAGE}.callback", "_AttachedCallback"),
    f"{PACKAGE}._investigate.bisect.recorder.RecordEpochs": (f"{PACKAGE}._loops.lightning.epoch", "RecordEpochs"),
    f"{PACKAGE}._demo.Segmenter": (DEMO, "Segmenter"),
}


def present_name(module: str, name: str) -> tuple[str, str]:
    """Return the module and name under which this release has a global that a pickle names."""
    return _MOVED.get(f"{module}.{name}", (module, name))


def read_collation(folder: Path) -> list[dict[str, Any]]:
    """Return what a bundle from before items were saved knows of custom collate functions. Others have nothing."""
    try:
        return list(json.loads((folder / COLLATION).read_bytes()))
    except FileNotFoundError:
        return []
    except (OSError, ValueError, TypeError) as error:
        raise BundleError(f"{folder / COLLATION} cannot be read ({error}). Copy the bundle again.") from error
