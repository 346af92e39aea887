"""What tests share. The names of `training` and `processes` can be imported from here.

They are looked up late, because `support.rig` must choose the GPU before torch is imported. The bundles in fixtures/
name `support.Classifier`, so that must stay.
"""

from importlib import import_module
from pathlib import Path

TESTS = Path(__file__).parents[1]
PROGRAMS = TESTS / "programs"
JOBS = TESTS / "support" / "jobs.py"

_HOMES = {
    **dict.fromkeys(("CLASSES", "QUIET", "Classifier", "Computes", "torchscript"), ".training"),
    **dict.fromkeys(("crash", "labelled", "loader", "trainer", "unwitnessed"), ".training"),
    **dict.fromkeys(("copy_program", "cudasafe", "only_report", "run", "run_program", "run_script"), ".processes"),
    "run_attached": ".processes",
}


def __getattr__(name):
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
