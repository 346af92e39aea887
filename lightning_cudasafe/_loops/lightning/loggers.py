"""Give text to a Trainer's logger. Lightning has no call for text, so each kind is asked in its own way."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fsspec

from ..._report.report import Report, markdown

if TYPE_CHECKING:
    from .annotations import Trainer


def log_report(logger: Any, trainer: "Trainer", report: Report) -> None:
    log_text(logger, trainer, "report", str(report), markdown(report))


def log_text(logger: Any, trainer: "Trainer", name: str, text: str, marked_up: str | None = None) -> None:
    """Log the text. On ranks other than 0, Lightning gives a logger an experiment that does nothing."""
    experiment: Any = getattr(logger, "experiment", None)
    kinds = {kind.__name__ for kind in type(logger).__mro__}
    tag = f"cudasafe/{name}"
    file_name = f"cudasafe_{name}.txt"
    if hasattr(experiment, "add_text"):
        experiment.add_text(tag, marked_up or textwrap.indent(text, "    "), trainer.global_step)
        if hasattr(experiment, "flush"):
            experiment.flush()
    elif "MLFlowLogger" in kinds:
        experiment.log_text(logger.run_id, text, file_name)
    elif "NeptuneLogger" in kinds:
        experiment[tag] = text
    elif "WandbLogger" in kinds:
        logger.log_text(key=tag, columns=[name], data=[[text]])
    elif hasattr(experiment, "log_text"):
        experiment.log_text(text)
    elif isinstance(logger.log_dir, (str, Path)):
        with fsspec.open(f"{logger.log_dir}/{file_name}", "w", encoding="utf-8") as file:
            file.write(text + "\n")
