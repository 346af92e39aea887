"""Which module and line an op belongs to."""

import contextlib
import linecache
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from .._report.model import Source
from .._util.bugs import PACKAGE, is_users
from .._util.errors import users_line

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*(?:\n    (.*))?')
_FRAMEWORK = re.compile(
    r"-packages[/\\](torch|lightning|pytorch_lightning|lightning_fabric|lightning_utilities|accelerate)[/\\]"
)
_TRIAL_MODULE = f"{PACKAGE}._replay.trial"
_FORWARDING_MODULES = ("pytorch_lightning.", "lightning.", f"{PACKAGE}._ops.", f"{PACKAGE}._replay.", "torch._ops")
_NOT_THE_USERS = (str(Path(__file__).parents[1]), contextlib.__file__, "<")


@dataclass(frozen=True)
class Site:
    """Where an op ran."""

    op: str | None
    module: str | None
    source: Source | None
    forward_op: str | None = None  # in a backward pass; the module and source are then this op's too
    hook: str | None = None
    forward_stack: Sequence[str] = field(default=(), compare=False)  # of a backward op, as anomaly detection formats it

    @property
    def backward(self) -> bool:
        return self.forward_op is not None

    @property
    def forward_calls(self) -> list[Source]:
        """The calls that led to the forward op, from the step inwards, without the frameworks' own frames."""
        frames = [
            Source(file, int(line), code.strip()) for file, line, code in _FRAME.findall("".join(self.forward_stack))
        ]
        return [
            frame for frame in frames if not _FRAMEWORK.search(frame.file) and not frame.file.startswith(_NOT_THE_USERS)
        ]


class Sites:
    """Finds the site of each op. It remembers the forward site of each of this step's autograd nodes."""

    def __init__(self, module: nn.Module, hook: Callable[[], str | None]) -> None:
        self._root = module
        self._hook = hook
        self._names: dict[int, str] = {}
        self._by_node: dict[int, Site] = {}

    def begin_step(self) -> None:
        self._names = {id(vars(part)): name for name, part in self._root.named_modules()}
        self._by_node.clear()

    def here(self, op: str | None) -> Site:
        """Return the site of the op that is being dispatched."""
        # Autograd numbers its nodes as it makes them, which is just before their op is dispatched.
        node = torch._C._current_autograd_node()
        if node is not None and not torch.is_grad_enabled():  # with it on, a checkpoint is being recomputed
            forward = self._by_node.get(node._sequence_nr()) or Site(node.name(), None, None)
            metadata: Any = node.metadata
            return replace(forward, op=op, forward_op=forward.op, forward_stack=metadata.get("traceback_", ()))
        site = self.of(traceback.walk_stack(sys._getframe()), op)
        self._by_node.setdefault(torch._C._autograd._get_sequence_nr() - 1, site)
        return site

    def of_loss(self, loss: torch.Tensor) -> Site:
        """Return the site of the user's last op that made the loss, before Lightning scaled it for accumulation."""
        node = loss.grad_fn
        while node is not None:
            site = self._by_node.get(node._sequence_nr())
            if site is not None and (site.module is not None or (site.source and is_users(site.source.file))):
                return site
            node = next((earlier for earlier, _ in node.next_functions if earlier is not None), None)
        return Site(None, "", None)

    def of(self, frames: Iterable[tuple[FrameType, int]], op: str | None) -> Site:
        """Find the site from a stack.

        Frames show a module running through any method, where hooks show only `forward`.
        """
        stack = _in_step(frames)
        return Site(op, self._innermost_module(stack), users_line(stack), hook=self._hook())

    def _innermost_module(self, stack: list[tuple[FrameType, int]]) -> str | None:
        for frame, _ in stack:
            if frame.f_code.co_varnames[:1] != ("self",):
                continue
            owner = frame.f_locals.get("self")
            if issubclass(type(owner), nn.Module):
                name = self._names.get(id(vars(owner)))  # A duplicate of a module shares its `__dict__`.
                if name is not None:
                    return name
        return None


def format_step_stack() -> list[str]:
    """Format the stack for anomaly detection, whose own function reads every file again for each autograd node."""
    stack = _in_step(traceback.walk_stack(sys._getframe()))
    return [_format_frame(frame.f_code, line) for frame, line in reversed(stack)]


def _format_frame(code: CodeType, line: int) -> str:
    source = linecache.getline(code.co_filename, line).strip()
    return f'  File "{code.co_filename}", line {line}, in {code.co_name}\n    {source}\n'


def _in_step(frames: Iterable[tuple[FrameType, int]]) -> list[tuple[FrameType, int]]:
    """Keep the frames of the step itself.

    Lightning's own methods only pass a call on: to a datamodule's hook, say, which runs in no module. This runs for
    every op. It goes by module names, because each read of a frame's code calls the audit hooks.
    """
    kept = []
    for frame, line in frames:
        module = frame.f_globals.get("__name__", "")
        if module == _TRIAL_MODULE:
            break
        if not _only_forwards(module):
            kept.append((frame, line))
    return kept


@cache
def _only_forwards(module: str) -> bool:
    return module.startswith(_FORWARDING_MODULES)
