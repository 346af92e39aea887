"""The ways to replay a step, and the order in which a diagnosis, a debugger and a bisect try them."""

from dataclasses import dataclass, replace

from .._bundle.manifest import Manifest, SnapshotInfo, StepInfo
from .._ops.failure import NONFINITE_LOSS
from .._record.memory_budget import limits
from .._replay.imports import Size
from .._replay.trial import SHAPE_ONLY, Trial

_HEAVY = 2**28  # bytes of weights, which every trial maps and updates
_SLOW = 1e11  # operations in a step: a few seconds of a CPU, and a proof takes a dozen steps
_OPERATIONS = 6  # in a step, forward and backward, for each parameter and position
_COPIES = 3  # of the trained weights, that a step adds: gradients, and the temporaries of an update


@dataclass(frozen=True)
class Mode:
    """One way to replay."""

    device: str
    autocast: bool = True
    shape_only: bool = False

    def of(self, trial: Trial) -> Trial:
        return replace(trial, device=self.device, autocast=self.autocast, shape_only=self.shape_only)


_SHAPES_ONLY = Mode("cpu", shape_only=True)


def modes_for(manifest: Manifest, device: str, size: Size) -> list[Mode]:
    """Return the modes to try, from the cheapest to the most faithful. `device` is the one that the user asked for."""
    setup = manifest.setup
    if device != "cpu":
        return [_SHAPES_ONLY if device == SHAPE_ONLY else Mode(device)]
    on_device = [] if setup.device == "cpu" else [Mode(setup.device)]
    on_cpu = [Mode("cpu")]
    if on_device and setup.precision.endswith("-mixed"):  # the CPU may not be able to run the step in half precision
        on_cpu.append(Mode("cpu", autocast=False))
    if not _fits(size):
        return [_SHAPES_ONLY, *on_device]
    if manifest.cause.kind == NONFINITE_LOSS:
        return [*on_cpu, *on_device]
    shapes_first = lacks_weights(latest_snapshot(manifest)) or _is_costly(size)
    return [_SHAPES_ONLY, *on_cpu, *on_device] if shapes_first else [*on_cpu, _SHAPES_ONLY, *on_device]


def modes_for_many_steps(
    manifest: Manifest, device: str | None, size: Size, snapshot: SnapshotInfo, find_all: bool
) -> list[Mode]:
    """Return the modes for a bisect. It runs a whole epoch, so the run's device comes before the CPU."""
    if device not in (None, "cpu"):
        return modes_for(manifest, str(device), size)
    if not _fits(size):
        return [_SHAPES_ONLY]
    with_weights = list(map(Mode, dict.fromkeys([device or manifest.setup.device, "cpu"])))
    shapes_first = lacks_weights(snapshot) or (_is_costly(size) and not find_all)
    return [_SHAPES_ONLY, *with_weights] if shapes_first else with_weights


def snapshots_before(manifest: Manifest, info: StepInfo) -> list[SnapshotInfo]:
    """Return the snapshots from which this step can be replayed, oldest first.

    The sanity check's counts only if there is no other, since it does not describe the module in training.
    """
    earlier = [snapshot for snapshot in manifest.snapshots if snapshot.serial <= info.serial] or manifest.snapshots[:1]
    return [snapshot for snapshot in earlier if snapshot.step.stage != "sanity_check"] or earlier


def latest_snapshot(manifest: Manifest) -> SnapshotInfo:
    """Return the newest snapshot before the suspects, and a finite one if there is any."""
    snapshots = snapshots_before(manifest, manifest.suspects[0])
    return next((snapshot for snapshot in reversed(snapshots) if snapshot.finite), snapshots[-1])


def lacks_weights(snapshot: SnapshotInfo) -> bool:
    return snapshot.contents in ("no_weights", "sharded")


def _fits(size: Size) -> bool:
    return size.state + _COPIES * size.trained < min(limit.free for limit in limits())


def _is_costly(size: Size) -> bool:
    return size.weights > _HEAVY or _OPERATIONS * size.parameters * size.positions > _SLOW
