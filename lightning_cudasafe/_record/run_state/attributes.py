"""Plain attributes of a module that hooks and callbacks change between epochs: a rate, a flag, train or eval mode.

They are cheap to record at every change of epoch or stage, which a snapshot is not.
"""

from torch import nn

Attributes = dict[tuple[str, str], object]


class AttributeWatch:
    """Finds the plain attributes of a module that have changed since the first reading."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._first: Attributes | None = None
        self._changed: set[tuple[str, str]] = set()

    def read(self) -> Attributes:
        """Return the present value of each attribute that has ever changed."""
        now = {
            (prefix, name): value
            for prefix, part in self._module.named_modules()
            for name, value in vars(part).items()
            if type(value) in (bool, int, float, str)
        }
        self._first = self._first or now
        self._changed |= {key for key, value in now.items() if self._first.get(key) != value}
        return {key: now[key] for key in self._changed & now.keys()}


def apply_attributes(module: nn.Module, settings: Attributes, *, modes_only: bool) -> None:
    parts = dict(module.named_modules())
    for (prefix, name), value in settings.items():
        if prefix in parts and (name == "training" or not modes_only):
            vars(parts[prefix])[name] = value
