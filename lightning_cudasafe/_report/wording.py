"""Small pieces of text that several views and messages share."""

import math
import shlex
from collections.abc import Sequence

from .model import Prevalence, Step, TensorSummary, Value


def printable(text: str) -> str:
    """Spell out control characters, so that a sample id cannot steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def first_line(text: str) -> str:
    return text.strip().partition("\n")[0]


def command(*words: str) -> str:
    """Quote and join words into a line that can be pasted into a shell."""
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    encoded = word.encode(errors="surrogateescape")
    escaped = "".join(chr(byte) if bytes([byte]).isalnum() else f"\\x{byte:02x}" for byte in encoded)
    return f"$'{escaped}'"


def number(value: Value | None) -> str:
    if not isinstance(value, float):
        return str(value)
    short = f"{value:.6g}"
    # 1.0000001 is outside [0, 1], and must not read as 1.
    return f"{value:.9g}" if float(short).is_integer() and not value.is_integer() else short


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def share(prevalence: Prevalence) -> str:
    which = "records" if prevalence.complete else "records that were checked"
    verb = "breaks" if prevalence.records == 1 else "break"
    return f"{prevalence.records:,} of {prevalence.of:,} {which} {verb} this rule"


def listed(items: Sequence[object], most: int = 8) -> str:
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def position(step: Step, through: Step | None = None) -> str:
    loader = f", loader {step.dataloader_idx}" if step.dataloader_idx else ""
    last = f" to {through.batch_idx}" if through else ""
    rank = f", rank {step.rank}" if step.rank else ""
    return f"{step.stage}, epoch {step.epoch}{loader}, batch {step.batch_idx}{last}{rank}"


def spread(summary: TensorSummary) -> str:
    """Describe the range of a tensor's values, and count its NaNs and infinities."""
    parts = [] if summary.low is None else [f"{number(summary.low)}..{number(summary.high)}"]
    parts += [f"{count} {name}" for count, name in ((summary.nans, "NaN"), (summary.infinities, "inf")) if count]
    return ", ".join(parts) or ("" if math.prod(summary.shape) else "empty")
