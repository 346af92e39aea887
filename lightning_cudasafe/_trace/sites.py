"""Which module and line an op belongs to."""

import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, replace
from types import FrameType

import torch
from torch import nn

from .._base.errors import users_line
from .._report.model import Source


@dataclass(frozen=True)
class Site:
    """Where an op ran."""

    op: str | None
    module: str | None
    source: Source | None
    forward_op: str | None = None  # in a backward pass; the module and source are then this op's too

    @property
    def backward(self) -> bool:
        return self.forward_op is not None


class Sites:
    """Owns the names of the modules, and the forward site of each of this step's autograd nodes."""

    def __init__(self, module: nn.Module) -> None:
        self._root = module
        self._names: dict[int, str] = {}
        self._by_node: dict[int, Site] = {}

    def begin_step(self) -> None:
        self._names = {id(part): name for name, part in self._root.named_modules()}
        self._by_node.clear()

    def here(self, op: str | None) -> Site:
        # Autograd numbers its nodes as it makes them, which is just before their op is dispatched.
        node = torch._C._current_autograd_node()
        if node is not None and not torch.is_grad_enabled():  # with it on, a checkpoint is being recomputed
            forward = self._by_node.get(node._sequence_nr()) or Site(node.name(), None, None)
            return replace(forward, op=op, forward_op=forward.op)
        site = self.of(traceback.walk_stack(sys._getframe()), op)
        self._by_node.setdefault(torch._C._autograd._get_sequence_nr() - 1, site)
        return site

    def of_loss(self, loss: torch.Tensor) -> Site:
        """The last op of the user's that made it, before Lightning scaled it for accumulation."""
        node = loss.grad_fn
        while node is not None:
            site = self._by_node.get(node._sequence_nr())
            if site is not None and site.module is not None:
                return site
            node = next((earlier for earlier, _ in node.next_functions if earlier is not None), None)
        return Site(None, "", None)

    def of(self, frames: Iterable[tuple[FrameType, int]], op: str | None) -> Site:
        """Frames show a module running through any method, where hooks show only `forward`."""
        stack = list(frames)
        owners = (id(frame.f_locals.get("self")) for frame, _ in stack if _is_method(frame))
        module = next((self._names[owner] for owner in owners if owner in self._names), None)
        return Site(op, module, users_line(stack))


def _is_method(frame: FrameType) -> bool:
    """Lightning's own methods only pass through: to a datamodule's hook, say, which runs in no module."""
    is_lightnings = frame.f_globals.get("__name__", "").startswith(("pytorch_lightning.", "lightning."))
    return frame.f_code.co_varnames[:1] == ("self",) and not is_lightnings
