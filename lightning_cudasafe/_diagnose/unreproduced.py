"""What to say, and to advise, when no attempt reproduced the failure."""

from pathlib import PurePath
from typing import NamedTuple

from .._bundle.device_errors import DeviceErrorKind
from .._replay.trial_error import TrialError, TrialErrorKind
from .._report.model import Advice, Verdict
from .._report.wording import command
from .reproduce import Attempt, Result
from .trials import Trials

_CPU_ONLY = {
    Result.BY_A_DRAW: "Nobody is accused: the CPU fails only by a random draw that the device made differently.",
    Result.BY_A_BRANCH: "Nobody is accused: the CPU fails in a branch that the device does not take.",
}
_NOT_REPLAYED = {
    "lightning": "Setup hooks, Lightning's own callbacks and the loader",
    "plain": "The loader and the loop's lines outside the step function",
    "huggingface": "The Trainer's callbacks, its metrics and the loader",
}
_WHEN_TO_RETRY = {
    TrialErrorKind.NO_DEVICE: "Some faults show only on the device. On a machine that has one, run:",
    TrialErrorKind.BUSY: (
        "The device was busy: it allows one process at a time. Once the training process has exited, run:"
    ),
    TrialErrorKind.FULL: "The device had too little free memory. Once the training process has exited, run:",
}


class Explained(NamedTuple):
    """Why the attempts have not reproduced the failure."""

    best: Attempt  # the most telling one
    verdict: Verdict
    explanation: str


def explain(trials: Trials, attempts: list[Attempt]) -> Explained:
    ran = [each for each in attempts if each.outcome.trial_error != TrialError(TrialErrorKind.NO_DEVICE)] or attempts
    with_weights = [each for each in ran if not each.trial.shape_only]
    if any(each.result is not Result.TRIAL_ERROR or each.trial.device == "cpu" for each in with_weights):
        ran = with_weights
    on_device = _on_device(ran)
    best = on_device[-1] if on_device else min(ran, key=lambda each: each.result.value)
    trial_error = best.outcome.trial_error
    if trial_error and trial_error.kind is TrialErrorKind.UNKNOWN:
        return Explained(best, "replay_failed", f"Nobody is accused: the step was replayed, but {trial_error}.")
    if best.result is Result.BY_A_DRAW and best.trial.shape_only:
        return Explained(
            best, "replay_failed", "Nobody is accused: without weights, the random draws are not those of the run."
        )
    if best.result is Result.PASSED and best.trial.shape_only and not trials.has_fresh_model:
        blind = "which says nothing of faults in the weights or inside kernels"
        return Explained(best, "replay_failed", f"Nobody is accused: the suspect steps pass without weights, {blind}.")
    if best.result is Result.TRIAL_ERROR:
        return Explained(best, "replay_failed", f"The replay failed for its own reasons: {trial_error}.")
    if best.result is Result.DIFFERENT:
        cause = trials.manifest.cause
        if cause.device_died and cause.device_error_kind not in (DeviceErrorKind.ASSERT, DeviceErrorKind.UNKNOWN):
            why = "cannot have given the error that the device died of"
        else:
            why = "is not the one that the run had"
        return Explained(best, "different_failure", f"This failure {why}, so nobody is accused.")
    best = next(each for each in reversed(ran) if each.result is best.result)
    is_on_both = on_device and ran[0].trial.device == "cpu"
    places = "CPU and on the device" if is_on_both else best.trial.device.replace("cpu", "CPU")
    explanation = _CPU_ONLY.get(best.result, f"The suspect steps pass on {places}, so nobody is accused.")
    if best.result is Result.PASSED and _points_to_the_loader(trials):
        source = trials.manifest.cause.source if trials.manifest.cause.in_loader else None
        line = f" It surfaced at {PurePath(source.file).name}:{source.line}." if source else ""
        explanation += (
            " The loader does work of its own on the device, so the fault is most likely there, "
            f"in the dataset or the collate function.{line}"
        )
    if trials.has_fresh_model:
        explanation = f"With the given model, the suspect steps pass on {places}."
    if trial_error := next((each.outcome.trial_error for each in ran if each.outcome.trial_error), None):
        explanation += f" Not every replay could run: {trial_error}."
    return Explained(best, "not_reproduced", explanation)


def advise(trials: Trials, attempts: list[Attempt], verdict: Verdict) -> list[Advice]:
    cause = trials.manifest.cause
    last = attempts[-1]
    advice = []
    if cause.device_died and cause.device_error_kind is DeviceErrorKind.HARDWARE and not trials.has_fresh_model:
        return [Advice("No input causes this error. Look for Xid errors in dmesg, and at `nvidia-smi -q -d ECC`.")]
    trial_error = last.outcome.trial_error
    if last.trial.device != "cpu" and trial_error:
        otherwise = f"The replay on the device failed ({trial_error}). To try again:"
        text = _WHEN_TO_RETRY.get(trial_error.kind, otherwise)
        device = last.trial.device.partition(":")[0]
        advice.append(Advice(text, command("cudasafe", "replay", str(trials.folder), "--device", device)))
    if verdict == "not_reproduced" and not trials.has_fresh_model and not trials.stop:
        advice += map(Advice, _what_else(trials, tried_device=bool(_on_device(attempts))))
    return advice


def _points_to_the_loader(trials: Trials) -> bool:
    """Whether the device died, and the loader does work of its own on the device."""
    cause = trials.manifest.cause
    is_moved_later = trials.manifest.setup.loop != "plain"  # a plain loop may have moved the batch itself
    uses_device = cause.in_loader or (is_moved_later and any(info.on_device for info in trials.manifest.suspects))
    return cause.device_died and cause.device_error_kind is not DeviceErrorKind.HARDWARE and uses_device


def _on_device(attempts: list[Attempt]) -> list[Attempt]:
    return [each for each in attempts if each.trial.device != "cpu" and each.result is not Result.TRIAL_ERROR]


def _what_else(trials: Trials, tried_device: bool) -> list[str]:
    cause = trials.manifest.cause
    where = f"{_NOT_REPLAYED[trials.manifest.setup.loop]} are not replayed, so look at what they compute"
    if _points_to_the_loader(trials):
        return ["Run the loader alone with CUDA_LAUNCH_BLOCKING=1, or keep its work on the CPU, to get the line."]
    if trials.manifest.setup.compiled and cause.device_died and tried_device:
        generated = "The fault may be in a kernel that torch.compile generated: rerun with TORCHDYNAMO_DISABLE=1 to see"
        return [f"{generated}.", f"{where}."]
    if cause.kind == "abort":
        other = "The process may have died of something else, such as a collective that timed out or a native library"
        return [f"{other}: see what it printed last.", f"{where}."]
    if not (cause.device_died and tried_device):
        return [f"{where}."]
    hardware = "A fault that comes and goes may be a race or the hardware: look for Xid errors in dmesg."
    return [f"{where}, or rerun with CUDA_LAUNCH_BLOCKING=1. {hardware}"]
