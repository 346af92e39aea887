"""`cudasafe bisect` in a loop without Lightning: feed it trial batches, and read each outcome from the live check.

The weights are frozen, and a bad operand is overwritten so that the device survives. No real run ever does that.
"""

import atexit
import pickle
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from ... import _attach
from ..._bundle.saving import put_file
from ..._data import tap
from ..._data.chosen import is_our_copy
from ..._data.datasets import has_indices, mark_of
from ..._data.indices import LoaderIndices
from ..._data.records import read_item
from ..._data.skip_list import SkipList, stage_of
from ..._diagnose.bisect.records import STATE, FailingBatches, Needs, RecordSearch, Seen, search
from ..._live.fault import WitnessedFault, report_of
from ..._live.kernels import forgiving
from ..._live.strict import restore_operands
from ..._ops.failure import Failure
from ..._ops.sites import Site
from ..._report.skip_limit import most_skipped
from ..._util import secrets
from ..._util.bugs import passes_on
from ..._util.patches import Patches
from .feed import FedPass
from .start import NameOf, confine, end_script


class BisectVisitor:
    """Feeds trials to the script's loaders, and saves the search's state whenever that has grown."""

    def __init__(self) -> None:
        self._scratch = Path(_attach.option("scratch"))
        self._state: RecordSearch = pickle.loads((self._scratch / STATE).read_bytes())
        self._passes = weakref.WeakKeyDictionary[object, FedPass]()  # by iterator
        self._latest: FedPass | None = None
        self._starts = Counter[str]()
        self._replacements = dict[str, list[int]]()
        self._proved: dict[str | None, set[int]] = {}
        self._open = list(self._state.failures)  # the failures whose search may not have ended
        self._is_fetching = False
        register_optimizer_step_pre_hook(self._freeze_weights)
        atexit.register(self._save)

    def connect(self, patches: Patches, loop: str, name_of: NameOf, indices: LoaderIndices, skips: SkipList) -> None:
        @passes_on
        def start(method: Callable[..., None], iterator: object, loader: DataLoader, *args: Any, **kwargs: Any) -> None:
            is_new_pass = not (tap.is_part_of_start(args, kwargs) or is_our_copy(loader))
            name = name_of(loader) if is_new_pass else None
            if name:
                self._passes[iterator] = self._begin_pass(name, loader)
            method(loader, *args, **kwargs)

        self._indices = indices
        patches.enter_context(forgiving(self._on_check))
        tap.listen(patches, start=start, restart=start, fetch=self._fetch)

    def _begin_pass(self, name: str, loader: DataLoader) -> FedPass:
        state = self._state
        self._advance_searches()
        is_later_epoch = name in state.totals and stage_of(name) == "train" and self._starts[name]
        if state.failures and not self._open and is_later_epoch:
            self._end()
        self._starts[name] += 1
        return FedPass(name, loader, self._starts[name] - 1)

    @passes_on
    def _fetch(self, fetch: Callable[[], object], iterator: object) -> object:
        fed = self._passes.get(iterator)
        if fed is None or self._is_fetching:
            return fetch()
        if threading.current_thread() is not threading.main_thread():  # Which batch an op belongs to is then unknown.
            self._latest = None
            return fetch()
        self._latest = fed
        self._is_fetching = True
        try:
            restore_operands()
            return self._next(fed, fetch)
        finally:
            self._is_fetching = False

    def _next(self, fed: FedPass, fetch: Callable[[], object]) -> object:
        state = self._state
        if fed.has_outcome:
            self._end_trial(fed)
        fed.begin_fetch()
        if needs := self._advance_searches(fed):
            if state.is_out_of_trials:
                self._end()
            if state.under_way != needs.feeding:
                state.under_way = needs.feeding
                self._save()
            return fed.next_of_trial(needs.feeding)
        self._replacements[fed.name] = fed.passed or self._replacements.get(fed.name, [])
        if not (state.find_all and fed.has_ops and fed.size) or fed.name in state.totals:
            batch = fetch()
            fed.give([index for feed in self._indices.of(batch) for index in feed.indices or ()])
            return batch
        done = max(state.batches_swept.get(fed.name, 0), fed.swept - fed.ahead + 1)
        state.batches_swept[fed.name] = done
        try:
            return fed.next_of_sweep(first=done)
        except StopIteration:
            state.totals[fed.name] = fed.total
            self._save()
            raise

    def _advance_searches(self, fed: FedPass | None = None) -> Needs | None:
        """Close the searches that have all their outcomes, and return what a search in this loader still needs."""
        state = self._state
        for failing in list(self._open):
            try:
                guilty = search(failing).guilty
            except Needs as needs:
                if fed is not None and failing.loader == fed.name:
                    self._failing = failing
                    return needs
                continue
            self._open.remove(failing)
            self._proved.setdefault(failing.loader, set()).update(guilty)
            if fed is not None and failing.loader == fed.name:
                self._note_guilty(fed, list(guilty))
            length = state.marks.get(str(failing.loader), {}).get("length")
            has_enough = state.is_given and sum(map(len, self._proved.values())) > most_skipped(length, state.enough)
            if not state.find_all or has_enough or (failing is state.failures[0] and not guilty):
                self._end()
        return None

    def _end_trial(self, fed: FedPass) -> None:
        assert fed.feeding is not None
        feeding = fed.feeding  # `end_trial` clears it
        self._state.under_way = None
        self._failing.outcomes[feeding] = fed.end_trial()

    def _note_guilty(self, fed: FedPass, guilty: list[int]) -> None:
        dataset = fed.loader.dataset
        state = self._state
        if guilty and has_indices(fed.loader):
            state.marks[fed.name] = mark_of(dataset, sorted(self._proved[fed.name]))
        for index in guilty:
            with suppress(Exception):  # the dataset may not work outside its workers
                record = read_item(dataset, index, None).record
                state.records[fed.name, index] = secrets.known().scrub_fields(record)
        self._save()

    def _on_check(self, finding: WitnessedFault | None) -> bool:
        """Take the live check's finding for an op that has a rule, and return whether its operand may be changed."""
        if self._is_fetching:  # the dataset's own code, which may catch the error
            return False
        state = self._state
        fed = self._latest
        seen = _as_seen(finding) if finding else None
        if not state.has_seen_a_loop:
            confine()
            state.has_seen_a_loop = True
            self._save()
        if fed is not None:
            fed.note(seen)
        name = fed.name if fed else None
        is_searching = any(failing.loader == name for failing in self._open)
        is_swept = state.failures and fed and fed.name in state.totals and not fed.swept  # by an earlier pass
        if seen and not (is_searching or is_swept):
            batches = fed.in_hand if fed else []
            known = frozenset(self._proved.get(name, ()))
            state.failures.append(FailingBatches(name, batches, self._replacements.get(str(name), []), seen, known))
            self._open.append(state.failures[-1])
            self._save()
            self._advance_searches()
        return True

    def _freeze_weights(self, optimizer: Optimizer, *arguments: object) -> None:
        """Drop the gradients after the first failure.

        The outputs are then made up, and a NaN among them would spoil every later trial.
        """
        if self._state.failures:
            optimizer.zero_grad()

    def _end(self) -> None:
        self._state.is_over = True
        self._save()
        end_script()

    def _save(self) -> None:
        fed = self._latest
        if fed and fed.feeding and not self._is_fetching and fed.has_failed:
            self._end_trial(fed)  # The script may die of a failure before it fetches again.
        put_file(self._scratch, STATE, [pickle.dumps(self._state)])


def _as_seen(finding: WitnessedFault) -> Seen:
    report = report_of(finding, "", f"{finding.op}: {finding.problem}")
    failure = Failure.of(finding.violation, 0, Site(finding.op, finding.module, finding.source))
    return Seen(secrets.known().scrub_fields(report), failure)


visitor = cache(BisectVisitor)
