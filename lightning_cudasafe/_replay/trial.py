"""One trial: some recorded steps, run from an anchor under the watcher."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._bundle import revive
from .._bundle.manifest import AnchorRecord, BundleError, Setup, StepRecord
from .._capture import rng
from .._capture.budget import memory_limit
from .._capture.device import Device
from .._capture.faults import headline, is_out_of_memory, leak
from .._capture.flags import apply_flags
from .._capture.patches import Patches
from .._capture.state import named_state
from .._capture.surroundings import NAN_CHECK
from .._diagnose.failure import Failure
from .._diagnose.kernels import Kernels
from .._diagnose.layout import leaves_of
from .._diagnose.provenance import Trace, trace
from .._diagnose.tape import Tape, is_dense
from .._diagnose.watcher import Watcher
from .._report.model import TensorSummary
from .driver import Driver
from .ranks import join_group
from .redirect import redirected_to_cpu
from .unfused import unfuse_operators

NO_DEVICE = "the device is not available here"
BUSY = "the device is busy: another process has it to itself"
FULL = "the device has too little free memory"
NO_MEMORY = "there was not enough memory"

_TAPED_STEPS = 40
_TRUE = ("1", "y", "yes", "t", "true")  # as c10d reads its variables


@dataclass(frozen=True)
class Trial:
    anchor: AnchorRecord
    steps: list[StepRecord]
    device: str = "cpu"
    autocast: bool = True
    batches: Mapping[int, Any] = field(default_factory=dict)  # by serial, instead of the recorded ones
    seed: int | None = None  # for the last step, instead of its recorded random states
    halt_at_silent: bool = False
    traced: frozenset[int] | None = None  # trace the failure, and be sure to tape these steps

    def through(self, serial: int) -> "Trial":
        return replace(self, steps=[record for record in self.steps if record.serial <= serial])


@dataclass
class Outcome:
    failure: Failure | None = None
    trouble: str | None = None  # why the trial itself could not run
    is_silent: bool = False  # the failure is of a kernel that does not assert
    poisoned_at: int | None = None  # the first step after which the module held a new NaN or infinity
    drew: bool = False
    divided_by_zero: bool = False
    asked_for_cuda: bool = False  # on the CPU, and so may have taken another branch than the run
    healthy_operands: dict[tuple[str | None, str | None, str], TensorSummary] = field(default_factory=dict)
    trace: Trace | None = None
    seconds: float = 0

    @property
    def passed(self) -> bool:
        return self.failure is None and self.trouble is None


@dataclass(frozen=True)
class Stage:
    """What all the trials of one bundle have in common."""

    folder: Path
    setup: Setup
    fatal: bool
    model: Callable[[], nn.Module] | None  # builds a module to use instead of the anchor's

    def run(self, trial: Trial, on_failure: Callable[[Failure, BaseException], None] | None = None) -> Outcome:
        """`on_failure` gets the exception that ended the step, while its frames are still there."""
        try:
            device = claim(trial.device)
            if device is None:
                return Outcome(trouble=NO_DEVICE)
            with self._as_in_the_run(trial, device):
                return self._run(trial, device, on_failure)
        except BundleError as error:
            return Outcome(trouble=str(error).removesuffix("."))
        except Exception as error:
            leak(error)
            return Outcome(trouble=_trouble(error))

    def run_unwatched(self, trial: Trial) -> None:
        try:
            device = claim(trial.device)
        except RuntimeError as error:
            raise BundleError(f"Cannot run on {trial.device}: {_trouble(error)}.") from error
        if device is None:
            raise BundleError(f"Cannot run on {trial.device}: {NO_DEVICE}.")
        with self._as_in_the_run(trial, device):
            driver = self._driver(trial, device)
            for record in trial.steps:
                driver.run(record, self._prepare(driver, record, device))
        Device(device).wait()

    @contextmanager
    def _as_in_the_run(self, trial: Trial, device: torch.device) -> Iterator[None]:
        apply_flags(self.setup.flags, is_runs_device=device.type == self.setup.device_type)
        with Patches() as patches:
            unfuse_operators(patches)
            join_group(self.setup, trial.anchor.step.rank, patches)
            if device.type == "cpu":
                patches.enter_context(redirected_to_cpu(self.setup))
            yield

    def _driver(self, trial: Trial, device: torch.device) -> Driver:
        try:
            anchor = revive.load_anchor(self.folder, trial.anchor, device)
        except (ImportError, AttributeError) as error:
            if self.model is None:
                raise BundleError(
                    f"the saved model needs code that does not import here ({error}). "
                    "Run this in the project's folder and environment, or give a new model with --model"
                ) from error
            anchor = {"module": None, "weights": revive.read_anchor(self.folder, trial.anchor)[0]}
        model = self.model and self.model()
        return Driver(self.setup, anchor, trial.anchor.step, device, autocast=trial.autocast, model=model)

    def _prepare(self, driver: Driver, record: StepRecord, device: torch.device) -> Any:
        """Returns the recorded batch."""
        recorded = revive.load_step(self.folder / record.file, device)
        driver.prepare(record, recorded["settings"])
        rng.set_states(recorded["rng"], device)
        return recorded["batch"]

    def _run(
        self, trial: Trial, device: torch.device, on_failure: Callable[[Failure, BaseException], None] | None
    ) -> Outcome:
        driver, outcome = self._driver(trial, device), Outcome()
        kernels = Kernels(self.setup, is_on_cpu=device.type == "cpu")
        watcher = Watcher(driver.module, Device(device), kernels, fatal=self.fatal, halt_at_silent=trial.halt_at_silent)
        if self.setup.stop_on_nonfinite:
            driver.before_backward(watcher.check_loss)
        if self.fatal and self.setup.world_size > 1 and self.setup.variables.get(NAN_CHECK, "0").lower() in _TRUE:
            driver.before_reduction(watcher.check_gradients)
        tape = None if trial.traced is None else Tape(memory_limit() // 8, trial.traced)
        taped = {record.serial for record in trial.steps[-_TAPED_STEPS:]} | (trial.traced or set())
        state = list(named_state(driver.module, driver.trainer.optimizers))
        nonfinite = _nonfinite(driver) if len(trial.steps) > 1 else set()
        leak(driver, watcher)
        # Anomaly mode's own NaN check would fire on a gradient scaler's routine overflows.
        with torch.autograd.set_detect_anomaly(tape is not None, check_nan=False):
            for record in trial.steps:
                batch = self._prepare(driver, record, device)
                batch = trial.batches.get(record.serial, batch)
                if trial.seed is not None and record is trial.steps[-1]:
                    rng.reseed(trial.seed, device)
                if tape is not None and record.serial in taped:
                    tape.begin_step(record.serial, leaves_of(batch))
                with watcher.watching(record.serial, tape if record.serial in taped else None):
                    driver.run(record, batch)
                if watcher.caught is not None:
                    break
                if outcome.poisoned_at is None and record is not trial.steps[-1] and _nonfinite(driver) - nonfinite:
                    outcome.poisoned_at = record.serial
        outcome.failure = watcher.caught.failure if watcher.caught else watcher.silent
        outcome.is_silent = watcher.caught is None and watcher.silent is not None
        outcome.drew, outcome.divided_by_zero = watcher.drew, kernels.divided_by_zero
        outcome.asked_for_cuda = watcher.placement is not None and watcher.placement.asked_for_cuda
        outcome.healthy_operands = watcher.healthy_operands
        if on_failure and watcher.caught and watcher.stopped_by:
            on_failure(watcher.caught.failure, watcher.stopped_by)
        if tape is not None and watcher.caught is not None:
            state += named_state(driver.module, driver.trainer.optimizers)
            outcome.trace = trace(
                tape,
                watcher.caught.tape_length,
                watcher.caught.seeds,
                state,
                are_bad_values=watcher.caught.failure.value is not None,
            )
        return outcome


def claim(name: str) -> torch.device | None:
    """None if there is no such device. Raises its error if it is there and cannot be used."""
    if name == "cpu":
        return revive.CPU
    try:
        device = torch.device(name)
        module = torch.get_device_module(device)
    except RuntimeError:  # torch does not know a device whose backend is not installed
        return None
    if not module.is_available():
        return None
    index = device.index if device.index is not None and device.index < module.device_count() else 0
    torch.accelerator.set_device_index(index)
    Device(device := torch.device(device.type, index)).wait()  # this makes its context
    return device


def _trouble(error: Exception) -> str:
    if is_out_of_memory(error):
        return NO_MEMORY if isinstance(error, MemoryError) else FULL
    return BUSY if "busy or unavailable" in str(error) else headline(error)


def _nonfinite(driver: Driver) -> set[str]:
    tensors = named_state(driver.module, driver.trainer.optimizers)
    dense = ((name, t) for name, t in tensors if not torch.nn.parameter.is_lazy(t) and is_dense(t))
    return {name for name, tensor in dense if tensor.is_floating_point() and not tensor.isfinite().all()}
