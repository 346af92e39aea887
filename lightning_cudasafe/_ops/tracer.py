"""Watch every op of a replayed step: check its rule first, tape it, and catch the failure where it happens."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.fx.traceback
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .._bundle.device_errors import DeviceErrorKind, device_error_kind
from .._bundle.revive import PlaceholderUsed
from .._report.model import TensorSummary, as_value
from .._util import errors
from .._util.bugs import call_for_user, is_our_bug, passes_on
from .._util.device import Device
from .._util.memory import is_dense
from .._util.patches import Patches
from .._util.shape_only_tensors import Unknown, is_shape_only, with_zeros
from .failure import ABOUT_VALUES, EXCEPTION, KERNEL_CHECK, KERNEL_FAULT, NAN_IN_COLLECTIVE, NONFINITE_LOSS, Failure
from .flow import Part
from .ops import Arguments, Op, bind, draws, is_view, map_tensors, short_name, tensors_in, with_tensor_replaced
from .placement import Placement, is_on_host
from .rules import fixes
from .rules.checks import RULES, Violation, first_violation
from .rules.kernels import Kernels, in_fused_kernel
from .sites import Site, Sites, format_step_stack
from .summary import draw, merged, summarise
from .table_fields import operands_with_range
from .tape import Tape

_WANTS_A_GPU = re.compile(
    r"is_cuda|cpu tensor\?|active drivers|No (viable backend|available kernel)|"
    r"(must be|only (\w+ )?(on|for)|only supports?|requires?|expected) (on |an? |the )*(CUDA|GPU)",
    re.IGNORECASE,
)

_ASSERT_OR_STRAY = (DeviceErrorKind.ASSERT, DeviceErrorKind.STRAY_KERNEL)
_TRACING_CAN_PAUSE = sys.version_info < (3, 12)  # later releases rewrite all running code at each change of tracer


class Halt(BaseException):
    """Ends the step at a failure. Not an Exception, which a step might swallow."""


class OperandKey(NamedTuple):
    """Which operand of which op, in any step."""

    op: str | None
    module: str | None
    name: str


@dataclass(frozen=True)
class Caught:
    """A failure, with the elements and the place on the tape from which provenance starts."""

    failure: Failure
    seeds: list[Part]  # the offending elements, on the host
    tape_length: int


class Tracer:
    """Runs each op of a replayed step, and catches the step's failure.

    With `fatal`, the run's device died, so a broken rule ends the replay whatever the step would do about it. Otherwise
    the run raised an ordinary exception, and only an exception that escapes the step counts.
    """

    def __init__(
        self,
        module: nn.Module,
        device: Device,
        kernels: Kernels,
        fatal: bool,
        halt_at_silent: bool,
        hook: Callable[[], str | None],
        follows: Failure | None,
    ) -> None:
        """If it `follows` a failure, the step goes on past broken rules, and `followed` gets that table's operands."""
        self._follows = follows
        self.followed: list[Part] = []
        self._module = module
        self._device = device
        self._kernels = kernels
        self.placement = Placement(module) if kernels.imitates_device else None
        self._fatal = fatal
        self._halt_at_silent = halt_at_silent
        self._sites = Sites(module, hook)
        self._tape: Tape | None = None
        self._serial = 0
        self._raised: tuple[BaseException, Caught] | None = None
        self._inputs: list[list[TensorSummary]] = [[]]  # of the modules that are running
        self.caught: Caught | None = None
        self.stopped_by: BaseException | None = None  # its traceback holds the step's frames
        self.silent: Failure | None = None  # the first broken rule of a kernel that does not assert
        self.healthy_operands: dict[OperandKey, TensorSummary] = {}
        self.drew = False
        self.checked: set[Site] = set()  # the ops of this step whose rule held
        self.unchecked: str | None = None  # the first whose rule needed values that a replay without weights lacks

    @contextmanager
    def watching(self, serial: int, tape: Tape | None) -> Iterator[None]:
        """Watch one step, and set `caught` if it fails. An error that is the replay's own fault is raised."""
        self._serial = serial
        self._tape = tape
        self._sites.begin_step()
        self.checked.clear()
        try:
            with Patches() as stack:
                stack.set(torch.fx.traceback, "format_stack", format_step_stack)
                if not self._device.is_host:
                    self._hook_modules(stack)
                if self.placement:
                    stack.enter_context(self.placement.following())
                stack.enter_context(_AboveDispatcher(self))
                stack.enter_context(_EveryOp(self))
                yield
            self._device.wait()
        except Halt:
            pass
        except Unknown:
            if self.caught is None:
                raise
        except Exception as error:
            if self.caught is None:
                self.caught = self._explain(error)
                self.stopped_by = error

    def run_op(self, op: Any, args: tuple[object, ...], kwargs: Arguments) -> object:
        if self.caught is not None:  # a bare `except:` got in the way
            raise Halt
        if op.namespace in ("profiler", "prim"):
            return op(*args, **kwargs)
        self.check_device()
        name = short_name(op)
        given = bind(op, args, kwargs)
        site = self._sites.here(name)
        self.drew |= draws(op, given)
        is_aten = op.namespace == "aten"
        tensors = tensors_in(list(given.values()))
        read = self._kernels.as_read(name, given) if is_aten else given
        arguments = read
        violation = self._check(name, arguments | self._kernels.facts, site) if is_aten and name in RULES else None
        compiled = self._kernels.if_compiled(name, site.backward) if violation else None
        if compiled is not None:
            violation = first_violation(name, arguments, compiled.rule)
        if violation is not None and (self._follows or self._is_fatal(violation, tensors)):
            safe = self._on_violation(violation, site)
            arguments = with_tensor_replaced(arguments, violation.operand, safe)
        if arguments is not read or (read is not given and self._device.is_host):  # a device needs no imitation
            args = ()
            kwargs = arguments
        operands = [] if is_aten or self._device.is_host else _summaries(arguments)
        entry = self._tape.before(op, arguments, site) if self._tape else None
        try:
            if violation is not None and arguments is read and any(map(is_shape_only, tensors)):
                _raise_as_with_weights(op, arguments)
            if compiled is not None and violation is None:
                result = compiled.run(op, arguments)
            else:
                result = self._kernels.call(op, name, args, kwargs, arguments)
            self._device.wait()
        except Exception as error:
            if not self._is_replays_fault(error):
                taped = tensors_in(list(entry.arguments.values())) if entry else []
                seeds = [(tensor, torch.ones(tensor.shape, dtype=torch.bool)) for tensor in taped]
                if self._device.sticky_error(patience=1):
                    self._halt(self._kernel_fault(error, site, operands, seeds))
                caught = self._from_violation(violation, site) if violation else self._rejected(error, op, site, seeds)
                if any(map(is_on_host, tensors)):
                    caught = replace(caught, failure=replace(caught.failure, device_error_kinds=()))
                self._raised = (error, caught)
            raise
        self._note_healthy(site, operands)
        if self.placement:
            self.placement.follow_op(tensors, result)
        if entry is not None and self._tape:
            self._tape.after(entry, arguments, result)
        return result

    def run_one_hot(self, function: Callable[..., Tensor], tensor: Tensor, num_classes: int = -1) -> Tensor:
        """Check `one_hot` as one op. On the CPU it checks its labels itself, and on a device scatter does."""
        site = self._sites.here("one_hot")
        if is_shape_only(tensor) and num_classes >= 0:
            self._note_unchecked(site)
            return tensor.new_empty((*tensor.shape, num_classes))
        with _disable_current_modes():
            arguments = {"self": tensor, "num_classes": num_classes}
            violation = None if is_shape_only(tensor) else self._check("one_hot", arguments, site)
            if violation is not None:
                caught = self._from_violation(violation, site)
                if self._follows or self._is_fatal(violation, [tensor]):
                    tensor = self._on_violation(violation, site)
        try:
            return call_for_user(function, tensor, num_classes)
        except RuntimeError as error:
            if violation is not None:
                self._raised = (error, caught)
            raise

    def read(self, loss: Tensor) -> float | None:
        """Return the loss as a number, if it has a single value."""
        with _disable_current_modes():
            return float(loss.detach()) if is_dense(loss) and loss.numel() == 1 else None

    def check_loss(self, loss: Tensor) -> None:
        if is_shape_only(loss):
            return self._note_unchecked(Site("the loss", None, None))
        with _disable_current_modes():
            if loss.numel() == 1 and not loss.isfinite():
                value = as_value(loss.item())
                offending = ~loss.isfinite()
                violation = Violation(NONFINITE_LOSS, loss, offending, value, f"the loss is {value}")
                self._halt(self._from_violation(violation, self._sites.of_loss(loss)))

    def check_gradients(self) -> None:
        """Halt at a NaN in a gradient, as NCCL's NaN check does before the ranks share them."""
        with _disable_current_modes():
            for name, weight in self._module.named_parameters():
                grad = weight.grad
                if grad is not None and is_dense(grad) and grad.isnan().any():
                    problem = f"the gradient of {name} holds NaN"
                    violation = Violation(NAN_IN_COLLECTIVE, grad, grad.isnan(), "nan", problem)
                    self._halt(self._from_violation(violation, Site("all_reduce", name.rpartition(".")[0], None)))

    def check_device(self) -> None:
        """Halt if the device has died.

        Every dispatched op has been waited for, so such an error is from a kernel that the dispatcher never saw.
        """
        try:
            self._device.wait()
        except RuntimeError as error:
            self._halt(self._kernel_fault(error, replace(self._sites.here(None), source=None), self._inputs[-1], []))

    def _check(self, name: str, arguments: Arguments, site: Site) -> Violation | None:
        try:
            violation = first_violation(name, arguments)
            self._follow(name, arguments, site)
        except Unknown:
            self._note_unchecked(site)
            if name != "binary_cross_entropy" or is_shape_only(arguments["target"]):  # its target is checked first
                return None
            violation = None
        self.checked.add(site)
        return violation

    def _follow(self, name: str, arguments: Arguments, site: Site) -> None:
        failure = self._follows
        if not (failure and self._tape and failure.valid and isinstance(failure.value, (int, float))):
            return
        if (site.op, site.module) == (failure.site.op, failure.site.module):
            for operand in operands_with_range(name, arguments, failure.value, failure.valid):
                self.followed.append((self._tape.host(operand), torch.ones(operand.shape, dtype=torch.bool)))

    def _note_unchecked(self, site: Site) -> None:
        place = f" in {site.module}" if site.module else ""
        self.unchecked = self.unchecked or f"{site.op}{place} depends on the weights"

    def _is_replays_fault(self, error: Exception) -> bool:
        """Whether the error comes from a missing kernel, something that was not saved, or too little memory."""
        is_missing = lacks_kernel(error, self._kernels.imitates_device)
        return (
            is_missing or isinstance(error, (PlaceholderUsed, ImportError, OSError)) or errors.is_out_of_memory(error)
        )

    def _is_fatal(self, violation: Violation, operands: list[Tensor]) -> bool:
        """Whether the broken rule would kill the device.

        On host tensors it only raises, and the step may catch that.
        """
        if not (self._fatal and violation.device_error_kinds):
            return False
        if self.placement and violation.asserts:
            return self.placement.are_on_device(operands)
        return self._device.is_host or not all(tensor.is_cpu for tensor in operands)

    def _on_violation(self, violation: Violation, site: Site) -> Tensor:
        """Halt at a broken rule. If the step is to go on instead, return an operand that is safe to go on with."""
        caught = self._from_violation(violation, site)
        if (violation.asserts or self._halt_at_silent) and not self._follows:
            self._halt(caught)
        self.silent = self.silent or caught.failure
        return violation.operand.masked_fill(violation.offending, 0)

    def _rejected(self, error: Exception, op: Op, site: Site, seeds: list[Part]) -> Caught:
        """Describe the error of a kernel that has no rule.

        What an extension's CPU kernel checks, its CUDA kernel may well not.
        """
        failure = Failure(self._serial, site, KERNEL_CHECK, errors.gist(error))
        if self._device.is_host and not is_view(op) and ABOUT_VALUES.search(failure.problem):
            kinds = (DeviceErrorKind.ASSERT,) if op.namespace == "aten" else _ASSERT_OR_STRAY
            failure = replace(failure, device_error_kinds=kinds)
        return self._catch(failure, seeds)

    def _explain(self, error: Exception) -> Caught:
        """Turn an exception that escaped the step into a failure, or raise it if the replay is at fault."""
        site = self._sites.of(errors.frames_of(error), _triton_kernel(error))
        if self._device.sticky_error(patience=1):
            return self._kernel_fault(error, site, self._inputs[-1], [])
        if self._is_replays_fault(error) or is_our_bug(error):
            raise error
        headline = errors.headline(error)
        if self._raised is not None and self._raised[0] in (error, error.__cause__, error.__context__):
            caught = self._raised[1]
        else:
            caught = self._catch(Failure(self._serial, site, EXCEPTION, headline), [])
        return replace(caught, failure=replace(caught.failure, error=headline))

    def _kernel_fault(self, error: Exception, site: Site, operands: list[TensorSummary], seeds: list[Part]) -> Caught:
        sticky = self._device.sticky_error(patience=1) or error
        kind = device_error_kind(errors.gist(sticky), errors.error_code(sticky))
        kinds = {DeviceErrorKind.UNKNOWN: _ASSERT_OR_STRAY, DeviceErrorKind.HARDWARE: ()}.get(kind, (kind,))
        failure = Failure(self._serial, site, KERNEL_FAULT, errors.gist(error), fix=fixes.KERNEL, operands=operands)
        return self._catch(replace(failure, device_error_kinds=kinds), seeds)

    def _from_violation(self, violation: Violation, site: Site) -> Caught:
        offending = violation.offending.cpu()
        picture = draw(f"the operand of {site.op}", offending)
        kinds = violation.device_error_kinds
        if in_fused_kernel.get():
            kinds += (DeviceErrorKind.STRAY_KERNEL,)
        failure = replace(Failure.of(violation, self._serial, site), picture=picture, device_error_kinds=kinds)
        return self._catch(failure, [(self._tape.host(violation.operand), offending)] if self._tape else [])

    def _catch(self, failure: Failure, seeds: list[Part]) -> Caught:
        return Caught(failure, seeds, len(self._tape.steps[-1].entries) if self._tape else 0)

    def _halt(self, caught: Caught) -> None:
        self.caught = caught
        self.stopped_by = Halt()
        raise self.stopped_by

    def _note_healthy(self, site: Site, operands: list[TensorSummary]) -> None:
        for operand in operands:
            place = OperandKey(site.op, site.module, operand.name)
            known = self.healthy_operands.get(place)
            self.healthy_operands[place] = operand if known is None else merged(known, operand)

    def _hook_modules(self, stack: ExitStack) -> None:
        """Summarise each module's inputs, which stand in for the operands of unseen kernels that it launches."""

        def before(module: nn.Module, args: tuple[object, ...]) -> None:
            with _disable_current_modes():
                self._inputs.append(_summaries({f"module input {i}": arg for i, arg in enumerate(args)}))

        def after(module: nn.Module, args: object, output: object) -> None:
            self.check_device()
            self._note_healthy(self._sites.here(None), self._inputs.pop())

        for part in self._module.modules():
            if not type(part).__module__.startswith("torch."):
                stack.enter_context(part.register_forward_pre_hook(before))
                stack.enter_context(part.register_forward_hook(after))


class _EveryOp(TorchDispatchMode):
    """Hands each dispatched op to the tracer."""

    supports_higher_order_operators = True  # each is one opaque op, unless the replay has unfused it

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_dispatch__(
        self, op: Op, types: object, args: tuple[object, ...] = (), kwargs: Arguments | None = None
    ) -> object:
        # Placement traces calls to see the user's code. None runs under an ATen op on plain tensors.
        trace_function = sys.gettrace()
        pauses = _TRACING_CAN_PAUSE and self._tracer.placement and op.namespace == "aten" and not types
        if pauses:
            sys.settrace(None)
        try:
            with torch._C.DisableTorchFunction():
                return self._tracer.run_op(op, args, kwargs or {})
        finally:
            if pauses:
                sys.settrace(trace_function)


class _AboveDispatcher(TorchFunctionMode):
    """Hands the tracer the calls that dispatch no op of their own."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    @passes_on
    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Arguments | None = None
    ) -> object:
        kwargs = kwargs or {}
        if function is nn.functional.one_hot and args:
            return self._tracer.run_one_hot(function, *args, **kwargs)
        if (placement := self._tracer.placement) is not None:
            return placement.follow_call(function, args, kwargs)
        return function(*args, **kwargs)


def _raise_as_with_weights(op: Op, arguments: Arguments) -> None:
    """Run the op on zeros, so that it raises.

    A shape function checks no index, and the step may be counting on the CPU's own exception.
    """
    with _disable_current_modes():
        call_for_user(op, **{name: map_tensors(with_zeros, value) for name, value in arguments.items()})


def _summaries(arguments: Arguments) -> list[TensorSummary]:
    return [summarise(name, each) for name, each in arguments.items() if isinstance(each, Tensor) and is_dense(each)]


def lacks_kernel(error: Exception, imitates_device: bool) -> bool:
    """Whether the error says only that the op cannot run on this device."""
    if isinstance(error, NotImplementedError) or "not implemented for" in str(error):
        return True
    line = errors.users_line(errors.frames_of(error)) if isinstance(error, AssertionError) else None
    return imitates_device and bool(_WANTS_A_GPU.search(f"{error} {line.code if line else ''}"))


def _triton_kernel(error: Exception) -> str | None:
    """Return the name of the Triton kernel whose launch raised, if one did."""
    for frame, _ in errors.frames_of(error):
        if frame.f_globals.get("__name__") == "triton.runtime.jit":
            name: str | None = getattr(frame.f_locals.get("self"), "__name__", None)
            if name:
                return name
    return None
