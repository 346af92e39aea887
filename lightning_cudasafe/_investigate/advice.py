"""The fix, chosen by the evidence: who is to blame, where the value came from, and what else the operand held."""

import re

from .._report.wording import number, share
from .._trace.failure import KERNEL_FAULT, Failure
from .._trace.layout import leaves_of
from .._trace.provenance import Hit
from .._trace.rules.fixes import MARKERS
from .finding import Finding
from .out_of_range import is_near_miss

DIVERGED = (
    "Lower the learning rate, or warm it up for longer. Clipping gradients helps where single steps are too large."
)

_ARITHMETIC = {"add", "sub", "rsub", "mul", "neg"}
_ROUNDING = {"round", "ceil", "floor", "bucketize", "searchsorted", "int64", "int32", "div", "floor_divide"}
_POSITIONS = re.compile(r"position|wpe|pos_?(emb|enc|table|$)", re.IGNORECASE)
_ADDED_TOKENS = 1000  # an id further past the table than this is no added token
_FEW = 0.08  # of the samples that were seen
_HEALTHY_STEPS = 16


def advise_fix(failure: Failure, finding: Finding) -> str | None:
    """None when the cause is not known. A named sample gets both fixes, the one that the count favours first."""
    fix = model_fix(failure, finding)
    if not finding.accused or finding.is_collates_doing:
        return fix
    fix = fix or f"If the data is sound, change the step so that {failure.site.op or 'it'} can take it."
    count = finding.count
    if count and count.is_many:
        many = f"{share(count.prevalence)}, so the model and the data probably disagree."
        return f"{many} {fix} Correct or skip those records only if they are wrong."
    noun = "record" if finding.dataset_indices else "sample"
    these = f"this {noun}" if len(finding.accused) == 1 else f"these {noun}s"
    if count and count.prevalence.records > len(finding.accused):
        return f"{share(count.prevalence)}. If they are wrong, correct or skip them. {fix}"
    if not (_is_rare(finding) or (count and count.prevalence.complete)):
        return f"{fix} If the data is wrong, correct or skip {these}."
    if is_near_miss(failure) and not (count and count.prevalence.complete):  # a rare class may have gone unseen
        return f"If {failure.value} is a mistake, correct or skip {these}. {fix}"
    return f"Correct or drop {these}. {fix}"


def model_fix(failure: Failure, finding: Finding) -> str | None:
    """The change to the model or the step, which keeps every record."""
    return None if finding.blame is None else _for_the_cause(failure, finding)


def _is_rare(finding: Finding) -> bool:
    batch = finding.batch
    if batch is None:
        return False
    seen = (batch.feed.size or 1) * (1 + len(batch.healthy))
    return seen > 2 and len(finding.accused) <= max(_FEW * seen, 1)


def _for_the_cause(failure: Failure, finding: Finding) -> str | None:
    trace, lead = finding.trace, finding.lead
    if finding.divergence or (finding.blame == "model" and trace and trace.origin and trace.origin.is_overflow):
        return DIVERGED
    if finding.is_short_batch:
        return "This batch is smaller than the others. Take sizes from the batch itself, or pass drop_last=True."
    if lead and lead.nonfinite:
        return f"{lead.path} already holds {lead.chain[0].value} on loading. If gaps are normal, impute them."
    if trace and trace.origin:
        site = trace.origin.site
        op = f"the gradient of {site.forward_op}" if site.backward else site.op
        if trace.origin.is_overflow:
            return f"The values are too large for {op}. Scale the inputs, or compute that part in a wider dtype."
        return f"Keep {op} away from where it is undefined: add a small epsilon, or leave those elements out before it."
    if finding.blame == "state" or failure.is_nonfinite:
        return None
    if failure.size is None or not isinstance(failure.value, int):
        return (
            failure.fix if finding.blame != "batch" or finding.holds_the_value or failure.rule == KERNEL_FAULT else None
        )
    if finding.blame == "random_draw":
        return (
            f"The draw can give {failure.value}. Keep it within 0..{failure.size - 1}: check its bounds and rounding."
        )
    is_marker = failure.value in MARKERS and not (lead and _ARITHMETIC & {link.name for link in lead.chain[1:]})
    if failure.rule == "label_out_of_range" and (is_marker or finding.holds_the_value):
        return _for_a_label(failure, finding, failure.value, failure.size)
    return _for_an_index(
        failure, finding, lead or (trace.hits[0] if trace and trace.hits else None), failure.value, failure.size
    )


def _for_a_label(failure: Failure, finding: Finding, value: int, classes: int) -> str:
    if value not in MARKERS:
        if value < 0:
            return f"If {value} is a real class, map the labels to 0..{classes - 1}, and give each class an output."
        reach = _reach(finding, value)
        other = "number the classes from 0" if reach == classes else f"map the labels to 0..{classes - 1}"
        return (
            f"Labels reach {reach}, so if that is a real class, the head needs {reach + 1} outputs and has {classes}. "
            f"Enlarge it, or {other}."
        )
    if failure.ignored is None:
        return (
            f"{failure.site.op} has no ignore_index. If {value} means 'unlabelled', leave those elements out before it."
        )
    if failure.ignored != -100 or _is_in_use(failure, finding):
        return (
            f"The labels already mark 'unlabelled' with {failure.ignored}. "
            f"If {value} means that too, replace it by {failure.ignored}."
        )
    return f"{value} usually means 'unlabelled'. If so, pass ignore_index={value} to the loss."


def _reach(finding: Finding, value: int) -> int:
    """The largest index that the model has been seen to need."""
    return max(value, (finding.count and finding.count.reach) or value)


def _is_in_use(failure: Failure, finding: Finding) -> bool:
    """Whether the label that the loss now ignores occurs, here or in a healthy batch."""
    if failure.holds_ignored or not (finding.batch and finding.lead):
        return failure.holds_ignored
    leaves = (leaves_of(peer.batch).get(finding.lead.path) for peer in finding.batch.healthy[:_HEALTHY_STEPS])
    return any(leaf is not None and failure.ignored in leaf.long() for leaf in leaves)


def _for_an_index(failure: Failure, finding: Finding, lead: Hit | None, value: int, size: int) -> str | None:
    ops = {link.name for link in lead.chain[1:]} if lead else set()
    is_copied = lead is not None and lead.copied
    table = (failure.site.module or "").rpartition(".")[2]
    rows = _reach(finding, value) + 1
    counts_tokens = "cumsum" in ops and bool(finding.accused)
    if value >= size and not is_copied and (finding.blame == "shape" or counts_tokens or _POSITIONS.search(table)):
        return (
            f"The sequence needs position {rows - 1}, and the table has {size} rows. Truncate it, allowing for "
            f"any offset and for tokens that are generated, or enlarge the position table to {rows} rows."
        )
    if is_copied and failure.is_token_table and 0 <= value - size < _ADDED_TOKENS:
        return (
            f"Id {value} is past the model's vocabulary of {size}. If tokens were added to the tokenizer, call "
            f"model.resize_token_embeddings(len(tokenizer)): the table needs at least {rows} rows."
        )
    if finding.is_collates_doing:
        return (
            f"No item holds {value}: the collate function writes it, probably as padding. "
            "Pad with a valid value, and mask it."
        )
    if is_copied and value < 0:
        return f"If {value} marks padding or a missing value, map it to a valid one and mask the result."
    if is_copied:
        return f"If {rows - 1} is a real value, what it indexes needs {rows} rows, and has {size}."
    if finding.blame == "batch":
        return None
    larger = f" If the value is right, what it indexes needs {rows} rows." if value >= size else ""
    if value == size and ops & _ROUNDING and lead:
        return (
            f"{number(lead.chain[0].value)} gives an index one past the end. "
            f"Look for rounding up or an inclusive bound.{larger}"
        )
    computed = f"from {lead.path}" if lead else "in the step"
    return (
        f"The value is computed {computed}, and must lie in 0..{size - 1}. "
        f"Check that computation against the size.{larger}"
    )
