"""Describe the process of a run, as far as a replay must know it: versions, flags, variables and compiled code."""

import os
import platform
import re
import sys
import zlib
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from .. import __version__
from .._bundle.manifest import RANK_VARIABLES, Setup
from .._util.device import Device
from .._util.flags import read_flags
from .._util.secret_rules import is_secret, looks_random, placeholder
from .loop import LoopState

_KEEP_EAGER_KERNELS = ("eager", "aot_eager", "cudagraphs")  # backends
NAN_CHECK = "TORCH_NCCL_NAN_CHECK"
_VARIABLES = [
    *RANK_VARIABLES,
    "SLURM_PROCID",
    "SLURM_LOCALID",
    NAN_CHECK,
    "CUBLAS_WORKSPACE_CONFIG",
    "NVIDIA_TF32_OVERRIDE",
]
_SHORTEST_RANDOM = 16
_NOT_THE_SCRIPTS = re.compile(
    r"^(SLURM|TORCH|PYTORCH|TRITON|OMP|KMP|MKL|PMI|LSB|JSM|MASTER|NCCL|GLOO|CUDA|HIP|ROCR|PL_|LD_|PYTHON|HF_|WANDB|XDG|AWS)"
    r"|^(TMP|TEMP|TMPDIR|HOME|PATH)$"
)


def compiled_functions() -> list[str] | None:
    """Return the qualified names of the compiled functions, or None if any code may have been compiled.

    What they call is compiled with them. Torch has no public way to ask, so this reads Dynamo's list of the functions
    that it has been given. If they are not known, a replay accepts everywhere what Inductor accepts.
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
    """Whether a backend has generated kernels for it. A function that Dynamo has only looked at has none."""
    versions = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code)
    backends = [getattr(getattr(version, "backend", None), "compiler_name", None) for version in versions]
    return any(backend not in _KEEP_EAGER_KERNELS for backend in backends)


def describe_setup(loop: LoopState, stop_on_nonfinite: bool) -> Setup:
    device = Device(loop.device)
    own = loop.describe()
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= own["versions"] | {"lightning_cudasafe": __version__}
    fields: dict[str, Any] = own | changeable_setup() | {"versions": versions}
    return Setup(
        **fields,
        device=str(device.place),
        device_module=device.module.__name__,
        working_directory=os.getcwd(),
        import_path=[os.path.abspath(entry) for entry in sys.path],
        stop_on_nonfinite=stop_on_nonfinite,
        job=_job() if own["world_size"] > 1 else None,
        variables={name: os.environ[name] for name in _VARIABLES if name in os.environ},
        gpu=device.describe(),
        script=sys.argv[0] if os.path.isfile(sys.argv[0]) else None,
        script_variables=_set_by_the_script(),
    )


def changeable_setup() -> dict[str, Any]:
    """Return the fields of Setup that a run may change as it goes. Makes no device call."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})  # only Dynamo knows of every function
    return {"flags": read_flags(), "compiled": bool(counters.get("stats", {}).get("unique_graphs"))}


def _set_by_the_script() -> dict[str, str]:
    """Return the environment variables that were set after the process began.

    Those of launchers and libraries are left out, since a replay on another machine must not have them.
    """
    try:
        at_start = set(Path("/proc/self/environ").read_bytes().split(b"\0"))
    except OSError:
        return {}
    new = {name: value for name, value in os.environ.items() if os.fsencode(f"{name}={value}") not in at_start}
    return {name: _unless_private(name, value) for name, value in new.items() if not _NOT_THE_SCRIPTS.search(name)}


def _unless_private(name: str, value: str) -> str:
    """Return the value, or a placeholder if it may be a secret.

    A script sets variables above all to load its credentials, so a random value is withheld under any name.
    """
    is_random = len(value) >= _SHORTEST_RANDOM and "/" not in value and looks_random(value)
    return placeholder(name) if is_random or is_secret(name, value) else value


def _job() -> str:
    """Return an id that all ranks of a job agree on without a collective: a hash of their meeting point.

    Torchrun's count of restarts is no part of it, because each machine has its own.
    """
    names = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")
    is_local = os.environ.get("MASTER_ADDR", "localhost") in ("localhost", "127.0.0.1")
    meeting_point = ascii([*map(os.environ.get, names), is_local and platform.node()])
    return f"{zlib.crc32(meeting_point.encode()):08x}"


def is_writable(folder: Path) -> bool:
    """Whether the folder could be written. It is not created, since a healthy run leaves nothing behind."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
