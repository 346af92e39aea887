"""Which functions `torch.compile` has compiled, so that a replay knows where ops behave as compiled code does."""

import sys
from contextlib import suppress
from pathlib import Path
from types import CodeType

import torch

_KEEP_EAGER_KERNELS = ("eager", "aot_eager", "cudagraphs")  # backends


def compiled_functions() -> list[str] | None:
    """Their qualified names. What they call is compiled with them. None if any code may have been compiled.

    Torch has no public way to ask, so this reads Dynamo's list of the functions that it has been given.
    """
    dynamo = sys.modules.get("torch._dynamo.convert_frame")
    if dynamo is None:
        return []
    with suppress(AttributeError):
        seen = [reference() for reference in dynamo.input_codes.seen]
        compiled = [code for code in seen if code is not None and _has_generated_kernels(code)]
        # Torch compiles a module of its own, such as a Sequential, through a wrapper that a replay does not have.
        if not any(Path(code.co_filename).is_relative_to(Path(torch.__file__).parent) for code in compiled):
            return sorted({code.co_qualname for code in compiled})
    return None


def _has_generated_kernels(code: CodeType) -> bool:
    """A function that Dynamo has only looked at has no compiled version."""
    versions = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code)
    backends = [getattr(getattr(version, "backend", None), "compiler_name", None) for version in versions]
    return any(backend not in _KEEP_EAGER_KERNELS for backend in backends)
