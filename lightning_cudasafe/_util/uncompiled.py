"""Keep Dynamo out of a function that torch calls on the script's behalf. The public way imports all of Dynamo."""

from collections.abc import Callable
from typing import Any

import torch


def hidden_from_dynamo(function: Any) -> Callable[..., Any]:
    """Mark a function so that compiled code breaks its graph there, and compiles neither it nor what it calls."""
    frames: Any = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):  # torch 2.6
        return torch.compiler.disable(function)
    function.__code__ = function.__code__.replace()  # other closures share the code, and may be compiled
    function._torchdynamo_disable = True
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
