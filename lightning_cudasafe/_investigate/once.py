"""Run the failing step once in this very process, unwatched, for a tool such as compute-sanitizer to observe."""

import os
import tempfile
from contextlib import chdir
from dataclasses import replace

from .._bundle.bundle import Bundle
from .._bundle.manifest import BundleError, read_manifest
from .._replay.process import REPLAY_ENVIRONMENT, import_path
from .child import import_what_the_run_had


def run_once(bundle: Bundle, device: str) -> None:
    """Raises whatever the step raises."""
    os.environ.update(REPLAY_ENVIRONMENT)
    manifest, report = read_manifest(bundle.path), bundle.report
    import_what_the_run_had(manifest, import_path(manifest.setup))

    from .._replay.trial import Stage
    from .ladder import plans

    if not (manifest.anchors and manifest.suspects):
        raise BundleError(f"{bundle.path} holds no model or no suspect step to run.")
    failing = [record for record in manifest.suspects if report and record.step == report.step]
    trial = replace(next(plans(manifest)), steps=failing or manifest.suspects, device=device)
    with tempfile.TemporaryDirectory(prefix="cudasafe-") as scratch, chdir(scratch):
        Stage(bundle.path, manifest.setup, manifest.cause.device_died, None).run_unwatched(trial)
