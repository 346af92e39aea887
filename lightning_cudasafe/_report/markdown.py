"""The report for a bug tracker or a notebook."""

import re

from .model import Diagnosis
from .terminal import as_text, print_report
from .wording import printable


def markdown(report: Diagnosis, versions: dict[str, str] | None = None) -> str:
    """All of it stands in one fence, where no sample id or module name can turn into markup."""
    text = as_text(print_report, report)
    if versions:
        text += "\n\n" + printable(", ".join(f"{name} {version}" for name, version in versions.items()))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"### lightning_cudasafe report\n\n{fence}text\n{text}\n{fence}"
