"""A base class that the Trainers of both `pytorch_lightning` and `lightning.pytorch` accept."""

from contextlib import suppress
from importlib import import_module
from typing import Any

import pytorch_lightning

Callback: Any = pytorch_lightning.Callback
with suppress(ImportError):  # `lightning` is optional, and its Callback is an unrelated class
    Callback = type("Callback", (Callback, import_module("lightning.pytorch").Callback), {})
