"""Keep our own code out of `torch.compile`, for a loop that calls `run.step` from a compiled function."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from ..._report import announce

F = TypeVar("F", bound=Callable[..., Any])


def uncompiled_frame(function: F) -> F:
    """Keep the compiler out of this function, though not out of what it calls."""
    return cast(F, torch._disable_dynamo(function, recursive=False))


def must_be_one_graph() -> bool:
    """Whether the function that is being compiled has `fullgraph=True`. Recording would break its graph."""
    translator = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
    if not (translator.one_graph or getattr(translator, "error_on_graph_break", False)):
        return False
    announce.insist(
        "A step is not recorded, because `run.step` is called under `torch.compile(fullgraph=True)`. "
        "Compile the step function instead: run.step(torch.compile(train_step), batch)."
    )
    return True


# As `torch.compiler.assume_constant_result` does: the compiler runs it once instead of tracing it.
must_be_one_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]
