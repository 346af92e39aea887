"""Call a saved step function again, with its variables as the loop had set them."""

import io
import pickle
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from ..._bundle.containers import replace_parts
from ..._bundle.manifest import CAUGHT, BundleError, Setup, StepInfo
from ..._bundle.revive import LoadedSnapshot
from ..._record.run_state.attributes import Attributes, apply_attributes
from ..._replay.fresh_model import with_saved_weights
from ..._replay.runner import HookLog, fit_optimizers
from ..._report.model import Step
from ..._util.bugs import passes_on
from ..._util.patches import Patches
from .calls import StepCall
from .loaded_batches import tensors_of
from .losses import LossTap
from .parts import Parts
from .state import PlainState, is_importable
from .variables import Variables


class PlainRunner:
    """The StepRunner for `watch`."""

    def __init__(
        self,
        setup: Setup,
        snapshot: LoadedSnapshot,
        at: Step,
        device: torch.device,
        autocast: bool,
        model: nn.Module | None,
        hooks: HookLog,
    ) -> None:
        if snapshot["module"] is None:
            raise BundleError("the step function could not be saved, because it refers to a model that could not")
        parts = Parts(snapshot["models"], snapshot["optimizers"], snapshot["schedulers"], snapshot["scalers"])
        self.state = PlainState(parts, snapshot["functions"], device)
        self._previous = at
        self._hooks = hooks
        self._autocast = autocast
        self._is_fresh = model is not None
        self._call: StepCall = {}
        self._attributes: Attributes | None = None
        self._is_at_snapshot = False  # the step is the one that the snapshot precedes
        self._is_next = False  # no step was left out before it
        self._count = snapshot["count"]
        self._own_functions = set(snapshot["functions"])
        self._called: set[int] = set()  # since the latest gap
        self._before_backward: list[Callable[[Tensor], None]] = []
        self._after_backward: list[Callable[[], None]] = []
        for parameter, gradient in snapshot["gradients"]:
            parameter.grad = gradient.to(parameter.device)
        if model is not None:
            self._put_in_place(with_saved_weights(model, snapshot))
        if self._is_fresh or (setup.device == "cpu" and device.type != "cpu"):
            self.state.module.to(device)
        fit_optimizers(parts.optimizers, device)
        self.owners: list[object] = list(self.state.module.modules())
        self._load_later = snapshot.get("later")
        _bind_imported(snapshot)

    def before_backward(self, see: Callable[[Tensor], None]) -> None:
        self._before_backward.append(see)

    def before_reduction(self, see: Callable[[], None]) -> None:
        self._after_backward.append(see)

    def prepare(self, info: StepInfo, attributes: bytes) -> None:
        file = io.BytesIO(attributes)
        last = self._call
        own = pickle.load(file)
        self._call = pickle.load(file)
        is_new_loop = not info.step.in_loop_of(self._previous)
        if is_new_loop or own != self._attributes:
            apply_attributes(self.state.module, own, modes_only=self._is_fresh or not is_new_loop)
        self._is_at_snapshot = not last and info.step == self._previous
        self._is_next = self._is_at_snapshot or self._call["count"] == last.get("count", -1) + 1
        self._previous = info.step
        self._attributes = own
        function = self._call.get("function")
        if function is not None and function not in self.state.functions:
            self._borrow_functions()

    @passes_on
    def run(self, info: StepInfo, batch: object) -> None:
        if CAUGHT in info.then:
            return
        if self._call["is_moved"]:
            moved = {path: each.to(self.state.device) for path, each in tensors_of(batch).items()}
            batch = replace_parts(batch, moved)
        with Patches() as patches:
            LossTap(patches, self._see_loss, self._see_gradients)
            if not self._autocast:
                patches.wrap(torch, "set_autocast_enabled", lambda switch, *args: switch(*args[:-1], False))
            self._step(info, batch)

    @passes_on
    def _step(self, info: StepInfo, batch: object) -> None:
        call = self._call
        function = self.state.functions[call["function"]]
        self._redo_the_loop(Variables(function), batch)
        with torch.set_grad_enabled(call["has_gradients"]), ExitStack() as modes:
            if call["autocast"]:
                modes.enter_context(torch.autocast(self.state.device.type, call["autocast"]))
            function(batch)

    def _redo_the_loop(self, variables: Variables, batch: object) -> None:
        """Do what the loop did before this step: set its variables and learning rates, and clear gradients.

        What the step itself changes is left to it, since a trial may have given an earlier step other samples.
        """
        call = self._call
        leaves = tensors_of(batch)
        is_next = self._is_next and (self._is_at_snapshot or call["function"] in self._called)
        if not self._is_next:
            self._called.clear()
        self._called.add(call["function"])
        scalars = {path: call["scalars"][path] for path in call["set_by_loop" if is_next else "scalars"]}
        if self._is_fresh:  # a fix may be to one of a module's constants
            constant = {path for path, (holder, _) in variables.slots.items() if is_importable(holder)}
            constant -= set(call["set_by_loop"])
            scalars = {path: value for path, value in scalars.items() if path not in constant}
        variables.write(scalars)
        variables.write({path: leaves[part] for path, part in call["in_batch"].items() if part in leaves})
        self.owners[:] = [*self.state.module.modules(), *variables.objects.values(), Scope(variables.read())]
        for number, (optimizer, rates) in enumerate(zip(self.state.optimizers, call["rates"], strict=False)):
            for group, rate in zip(optimizer.param_groups, rates, strict=False):
                if rate is not None:
                    group["lr"] = rate
            if number in call["cleared"]:
                optimizer.zero_grad()
        if call["stepped_at"] > self._count:
            self._note_not_replayed("The loop's update of the weights", "gradients")
        for path, (count, is_floating) in call["rebound"].items():
            if count > self._count or call["function"] not in self._own_functions:
                self._note_not_replayed(
                    f"The loop's change to `{path.lstrip('.')}`", "values" if is_floating else "batch"
                )

    def _note_not_replayed(self, name: str, kind: str) -> None:
        self._hooks.leave_out(name, kind, "it is outside the step")

    def _borrow_functions(self) -> None:
        """Take the step functions that this snapshot lacks from a later one.

        They refer to that snapshot's models and optimizers, which are made to share the attributes of ours.
        """
        later: LoadedSnapshot = self._load_later() if self._load_later else {"functions": {}}
        if self._call["function"] not in later.get("functions", ()):
            raise BundleError("this step's function was not saved")
        ours = dict(self.state.module.named_modules())
        pairs = [(part, ours[name]) for name, part in later["module"].named_modules() if name in ours]
        for name in ("optimizers", "schedulers", "scalers"):
            pairs += zip(later[name], getattr(self.state.parts, name), strict=False)
        for duplicate, own in pairs:
            _make_duplicate(duplicate, own)
        _bind_imported(later)
        self.state.functions = later["functions"] | self.state.functions

    def _see_loss(self, loss: Tensor) -> None:
        for see in self._before_backward:
            see(loss)

    def _see_gradients(self) -> None:
        for see in self._after_backward:
            see()

    def _put_in_place(self, model: nn.Module) -> None:
        """Replay with the user's fresh model. The step function refers to the saved objects, so those turn into it."""
        saved = self.state.parts.models
        module = self.state.module
        given = dict.fromkeys(saved, model) if len(saved) == 1 else dict(model.named_children())
        if not given.keys() >= saved.keys():
            raise BundleError(f"the run had several models, so give an nn.ModuleDict with the keys {', '.join(saved)}")
        names = {id(weight): name for name, weight in module.named_parameters()}
        groups = [group for optimizer in self.state.optimizers for group in optimizer.param_groups]
        wanted = [[names.get(id(weight), weight) for weight in group["params"]] for group in groups]
        for name, old in saved.items():
            modes = {path: part.training for path, part in old.named_modules()}
            _make_duplicate(old, given[name])
            for path, part in old.named_modules():
                part.training = modes.get(path, modes[""])
        new = dict(module.named_parameters())
        for group, own in zip(groups, wanted, strict=True):  # the model's weights by name, and any others as they are
            found = [new.get(each) if isinstance(each, str) else each for each in own]
            group["params"] = [weight for weight in found if weight is not None]
        for optimizer in self.state.optimizers:
            optimizer.state.clear()


def _make_duplicate(duplicate: object, of: object) -> None:
    """Give `duplicate` the class and the very same `__dict__` as `of`."""
    object.__setattr__(duplicate, "__class__", type(of))
    object.__setattr__(duplicate, "__dict__", vars(of))


def _bind_imported(snapshot: LoadedSnapshot) -> None:
    """Put the saved models and tensors into the globals of the imported modules that the step functions use."""
    for number, imported in snapshot["imported"].items():
        Variables(snapshot["functions"][number]).write(imported)


class Scope:
    """Holds a step's variables as attributes, since a tokenizer is looked for among the attributes of `owners`."""

    def __init__(self, values: dict[str, object]) -> None:
        vars(self).update(values)
