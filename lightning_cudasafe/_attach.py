"""Add a callback to every Trainer of an unmodified script, through Lightning's callback entry points."""

import json
import os
from importlib import import_module
from typing import Any

_VARIABLE = "CUDASAFE_ATTACH"


def environment(callback: str, **arguments: Any) -> dict[str, str]:
    """Variables under which each Trainer gets `callback`, given as "module:name". Ranks inherit them."""
    return {_VARIABLE: json.dumps([callback, arguments])}


def callbacks() -> list[Any]:
    """The entry point. Every Trainer calls it, so without the variable it does nothing and imports nothing."""
    if _VARIABLE not in os.environ:
        return []
    callback, arguments = json.loads(os.environ[_VARIABLE])
    module, _, name = callback.partition(":")
    return [getattr(import_module(module), name)(**arguments)]
