"""`watch`, which records loops other than Lightning's."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

from ._data.skip_list import SkipList, read_skip_list, with_the_commands
from ._diagnose.options import DEFAULT_TIME_LIMIT
from ._loops.huggingface.run import TrainerRun, is_hugging_faces
from ._loops.options import checked_options
from ._loops.plain.parts import parts_of
from ._loops.plain.run import FORM, Run
from ._loops.plain.session import Settings
from ._report.report import Report


def watch(
    *parts: object,
    dirpath: str | os.PathLike[str] | None = None,
    diagnose: bool = True,
    time_limit: float = DEFAULT_TIME_LIMIT,
    memory_budget: int | None = None,
    anchor_every: int | None = None,
    max_bundles: int = 10,
    stop_on_nonfinite: bool = False,
    on_report: Callable[[Report], object] | None = None,
    describe: Callable[[Any, int], object] | None = None,
    skip: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    strict: bool = False,
    recover: bool = False,
    max_skipped: int | None = None,
) -> Any:
    """Record a training loop, so that its first device-side assert can be explained.

        with watch(model, optimizer) as run:
            for batch in run.batches(loader):
                loss = run.step(train_step, batch)

        with watch(trainer):  # a transformers.Trainer
            trainer.train()

    Args:
        parts: Any models, optimizers, schedulers and scalers, also in lists or dicts. Or one `transformers.Trainer`.
        dirpath: Where bundles go. The default is `cudasafe` in the working directory,
            or `_cudasafe` in a Trainer's `output_dir`.
        recover: Only for a `transformers.Trainer`. `cudasafe run --recover` serves any loop.

    The other arguments are those of `CudaSafeCallback`.
    """
    options = checked_options(
        dirpath,
        time_limit,
        memory_budget,
        anchor_every,
        max_bundles,
        stop_on_nonfinite,
        strict,
        max_skipped,
        on_report=on_report,
        describe=describe,
    )
    options = replace(options, describe=describe)
    skips = with_the_commands(SkipList() if skip is None else read_skip_list(skip))
    settings = Settings(options, diagnose, time_limit, on_report, skips, bool(recover), max_skipped)
    if any(map(is_hugging_faces, parts)):
        if len(parts) > 1:
            raise TypeError(
                "A transformers.Trainer is watched alone:\n    with watch(trainer):\n        trainer.train()"
            )
        return TrainerRun(parts[0], settings)
    if any(hasattr(type(each), "fit") and hasattr(each, "callbacks") for each in parts):
        raise TypeError("Lightning's Trainer takes the callback:\n    Trainer(callbacks=[CudaSafeCallback()])")
    if recover:
        raise TypeError(
            "Only a transformers.Trainer takes `recover`. Start this loop with: cudasafe run --recover SCRIPT"
        )
    try:
        return Run(parts_of(parts, partial(_variables_in, sys._getframe(1))), settings)
    except TypeError as error:
        raise TypeError(f"{error} The form is:{FORM}") from None


def _variables_in(frame: FrameType) -> dict[str, object]:
    """Return a copy of a frame's local variables."""
    f_locals = frame.f_locals
    variables = dict(f_locals)
    if type(f_locals) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        f_locals.clear()  # before Python 3.13 the frame keeps it, and a later `del` would free nothing
    return variables
