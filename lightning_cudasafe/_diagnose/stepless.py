"""What can be said of a run whose batches were recorded, and whose step is not known."""

import re
from dataclasses import replace

from .._bundle.manifest import Manifest
from .._report.model import NO_STEP, Advice, Caveat
from .._report.report import Report

REASON = "the script gave no step to replay"
_FOR_A_REPLAY = (
    "For a replay, which can prove the record and trace a NaN, put the loop's body into a function, and add:"
)
_WITH_A_LOADER = """from lightning_cudasafe import watch
with watch(model, optimizer) as run:
    for batch in run.batches(loader):
        loss = run.step(train_step, batch)"""
_FOR_A_REPLAY_OF_INPUTS = "For a replay, which can trace the value back to the inputs, run the model through `watch`:"
_WITHOUT_A_LOADER = """from lightning_cudasafe import watch
with watch(model) as run:  # and the optimizer, if there is one
    output = run.step(function, inputs)"""
_MEANINGS = {  # by the texts of torch's kernels
    r"n_classes|target index is out of bounds": "a class label is negative, or not below the number of classes",
    r"srcIndex < srcSelectDimSize|vectorized gather": "an index is outside an embedding or another table",
    r"numRows|EmbeddingBag|embedding_renorm_": "an index is outside an embedding table",
    r"idx_dim >= 0|dstIndex < dstAddDimSize": "an index of gather, scatter, one_hot or index_add is out of range",
    r"index out of bounds": "an index is outside the tensor that it indexes",
    r"input_val >= zero": "binary cross-entropy got a probability outside [0, 1], or NaN",
    r"target_val >= zero": "binary cross-entropy got a target outside [0, 1], or NaN",
    r"probability tensor|cumdist|0 <= p\d|invalid Poisson": "a random draw got an impossible probability, or NaN",
}


def explained(report: Report, manifest: Manifest) -> Report:
    """Say that nobody is accused, and how to get a replay.

    The loop may fetch ahead, so a step with a lead is a suspect too.
    """
    cause = manifest.cause
    order = [info.step for info in manifest.steps]
    if manifest.steps:
        advice = Advice(_FOR_A_REPLAY, _WITH_A_LOADER)
    else:
        advice = Advice(_FOR_A_REPLAY_OF_INPUTS, _WITHOUT_A_LOADER)
    return replace(
        report,
        surfaced_step=report.surfaced_step if manifest.steps else None,
        suspects=sorted({*report.suspects, *(lead.step for lead in report.leads)}, key=order.index),
        explanation=f"Nobody is accused: {REASON}.",
        problem=cause.assertion and _in_words(cause.assertion),
        source=None if cause.device_died else cause.source,  # a device's error surfaces at an innocent line
        advice=[advice],
        caveats=[Caveat(NO_STEP, "No step was recorded.", matters=False)],
    )


def _in_words(assertion: str) -> str:
    meaning = next((words for pattern, words in _MEANINGS.items() if re.search(pattern, assertion)), None)
    return f"{meaning} (the kernel asserted `{assertion}`)" if meaning else f"a kernel asserted `{assertion}`"
