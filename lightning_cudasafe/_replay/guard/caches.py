"""Compilers' caches stay writable: a step may compile a kernel, and a compiler knows nothing of the view."""

import getpass
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from ..._util.patches import Patches


def share_caches(spare: str, patches: Patches) -> list[str]:
    """Return the caches that exist. The others are not made: their compilers are sent to the folder `spare`."""
    shared = []
    for variable, default in _defaults().items():
        folder = os.path.realpath(os.path.expanduser(os.environ.get(variable) or default))
        if os.path.isdir(folder) and not _holds_more(folder):
            shared.append(folder)
            if variable == "TORCHINDUCTOR_CACHE_DIR":  # its default would move with the temporary folder
                set_variable(variable, folder, patches)
        else:
            os.makedirs(os.path.join(spare, variable))
            set_variable(variable, os.path.join(spare, variable), patches)
    return shared


def set_variable(name: str, value: str, patches: Patches) -> None:
    if name in os.environ:
        patches.callback(os.environ.__setitem__, name, os.environ[name])
    else:
        patches.callback(os.environ.pop, name, None)
    os.environ[name] = value


def _holds_more(folder: str) -> bool:
    """Whether the folder also holds the user's own files, as one that a variable names may."""
    places = Path(os.path.expanduser("~")), Path(tempfile.gettempdir()), Path.cwd()
    return any(place.resolve().is_relative_to(folder) for place in places)


def _defaults() -> dict[str, str]:
    """Return each cache's default folder, by the environment variable that moves it."""
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    user = ""
    with suppress(KeyError, OSError):  # a container's user may have no name
        user = getpass.getuser()
    return {
        "TRITON_CACHE_DIR": os.path.join(os.environ.get("TRITON_HOME") or "~", ".triton", "cache"),
        "TORCHINDUCTOR_CACHE_DIR": os.path.join(tempfile.gettempdir(), f"torchinductor_{user}"),
        "PYTORCH_KERNEL_CACHE_PATH": os.path.join(cache, "torch", "kernels"),
        "TORCH_EXTENSIONS_DIR": os.path.join(cache, "torch_extensions"),
        "CUDA_CACHE_PATH": "~/.nv/ComputeCache",
        "CUPY_CACHE_DIR": "~/.cupy/kernel_cache",
    }
