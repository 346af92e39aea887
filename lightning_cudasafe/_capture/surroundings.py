"""What a replay must know about the run, and where its bundles go."""

import os
import platform
import sys
import zlib
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from .._bundle.manifest import Setup
from .device import Device
from .flags import read_flags
from .taps import lightning_package

_TRAINER_ARGUMENTS = ("max_epochs", "max_steps", "gradient_clip_val", "gradient_clip_algorithm")
_RANKS = ("local_rank", "node_rank", "num_nodes", "num_devices")
RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK")
NAN_CHECK = "TORCH_NCCL_NAN_CHECK"
_VARIABLES = (
    *RANK_VARIABLES,
    "SLURM_PROCID",
    "SLURM_LOCALID",
    NAN_CHECK,
    "CUBLAS_WORKSPACE_CONFIG",
    "NVIDIA_TF32_OVERRIDE",
)


def describe_setup(trainer: Any, device: Device, *, stop_on_nonfinite: bool = False) -> Setup:
    package = lightning_package(trainer)
    return Setup(
        versions={
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "lightning": sys.modules[package].__version__,
            "lightning_cudasafe": __version__,
        },
        lightning=package,
        entry=trainer.state.fn.value,
        device=str(device.place),
        device_module=device.module.__name__,
        precision=str(trainer.precision),
        world_size=trainer.world_size,
        trainer_arguments={name: getattr(trainer, name) for name in _TRAINER_ARGUMENTS},
        working_directory=os.getcwd(),
        import_path=[os.path.abspath(entry) for entry in sys.path],
        has_logger=bool(trainer.loggers),
        stop_on_nonfinite=stop_on_nonfinite,
        job=_job() if trainer.world_size > 1 else None,
        ranks={name: getattr(trainer, name) for name in _RANKS},
        variables={name: os.environ[name] for name in _VARIABLES if name in os.environ},
        gpu=device.describe(),
        **changeable_setup(),
    )


def changeable_setup() -> dict[str, Any]:
    """The fields of Setup that a run may change as it goes. Makes no device call."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})  # only Dynamo knows of every function
    return {"flags": read_flags(), "compiled": bool(counters.get("stats", {}).get("unique_graphs"))}


def _job() -> str:
    """The ranks' meeting point is something that they share without a collective."""
    names = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
    return f"{zlib.crc32(ascii([os.environ.get(name) for name in names]).encode()):08x}"


def default_dirpath(trainer: Any) -> Path:
    root = trainer.default_root_dir
    return Path("." if "://" in root else root, "cudasafe").absolute()  # a bundle must be local to be replayed


def is_writable(folder: Path) -> bool:
    """Without creating it: a healthy run leaves nothing behind."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
