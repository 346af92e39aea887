"""A diagnosis with its views."""

import json
from dataclasses import asdict, dataclass

from .from_json import from_plain
from .markdown import markdown
from .model import Diagnosis
from .terminal import as_text, print_report


@dataclass(frozen=True)
class Report(Diagnosis):
    """The diagnosis of one bundle. docs/report.md describes each field."""

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2, allow_nan=False)

    def __str__(self) -> str:
        return as_text(print_report, self)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/plain": str(self), "text/markdown": markdown(self)}


def parse_report(text: str) -> Report:
    return from_plain(Report, json.loads(text))
