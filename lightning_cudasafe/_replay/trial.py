"""One trial: some recorded steps, run from a snapshot under the tracer."""

import math
import pickle
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from .._bundle import process_state, revive
from .._bundle.manifest import BundleError, Cause, Setup, SnapshotInfo, StepInfo, read_manifest
from .._bundle.withheld import Reads, noting_reads
from .._ops.failure import EXCEPTION, Failure
from .._ops.layout import leaves_of
from .._ops.provenance import Trace, trace
from .._ops.rules.kernels import Kernels
from .._ops.sites import Site
from .._ops.summary import decode, is_vocabulary, layers_of_size
from .._ops.tape import Tape
from .._ops.tracer import OperandKey, Tracer, lacks_kernel
from .._record.loop import LoopState, learning_rate
from .._record.memory_budget import limits
from .._record.setup import NAN_CHECK
from .._record.snapshots.state import named_state
from .._report.model import TensorSummary
from .._util import rng
from .._util.bugs import is_our_bug
from .._util.denials import noting_denials
from .._util.device import Device
from .._util.errors import frames_of, headline, leak, users_line
from .._util.flags import apply_flags
from .._util.memory import is_dense
from .._util.patches import Patches
from .._util.shape_only_tensors import Unknown, is_shape_only, restore_values
from . import guard
from .guard import refusals
from .ranks import join_group
from .redirect import redirected_to_cpu
from .runner import HookLog, StepRunner, runner_for
from .shape_only.stage import prepare_model, without_weights
from .trial_error import TrialError, TrialErrorKind
from .unfused import unfuse_operators, use_plain_attention

SHAPE_ONLY = "meta"  # the device that a user names to get only a replay without weights

_TAPED_STEPS = 40
_TRUE = ("1", "y", "yes", "t", "true")  # as c10d reads its variables


@dataclass(frozen=True)
class Trial:
    """Some steps to run from a snapshot, and what to change or note on the way."""

    snapshot: SnapshotInfo
    steps: list[StepInfo]
    device: str = "cpu"
    autocast: bool = True
    shape_only: bool = False  # on the CPU
    must_reach: Site | None = None  # a shape-only trial has not passed unless its last step checked this op
    batches: Mapping[int, object] = field(default_factory=dict)  # by serial, instead of the recorded ones
    further_batches: Sequence[object] = ()  # the last step is run again with each, which is quicker than a trial each
    seed: int | None = None  # for the last step, instead of its recorded random states
    halt_at_silent: bool = False
    passes_missing_kernels: bool = False  # a step that the CPU cannot finish counts for as far as it got
    traced: frozenset[int] | None = None  # trace the failure, and be sure to tape these steps
    tapes_all: bool = False  # as far as memory allows: a hook may use what any step of the epoch left
    follows: Failure | None = None  # if set, trace every index that the last step gives to this failure's table
    runs_callbacks: bool = True
    notes_asking: bool = False  # find out `asked_for_cuda`. That slows down all Python code in the step
    before_step: Callable[[StepInfo, LoopState], None] | None = None

    def with_batch(self, serial: int, batch: object) -> "Trial":
        return replace(self, batches={**self.batches, serial: batch})

    def through(self, serial: int) -> "Trial":
        return replace(self, steps=[info for info in self.steps if info.serial <= serial])


@dataclass
class Outcome:
    """What one trial showed."""

    failure: Failure | None = None
    trial_error: TrialError | None = None
    missing_kernel: TrialError | None = None  # what kept a step from finishing
    unknown: str | None = None  # the first thing that could not be done or checked without the weights
    is_cut_short: bool = False  # a step ended at that unknown thing
    has_unchecked_op: bool = False  # its rule needed values that come from the weights
    is_silent: bool = False  # the failure is of a kernel that does not assert
    poisoned_at: int | None = None  # the first step after which the module held a new NaN or infinity
    drew: bool = False
    drew_unseen: bool = False  # from Python's or NumPy's generator, in the last step
    divided_by_zero: bool = False
    asked_for_cuda: bool = False  # on the CPU, and so may have taken another branch than the run
    healthy_operands: dict[OperandKey, TensorSummary] = field(default_factory=dict)
    trace: Trace | None = None
    hooks: HookLog = field(default_factory=HookLog)
    losses: dict[int, float] = field(default_factory=dict)  # this and the next two are by global step
    rates: dict[int, float | None] = field(default_factory=dict)
    weights: dict[int, float] = field(default_factory=dict)  # the largest, in a trial that is traced
    seconds: float = 0
    further_batches: int = 0  # how many of the trial's `further_batches` it began
    withheld: frozenset[str] = frozenset()  # the names of the secrets whose placeholders were read

    @property
    def passed(self) -> bool:
        return self.failure is None and self.trial_error is None

    @property
    def missing_values(self) -> TrialError | None:
        return TrialError(TrialErrorKind.UNKNOWN, self.unknown) if self.unknown else None

    def fails_like(self, failure: Failure) -> bool:
        """Whether the trial failed in the same way, in any step."""
        return self.failure is not None and self.failure.is_same(failure)

    def repeats(self, failure: Failure) -> bool:
        """Whether the trial failed in the same way in the same step."""
        return self.failure is not None and self.failure.is_same(failure) and self.failure.serial == failure.serial


@dataclass(frozen=True)
class Replayer:
    """Holds what all the trials of one bundle have in common, and runs one in this process."""

    folder: Path
    setup: Setup
    cause: Cause
    model: Callable[[], nn.Module] | None  # builds a module to use instead of the snapshot's

    @property
    def fatal(self) -> bool:
        return self.cause.device_died

    def run(self, trial: Trial, on_failure: Callable[[Failure, BaseException], None] | None = None) -> Outcome:
        """Run the trial. `on_failure` gets the exception that ended the step, while its frames are still there."""
        with noting_reads() as reads:
            outcome = self._try(trial, reads, on_failure)
        return replace(outcome, withheld=reads.names(outcome.hooks.skipped))

    def _try(self, trial: Trial, reads: Reads, on_failure: Callable[[Failure, BaseException], None] | None) -> Outcome:
        began = time.monotonic()
        try:
            device = claim(trial.device)
            if isinstance(device, TrialError):
                return Outcome(trial_error=device)
            with self._as_in_the_run(trial, device):
                return replace(self._run(trial, device, reads, on_failure), seconds=time.monotonic() - began)
        except Unknown as unknown:
            return Outcome(trial_error=TrialError(TrialErrorKind.UNKNOWN, _in_words(unknown)))
        except Exception as error:
            leak(error)
            return Outcome(trial_error=TrialError.of(error))

    def run_unwatched(self, trial: Trial) -> None:
        """Run the trial's steps without the tracer, so that any error is raised as it was in the run."""
        device = claim(trial.device)
        if isinstance(device, TrialError):
            raise BundleError(f"Cannot run on {trial.device}: {device}.")
        with self._as_in_the_run(trial, device):
            runner = self._runner(trial, device, self._hook_log(trial))
            for info in trial.steps:
                runner.run(info, self._prepare(runner, info, device))
        Device(device).wait()

    @contextmanager
    def _as_in_the_run(self, trial: Trial, device: torch.device) -> Iterator[None]:
        apply_flags(self.setup.flags, is_runs_device=device.type == self.setup.device_type)
        with Patches() as patches:
            unfuse_operators(patches)
            patches.enter_context(guard.in_runs_folder(self.setup.working_directory))
            patches.enter_context(guard.kept_alive())
            join_group(self.setup, trial.snapshot.step.rank, patches)
            if device.type == "cpu":
                patches.enter_context(redirected_to_cpu(self.setup))
            if trial.shape_only:
                patches.enter_context(without_weights())
            yield

    def _hook_log(self, trial: Trial) -> HookLog:
        return HookLog(trial.runs_callbacks, None if self.fatal else self.cause)

    def _runner(self, trial: Trial, device: torch.device, hooks: HookLog) -> StepRunner:
        try:
            snapshot = revive.load_snapshot(self.folder, trial.snapshot, device, shape_only=trial.shape_only)
        except (ImportError, AttributeError) as error:
            if is_our_bug(error):
                raise
            if self.model is None:
                raise BundleError(
                    f"the saved model needs code that does not import here ({error}). "
                    "Run this in the project's folder and environment, or give a new model with --model"
                ) from error
            snapshot = {"module": None, "weights": revive.read_snapshot(self.folder, trial.snapshot)[0]}
        if self.model is None:  # a fix may be to one of these
            process_state.restore(snapshot.get("process", []))
        later = read_manifest(self.folder).with_more_functions(trial.snapshot) if trial.snapshot.functions else None
        if later:
            snapshot["later"] = partial(revive.load_snapshot, self.folder, later, device, shape_only=trial.shape_only)
        model = self.model() if self.model else None
        runner = runner_for(self.setup)(self.setup, snapshot, trial.snapshot.step, device, trial.autocast, model, hooks)
        if device.type == "cpu":
            use_plain_attention(runner.state.module)
        if trial.shape_only:
            prepare_model(runner.state.module, runner.state.optimizers)
        guard.divert_native_code()
        return runner

    def _prepare(self, runner: StepRunner, info: StepInfo, device: torch.device) -> object:
        """Restore the loop and the random states to just before the step, and return its recorded batch."""
        recorded = revive.load_step(self.folder / info.file, device)
        runner.prepare(info, recorded["settings"])
        rng.set_states(recorded["rng"], device)
        return recorded["batch"]

    def _run(
        self,
        trial: Trial,
        device: torch.device,
        reads: Reads,
        on_failure: Callable[[Failure, BaseException], None] | None,
    ) -> Outcome:
        outcome = Outcome(hooks=self._hook_log(trial))
        reads.running_hook = lambda: outcome.hooks.running
        earlier_refusals = len(refusals.so_far)
        runner = self._runner(trial, device, outcome.hooks)
        kernels = Kernels(self.setup, is_on_cpu=device.type == "cpu")
        tracer = Tracer(
            runner.state.module,
            Device(device),
            kernels,
            self.fatal,
            trial.halt_at_silent,
            lambda: outcome.hooks.running,
            trial.follows,
        )
        if tracer.placement:
            tracer.placement.sees_calls = trial.notes_asking

        def note_loss(loss: torch.Tensor) -> None:
            if (size := tracer.read(loss)) is not None:
                step = info.step.global_step
                rate = learning_rate(runner.state)
                outcome.losses[step] = size
                outcome.rates[step] = rate if math.isfinite(rate) else None

        runner.before_backward(note_loss)
        if self.setup.stop_on_nonfinite and not self.fatal:
            runner.before_backward(tracer.check_loss)
        if self.fatal and self.setup.world_size > 1 and self.setup.variables.get(NAN_CHECK, "0").lower() in _TRUE:
            runner.before_reduction(tracer.check_gradients)
        room = min(limit.free for limit in limits()) // 2
        tape = None if trial.traced is None else Tape(room, trial.traced, runner.state.module.parameters())
        latest = trial.steps if trial.tapes_all else trial.steps[-_TAPED_STEPS:]
        if trial.follows:
            latest = []
        taped = {info.serial for info in latest}.union(trial.traced or ())
        state = list(named_state(runner.state.module, runner.state.optimizers))
        nonfinite = _nonfinite(runner) if len(trial.steps) > 1 else set()
        leak(runner, tracer)
        # Anomaly mode's own NaN check would fire on a gradient scaler's routine overflows.
        could_be_backward = trial.must_reach is None or trial.must_reach.backward  # a shape-only trial traces no NaN
        needs_forward_stacks = tape is not None and could_be_backward and not trial.follows
        with torch.autograd.set_detect_anomaly(needs_forward_stacks, check_nan=False):
            for number, info in enumerate([*trial.steps, *trial.steps[-1:] * len(trial.further_batches)]):
                batch = self._prepare(runner, info, device)
                if trial.before_step:
                    trial.before_step(info, runner.state)
                further = max(number + 1 - len(trial.steps), 0)
                outcome.further_batches = further
                batch = trial.further_batches[further - 1] if further else trial.batches.get(info.serial, batch)
                if trial.seed is not None and info is trial.steps[-1]:
                    rng.reseed(trial.seed, device)
                if tape is not None and info.step.stage == "train":
                    outcome.weights[info.step.global_step] = _largest_weight(runner)
                before = _host_generators() if info is trial.steps[-1] or tape else None
                if tape is not None and info.serial in taped:
                    tape.begin_step(info.serial, leaves_of(batch))
                try:
                    with (
                        noting_denials() as denials,
                        tracer.watching(info.serial, tape if info.serial in taped else None),
                    ):
                        runner.run(info, batch)
                except Unknown as unknown:
                    outcome.unknown = outcome.unknown or _in_words(unknown)
                    outcome.is_cut_short = True
                    outcome.hooks.running = None
                except Exception as error:
                    if not (trial.passes_missing_kernels and kernels.imitates_device and lacks_kernel(error, True)):
                        raise
                    outcome.missing_kernel = TrialError.of(error)
                if denials:  # the step may have caught the error, and gone another way than in the run
                    outcome.hooks.leave_out("A part of the step", "batch", denials[0])
                if tracer.caught is not None or (trial.further_batches and tracer.silent):
                    break
                if outcome.poisoned_at is None and info is not trial.steps[-1] and _nonfinite(runner) - nonfinite:
                    outcome.poisoned_at = info.serial
        if tracer.caught and tracer.stopped_by:
            refused = [*refusals.in_imports, *refusals.so_far[earlier_refusals:]]
            if reason := _caused_by_guard(tracer.caught.failure, tracer.stopped_by, outcome.hooks, refused):
                return Outcome(trial_error=TrialError(TrialErrorKind.OTHER, reason), hooks=outcome.hooks)
        caught = tracer.caught
        outcome.drew_unseen = before is not None and before != _host_generators()
        if caught:
            caught = replace(caught, failure=_with_its_table(caught.failure, runner))
        outcome.failure = caught.failure if caught else tracer.silent
        outcome.is_silent = caught is None and tracer.silent is not None
        outcome.drew = tracer.drew
        outcome.divided_by_zero = kernels.divided_by_zero
        outcome.asked_for_cuda = self.fatal and tracer.placement is not None and tracer.placement.has_asked
        outcome.unknown = outcome.unknown or tracer.unchecked or outcome.hooks.unknown
        outcome.has_unchecked_op = tracer.unchecked is not None
        if trial.must_reach and not outcome.failure and trial.must_reach not in tracer.checked:
            outcome.trial_error = outcome.missing_kernel or outcome.missing_values
        outcome.healthy_operands = tracer.healthy_operands
        if on_failure and caught and tracer.stopped_by:
            on_failure(caught.failure, tracer.stopped_by)
        if tape is not None and tracer.followed:
            restore_values()
            with _disable_current_modes():
                outcome.trace = trace(tape, len(tape.steps[-1].entries), tracer.followed, state, are_bad_values=True)
        elif tape is not None and caught is not None and not trial.follows:
            state += named_state(runner.state.module, runner.state.optimizers)
            are_bad_values = caught.failure.value is not None
            state = [(name, tensor) for name, tensor in state if not is_shape_only(tensor)]
            restore_values()
            with _disable_current_modes():
                outcome.trace = trace(tape, caught.tape_length, caught.seeds, state, are_bad_values=are_bad_values)
        return outcome


def _with_its_table(failure: Failure, runner: StepRunner) -> Failure:
    """Add to a bad index which layers share its table's size, whether that is a vocabulary, and its token."""
    if not (isinstance(failure.value, int) and failure.size):
        return failure
    module = runner.state.module
    weights = [each for each in (*module.parameters(), *module.buffers()) if not nn.parameter.is_lazy(each)]
    return replace(
        failure,
        layers=tuple(name for name in layers_of_size(module, failure.size) if name and name != failure.site.module),
        has_no_such_weight=all(failure.size not in weight.shape for weight in weights),
        is_token_table=is_vocabulary(module, failure.size),
        token=decode(runner.owners, failure.value, failure.size),
    )


def _caused_by_guard(failure: Failure, error: BaseException, hooks: HookLog, refused: list[str]) -> str | None:
    """Say how the guard may have caused a step's error. A command that was not run gave no output to parse, say."""
    if refusal := refusals.refusal_behind(error):
        return refusal
    if refused and failure.rule == EXCEPTION and not hooks.is_the_runs(error):
        return f"{refused[-1]}, and the step then raised {headline(error)}"
    return None


def _in_words(unknown: Unknown) -> str:
    return f"{unknown}{refusals.at_line(users_line(frames_of(unknown)))}"


def claim(name: str) -> torch.device | TrialError:
    """Make the named device the current one and start it, or say why it cannot be used."""
    if name == "cpu":
        return revive.CPU
    module = None
    try:
        device = torch.device(name)
        module = torch.get_device_module(device)
        if module.is_available():
            index = device.index if device.index is not None and device.index < module.device_count() else 0
            torch.accelerator.set_device_index(index)
            device = torch.device(device.type, index)
            Device(device).wait()  # this makes its context
            return device
    except RuntimeError as error:
        if module is not None:  # else torch does not know it, because its backend is not installed
            return TrialError.of(error)
    return TrialError(TrialErrorKind.NO_DEVICE)


def _host_generators() -> object:
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


def _largest_weight(runner: StepRunner) -> float:
    weights = [each.detach() for each in runner.state.module.parameters() if is_dense(each) and each.requires_grad]
    return max((float(each.abs().max().nan_to_num(math.inf, math.inf)) for each in weights if each.numel()), default=0)


def _nonfinite(runner: StepRunner) -> set[str]:
    """Return the names of the module's and the optimizers' tensors that hold a NaN or an infinity."""
    dense = ((name, t) for name, t in named_state(runner.state.module, runner.state.optimizers) if is_dense(t))
    return {name for name, t in dense if t.is_floating_point() and t.itemsize > 1 and not t.isfinite().all()}
