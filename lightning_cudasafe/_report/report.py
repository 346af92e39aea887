"""A diagnosis with its views."""

import json
import re
from dataclasses import asdict, dataclass

from .from_json import from_plain
from .model import Diagnosis
from .terminal import as_text, print_report
from .wording import printable


@dataclass(frozen=True)
class Report(Diagnosis):
    """The diagnosis of one bundle. docs/reference/report.md describes each field."""

    @property
    def is_copied(self) -> bool:
        """Whether the op got the bad value as the batch has it."""
        return len(self.chain) == 1 and self.chain[0].value == self.value

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2, allow_nan=False)

    def __str__(self) -> str:
        return as_text(print_report, self)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/plain": str(self), "text/markdown": markdown(self)}


def parse_report(text: str) -> Report:
    return from_plain(Report, json.loads(text))


def markdown(report: Diagnosis, versions: dict[str, str] | None = None) -> str:
    """Return the report as Markdown. It is one code block, so that no sample id or module name can become markup."""
    text = as_text(print_report, report)
    if versions:
        text += "\n\n" + printable(", ".join(f"{name} {version}" for name, version in versions.items()))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"### lightning_cudasafe report\n\n{fence}text\n{text}\n{fence}"
