"""Answer a step's calls to `torch.cuda` on the CPU, as the run's GPU would have where the bundle knows that.

It has the recorded name, capability and memory, of which half is free. `is_available()` is true for the user's code,
and false for libraries.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch

from .._bundle.manifest import Setup
from .._bundle.revive import Idle
from .._util.errors import owner_of
from .._util.patches import Patches

# For a bundle that does not describe its GPU.
_UNRECORDED = {"name": "GPU", "major": 8, "minor": 0, "total_memory": 2**34, "multi_processor_count": 1, "count": 1}
_IDLE = """Stream Event StreamContext stream set_stream current_stream default_stream synchronize init device device_of
device_index set_device set_device_index empty_cache ipc_collect reset_peak_memory_stats reset_accumulated_memory_stats
reset_max_memory_allocated reset_max_memory_cached set_per_process_memory_fraction set_rng_state set_rng_state_all
set_sync_debug_mode"""
# These read 1, not 0: steps divide by them.
_GAUGES = """memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_usage utilization
device_memory_used temperature power_draw clock_rate initial_seed"""
_PROFILER_MARKS = ("range_push", "range_pop", "range_start", "range_end", "mark")


def answer_queries(setup: Setup, patches: Patches) -> None:
    for name, answer in (dict.fromkeys(_IDLE.split(), Idle) | _answers(setup)).items():
        for package in (torch.cuda, torch.accelerator):
            if hasattr(package, name):  # and where it is defined, which is where a pickle looks for it
                for owner in {package, sys.modules[getattr(package, name).__module__]}:
                    patches.set(owner, name, answer)
    for name in _PROFILER_MARKS:
        patches.set(torch.cuda.nvtx, name, Idle)
    for name in ("Stream", "Event"):
        patches.set(torch, name, Idle)


def _answers(setup: Setup) -> dict[str, Callable[..., object]]:
    gpu = SimpleNamespace(**_UNRECORDED | setup.gpu)
    index = int(setup.device.partition(":")[2] or 0)
    state = torch.zeros(16, dtype=torch.uint8)
    answers: dict[str, object] = dict.fromkeys(_GAUGES.split(), 1) | {
        "is_current_stream_capturing": False,
        "device_count": gpu.count if setup.device_type != "cpu" else 0,
        "current_device": index,
        "current_device_index": index,
        "get_device_properties": gpu,
        "get_device_name": gpu.name,
        "get_device_capability": (gpu.major, gpu.minor),
        "is_bf16_supported": True,  # older GPUs emulate it
        "is_tf32_supported": gpu.major >= 8,
        "mem_get_info": (gpu.total_memory // 2, gpu.total_memory),
        "get_memory_info": (gpu.total_memory // 2, gpu.total_memory),
        "memory_stats": defaultdict(int),
        "get_sync_debug_mode": 0,
        "memory_summary": "",
        "memory_snapshot": [],
        "get_rng_state": state,
        "get_rng_state_all": [state] * gpu.count,
    }
    return {name: _always(value) for name, value in answers.items()} | {"is_available": partial(_is_available, setup)}


def _is_available(setup: Setup) -> bool:
    """Tell the user's code what it was told in the run, since it may choose a dtype by that. Libraries get False."""
    return setup.device_type == "cuda" and owner_of(sys._getframe(1)) == "user"


def _always(value: object) -> Callable[..., object]:
    return lambda *args, **kwargs: value
