"""The fix, chosen by the evidence: who is to blame, where the value came from, and how many records share it."""

import re

from .._ops.failure import KERNEL_FAULT, Failure
from .._ops.ops import is_embedding
from .._ops.provenance import Hit, Start
from .._ops.rules.fixes import MARKERS, UNDEFINED, too_small
from .._ops.table_fields import sequences_of_length
from .._report.wording import listed, number, share
from .conclusion import Discovery
from .count import needed_size
from .finding import Finding

_ARITHMETIC = {"add", "sub", "rsub", "mul", "neg"}
_ROUNDING = {"round", "ceil", "floor", "bucketize", "searchsorted", "int64", "int32", "div", "floor_divide"}
_POSITIONS = re.compile(r"position|wpe|pos_?(emb|enc|table|$)", re.IGNORECASE)
_ADDED_TOKENS = 1000  # an id further past the table than this is no added token


def advise_fix(failure: Failure, finding: Finding) -> str | None:
    """Return the report's `fix`, or None if the cause is not known.

    A named sample gets two fixes, one to the data and one to the model. The one that the count favours comes first.
    """
    fix = model_fix(failure, finding)
    culprit = finding.culprit
    count = finding.count
    if culprit is None or finding.has_found(Discovery.ADDED):
        return fix
    if not finding.names_samples:
        may_be_a_mistake = fix and finding.holds_the_value and finding.conclusion.blame == "batch"
        return (
            f"If the value is a mistake, correct the data or the code that writes it. {fix}"
            if may_be_a_mistake
            else fix
        )
    fix = fix or f"If the data is sound, change the step so that {failure.site.op or 'it'} can take it."
    if count and count.other_values:
        others = listed(list(map(number, count.other_values)), 3)
        fix += f" The data also holds {others}, which would still fail unless the step masks it."
    if count and count.is_common:
        many = f"{share(count.prevalence)}, so the model and the data disagree."
        return f"{many} {fix} Correct or skip those records only if they are wrong."
    named = len(culprit.dataset_indices or culprit.samples or ())
    if count and count.prevalence.records > named:
        return f"{share(count.prevalence)}. If they are wrong, correct or skip them. {fix}"
    if finding.has_found(Discovery.NOT_GIVEN_AGAIN):
        return f"The dataset may draw this value at random or mix it in, so see how it is made. {fix}"
    if not culprit.dataset_indices:
        return f"If the data of {'this sample' if named == 1 else 'these samples'} is wrong, correct it. {fix}"
    if named == 1:
        return f"If this record is wrong, correct or skip it. {fix}"
    return f"If these records are wrong, correct or skip them. {fix}"


def size_for(failure: Failure, finding: Finding) -> int | None:
    """Return the size of a table or a head that would take every value that was seen."""
    if _varying_field_of_that_size(failure, finding):
        return None
    return (finding.count and finding.count.needed_size) or needed_size(failure)


def model_fix(failure: Failure, finding: Finding) -> str | None:
    """Return the change to the model or the step that would keep every record."""
    blame = finding.conclusion.blame
    trace = finding.trace
    lead = finding.lead
    if blame is None or finding.conclusion.fix:
        return blame and finding.conclusion.fix
    if lead and lead.nonfinite:
        return f"{lead.path} already holds {lead.chain[0].value} on loading. If gaps are normal, fill or mask them."
    if trace and trace.origin:
        return _for_a_nan(trace.origin)
    if blame == "state" or failure.is_nonfinite:
        return None
    if failure.size is None or not isinstance(failure.value, int):
        return failure.fix if blame != "batch" or finding.holds_the_value or failure.rule == KERNEL_FAULT else None
    if blame == "random_draw":
        return (
            f"The draw can give {failure.value}. Keep it within 0..{failure.size - 1}: check its bounds and rounding."
        )
    if field := _varying_field_of_that_size(failure, finding):
        return (
            f"The indexed tensor has {failure.size} entries, as {field} has in this batch. So the index points past "
            "the data: correct it, or supply the entries that are missing."
        )
    is_marker = failure.value in MARKERS and not (lead and _ARITHMETIC & {link.name for link in lead.chain[1:]})
    if "one_hot" in str(failure.site.op) and failure.value >= failure.size and failure.value not in MARKERS:
        return (
            f"If such values are real, one_hot needs {_needed(failure, finding, 'classes')} and has {failure.size}. "
            f"Raise num_classes and widen what is computed from its result, or {_renumber(failure, finding)}."
        )
    if failure.rule == "label_out_of_range" and (is_marker or finding.holds_the_value or trace is None):
        fix: str | None = _for_a_label(failure, finding, failure.value, failure.size)
    else:
        lead = lead or (trace.hits[0] if trace and trace.hits else None)
        fix = _for_an_index(failure, finding, lead, failure.value, failure.size)
    is_too_large = failure.value >= failure.size and not (is_marker and failure.rule == "label_out_of_range")
    return _with_whose_size(fix, failure, finding) if fix and is_too_large else fix


def _with_whose_size(fix: str, failure: Failure, finding: Finding) -> str:
    """Add which layers have the size that is too small, and whether it may be the length of a sequence instead."""
    if finding.has_found(Discovery.TOO_LONG) or finding.has_found(Discovery.TOGETHER):
        return fix
    if failure.layers:
        which = "Other layers" if is_embedding(failure.site.op) else "Layers"
        fix += f" {which} of size {failure.size}: {listed(list(map(repr, failure.layers)), 4)}."
    elif failure.rule == "label_out_of_range" and failure.has_no_such_weight:
        fix += f" But no weight has a dim of {failure.size}, so see whether the logits are sliced or transposed."
    if is_embedding(failure.site.op) and finding.trace is None and finding.lead and finding.lead.mask.dim() > 1:
        return f"{fix} If the model also predicts these ids, enlarge its head too."  # only a replay knows its layers
    if is_embedding(failure.site.op) or finding.lead is None:
        return fix
    if sequences := sequences_of_length(failure.size or 0, finding.failing_batch, finding.lead.mask):
        return (
            f"If the value is a position in {sequences[0]}, which is {failure.size} long, it points past the end: "
            f"correct or clip it. Otherwise the model may be too small. {fix}"
        )
    return fix


def _renumber(failure: Failure, finding: Finding) -> str:
    """Advise how to fit the labels to the classes that there are."""
    classes = failure.size or 0
    if size_for(failure, finding) == classes + 1 and not _is_in_use(0, failure, finding):
        return "subtract 1 if the classes are numbered from 1"
    return f"map the labels to 0..{classes - 1}"


def why_count_may_be_low(failure: Failure, finding: Finding) -> str | None:
    """Say why a count may miss records, though it has reached them all."""
    if failure.rule != "index_out_of_range":  # a table may be given several fields, and a loss only one
        return None
    if field := _varying_field_of_that_size(failure, finding):
        return f"The valid range follows the size of {field}, so other records may fail in other batches."
    if finding.may_have_more_fields:
        return "More of the batch may index this table than was checked for the count."
    return None


def is_position_table(module: str | None) -> bool:
    return bool(_POSITIONS.search((module or "").rpartition(".")[2]))


def for_a_long_sequence(positions: int, how_far: str) -> str:
    return (
        f"The sequence is too long for a table of {positions} positions. Truncate it, allowing for "
        f"any offset and for tokens that are generated, or enlarge the position table{how_far}."
    )


def _needed(failure: Failure, finding: Finding, unit: str) -> str:
    """Put the needed size into words. It is a lower bound unless the count has reached every record."""
    is_partial = (
        finding.count is None or not finding.count.prevalence.complete or why_count_may_be_low(failure, finding)
    )
    return f"{size_for(failure, finding)} {unit}" + (" or more" if is_partial else "")


def _for_a_nan(origin: Start) -> str:
    site = origin.site
    op = f"the gradient of {site.forward_op}" if site.backward else site.op
    if origin.is_overflow:
        return f"The values are too large for {op}. Scale the inputs, or compute that part in a wider dtype."
    if site.backward:
        return f"At this input {op} is not finite. Keep the input away from there with a small epsilon or a clamp."
    general = f"Keep {op} away from where it is undefined: add a small epsilon, or leave those elements out before it."
    return UNDEFINED.get(op or "", general)


def _for_a_label(failure: Failure, finding: Finding, value: int, classes: int) -> str:
    if value not in MARKERS:
        if (size := size_for(failure, finding)) is None:
            return f"If {value} is a real class, map the labels to 0..{classes - 1}, and give each class an output."
        return (
            f"Labels reach {size - 1}, so if that is a real class, the head needs "
            f"{_needed(failure, finding, 'outputs')} and has {classes}. Enlarge it, or {_renumber(failure, finding)}."
        )
    if failure.ignored is None:
        return (
            f"{failure.site.op} has no ignore_index. If {value} means 'unlabelled', leave those elements out before it."
        )
    if failure.ignored != -100 or _is_in_use(failure.ignored, failure, finding):
        return (
            f"The labels already mark 'unlabelled' with {failure.ignored}. "
            f"If {value} means that too, replace it by {failure.ignored}."
        )
    return f"{value} usually means 'unlabelled'. If so, pass ignore_index={value} to the loss."


def _is_in_use(label: int, failure: Failure, finding: Finding) -> bool:
    """Whether this batch or a healthy one has that label."""
    if label in failure.also_holds or finding.lead is None:
        return label in failure.also_holds
    fields = (batch.get(finding.lead.path) for batch in finding.batches)
    return any(field is not None and label in field.long() for field in fields)


def _varying_field_of_that_size(failure: Failure, finding: Finding) -> str | None:
    """Return the field whose length the index must stay below, as a graph's edges must stay below its nodes' number.

    A table keeps its size, so only a length that differs in a healthy batch counts.
    """
    op = failure.site.op
    has_a_fixed_size = failure.rule != "index_out_of_range" or is_embedding(op) or "one_hot" in str(op)
    is_negative = isinstance(failure.value, int) and failure.value < 0
    if has_a_fixed_size or is_negative or not finding.holds_the_value:
        return None
    failing, *healthy = finding.batches or [{}]
    for path, field in failing.items():
        for dim, size in enumerate(field.shape):
            others = [each[path].shape[dim] for each in healthy if path in each and each[path].dim() > dim]
            if size == failure.size and any(other != size for other in others):
                return path
    return None


def _for_an_index(failure: Failure, finding: Finding, lead: Hit | None, value: int, size: int) -> str | None:
    ops = {link.name for link in lead.chain[1:]} if lead else set()
    is_copied = lead is not None and lead.copied
    target, unit = too_small(failure.rule, failure.site.op)
    rows = _needed(failure, finding, unit)
    if finding.has_found(Discovery.TOGETHER) and value >= size:
        return (
            f"Together they need {rows}, and there are {size}. Raise that limit, or make batches that stay within it."
        )
    is_shape = finding.has_found(Discovery.TOO_LONG)
    counts_tokens = "cumsum" in ops and finding.names_samples
    if value >= size and not is_copied and (is_shape or counts_tokens or is_position_table(failure.site.module)):
        return for_a_long_sequence(size, f" to {rows}")
    if is_copied and failure.is_token_table and 0 <= value - size < _ADDED_TOKENS:
        return (
            f"Id {value} is past the model's vocabulary of {size}. If tokens were added to the tokenizer, call "
            f"model.resize_token_embeddings(len(tokenizer)): the table needs {rows}."
        )
    if finding.has_found(Discovery.ADDED) and is_copied:
        return (
            f"No item holds {value}: the collate function or the loop writes it, probably as padding. "
            "Pad with a valid value, and mask it."
        )
    is_copied = is_copied or finding.trace is None  # where it came from is not known
    if is_copied and value < 0:
        return f"If {value} marks padding or a missing value, map it to a valid one and mask the result."
    if is_copied:
        return f"If such values are real, {target} needs {rows}, and has {size}."
    if finding.conclusion.blame == "batch":
        return None
    computed = f"The value is computed from {lead.path}" if lead else "The value is computed in the step"
    larger = f" If the value is right, {target} needs {rows}." if value >= size else ""
    if finding.conclusion.blame == "mismatch" and larger:
        return f"{computed}. If that is right, {target} needs {rows}, and has {size}."
    if value == size and size_for(failure, finding) == size + 1 and ops & _ROUNDING and lead and not lead.candidates:
        first = number(lead.chain[0].value)
        return f"{first} gives an index one past the end, as rounding up or an inclusive bound would.{larger}"
    return f"{computed}, and must lie in {failure.valid or f'0..{size - 1}'}. Check how it is computed.{larger}"
