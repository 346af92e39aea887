"""Keep Dynamo out of a function that torch calls on the script's behalf. The public way imports all of Dynamo."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., object])


def hidden_from_dynamo(function: F) -> F:
    """Mark a function so that compiled code breaks its graph there, and compiles neither it nor what it calls."""
    frames: Any = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):  # torch 2.6
        return cast(F, torch._disable_dynamo(function))
    function.__code__ = function.__code__.replace()  # other closures share the code, and may be compiled
    vars(function)["_torchdynamo_disable"] = True
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
