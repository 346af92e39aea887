"""`cudasafe run` puts this folder on the path, so that each Python of the job imports this file as it starts."""

import os
import sys
from contextlib import suppress
from importlib import import_module

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]

with suppress(ImportError):  # the script may start a Python of another environment
    import_module("lightning_cudasafe._attach").await_other_loops()

_own = sys.modules.pop(__name__)
try:
    import_module(__name__)  # the environment's own `sitecustomize`, which this file shadows
except ModuleNotFoundError as error:
    sys.modules[__name__] = _own
    if error.name != __name__:
        raise
