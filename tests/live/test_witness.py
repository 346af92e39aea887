"""The witness names the op, line, module and value from the run itself, and accuses nothing else."""

import gc
import inspect
import threading
import time
import warnings
import weakref
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support.rig.forks import in_fork
from support.rule_cases import CASES, values
from torch import nn

from lightning_cudasafe import OperandError, strict
from lightning_cudasafe._bundle.manifest import NO_STEP
from lightning_cudasafe._live import budget, threads
from lightning_cudasafe._live.fault import find_fault
from lightning_cudasafe._live.kernels import witnessing
from lightning_cudasafe._live.names import ModuleNames
from lightning_cudasafe._ops import reduction
from lightning_cudasafe._record.crash import cause_of

SETUP = SimpleNamespace(device_type="cuda", flags={}, gpu={})


def seen(function, *arguments):
    """The finding after the function has killed the device, and the witness log."""
    with witnessing() as witness, pytest.raises(RuntimeError) as caught:
        function(*arguments)
        torch.cuda.synchronize()
    with pytest.raises(RuntimeError) as sticky:
        torch.cuda.synchronize()
    cause = cause_of(caught.value, sticky.value, "forward", NO_STEP, witness.witness_log(""))
    return find_fault(cause, SETUP), cause.witness_log


def cuda(*arguments):
    return torch.tensor(*arguments, device="cuda")


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"bincount", "repeats", "multilabel"}))  # the host checks those
def test_each_rule(name, gpu):
    case = CASES[name]

    def run():
        for batch in values(case).cuda().split(4):
            case.function(batch)

    finding, _ = seen(run)
    assert case.op in finding.op.split()
    assert finding.source.file.endswith("test_witness.py" if inspect.isbuiltin(case.function) else "rule_cases.py")
    assert case.valid in finding.problem
    assert finding.violation.value in (case.bad, None)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.ModuleDict({"words": nn.Embedding(5, 3)})
        self.head = Head()

    def generate(self, ids):
        return self.encoder["words"](ids)


class Head(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

    def loss(self, labels):
        return nn.CrossEntropyLoss()(self(torch.zeros(len(labels), 3, device="cuda")), labels)


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient[cuda([9])]


def in_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


WAYS = {
    "a method": (lambda model: model.generate(cuda([1, 5])), "encoder.words", 'self.encoder["words"](ids)'),
    "a part alone": (lambda model: model.encoder["words"](cuda([5])), "encoder.words", "model.encoder"),
    "a loss made on the spot": (lambda model: model.head.loss(cuda([0, 5])), "head", "nn.CrossEntropyLoss()"),
    "inference mode": (torch.inference_mode()(lambda model: model.generate(cuda([5]))), "encoder.words", "self.enc"),
    "a thread": (lambda model: in_a_thread(lambda: model.generate(cuda([5]))), "encoder.words", "self.encoder"),
    "backward": (lambda model: Custom.apply(model.head.bias).sum().backward(), None, "gradient[cuda([9])]"),
    "an index on the host": (lambda model: model.head.bias[torch.tensor([5])], None, "model.head.bias"),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_line_and_the_module(way, gpu):
    function, module, code = WAYS[way]
    finding, _ = seen(function, Model().cuda())
    assert (finding.module, code in finding.source.code, finding.violation.value in (5, 9)) == (module, True, True)


def test_a_large_operand_is_reduced_on_the_device_and_the_ignored_label_hides_nothing(standin):
    labels = torch.full((4, 256, 256), 255)
    labels[2, 7, 7] = 33
    scores, labels = torch.zeros(4, 3, 256, 256, device="cuda"), labels.cuda()
    before = standin.counters()
    finding, _ = seen(lambda: F.cross_entropy(scores, labels, ignore_index=255))
    assert finding.problem == "label 33, valid 0..2 or 255"
    assert (standin.counters() - before).bytes_to_host < 100


def test_the_fault_is_found_after_the_ring_has_gone_round(gpu):
    table, ids = torch.zeros(5, 1, device="cuda"), torch.zeros(2**15, dtype=torch.long, device="cuda")

    def run():
        for step in range(120):
            F.embedding(ids + 7 * (step == 60), table)
            if step < 60:
                torch.cuda.synchronize()

    assert seen(run)[0].violation.value == 7


def refused_on_the_host():
    with suppress(RuntimeError):
        torch.zeros(2, 2, device="cuda").gather(0, cuda([9]))  # its dims do not fit


def wrapped_in_deterministic_mode():
    torch.use_deterministic_algorithms(True)
    torch.zeros(3, device="cuda").index_add(0, cuda([-1]), cuda([1.0]))
    torch.zeros(3, device="cuda")[cuda([0])]


def large_bags():
    F.embedding_bag(cuda([1] * 40_000), torch.zeros(2, 1, device="cuda"), cuda([0, 100]))


def a_large_mask_beside_an_index():
    mask = torch.zeros(2**17 + 1, 3, dtype=torch.bool, device="cuda")
    mask[:1, :1] = True
    torch.zeros(1, device="cuda").expand(*mask.shape, 8)[mask, cuda([5])]


@pytest.mark.parametrize(
    "before",
    [lambda: None, refused_on_the_host, wrapped_in_deterministic_mode, large_bags, a_large_mask_beside_an_index],
)
def test_a_fault_in_a_kernel_with_no_rule_accuses_no_op(before, standin):
    table, good, bad = torch.zeros(5, device="cuda"), cuda([1]), cuda([9])

    def run():
        table[good]
        before()
        standin.launch_fatal_kernel(standin.DEVICE_ASSERT)
        table[bad]  # it never runs

    finding, witness_log = seen(run)
    assert (finding, len(witness_log.witnesses)) == (None, 1)


def test_it_says_when_it_has_passed_over_the_fault(gpu, monkeypatch):
    monkeypatch.setattr(budget, "_RESERVE", 0)
    finding, witness_log = seen(lambda: torch.zeros(5, device="cuda")[cuda([9])])
    assert (finding, witness_log.passed_over) == (None, 1)


def spend_the_time_for_indexing(witness, table):
    witness._budgets[False].spend(1000)
    table[cuda([0])]


def test_indexing_costs_nothing_while_it_has_no_time_and_the_report_can_say_so(gpu):
    table = torch.zeros(5, 1, device="cuda")
    with witnessing() as witness:
        spend_the_time_for_indexing(witness, table)
        witness.begin_step("", 0)
        assert not has_our_kernel()
        with strict(), pytest.raises(OperandError):
            table[cuda([9])]
        F.embedding(cuda([0]), table)
        assert not has_our_kernel()
        finding, witness_log = seen(lambda: (F.embedding(cuda([0]), table), table[cuda([9])]))
    assert (finding, witness_log.passed_over > 0) == (None, True)


@pytest.mark.parametrize("op", ["embedding", "index"])
def test_rare_ops_are_witnessed_meanwhile_and_indexing_once_it_has_time_again(op, gpu):
    table = torch.zeros(5, 1, device="cuda")
    with witnessing() as witness:
        spend_the_time_for_indexing(witness, table)
        F.embedding(cuda([0]), table)
        assert not has_our_kernel()
        witness._budgets[False].spend(-2000 * (op == "index"))
        finding, _ = seen(lambda: (F.embedding(cuda([9 * (op == "embedding")]), table), table[cuda([9])]))
    assert finding.op == op


def test_the_dispatcher_is_changed_only_while_other_threads_wait():
    made, may_work, is_working, lock = [], threading.Event(), threading.Event(), threading.Lock()
    thread = threading.Thread(target=lambda: (may_work.wait(), is_working.set(), lock.acquire()))

    def wakes_it():
        may_work.set()
        is_working.wait()
        yield partial(made.append, "woke after the first look")

    with lock:
        thread.start()
        assert any(
            threads.call_while_others_wait([partial(made.append, "waits")]) or time.sleep(0.01) for _ in range(500)
        )
        assert not threads.call_while_others_wait(wakes_it())
        assert not threads.call_while_others_wait([partial(made.append, "works")])
    thread.join()
    assert (made, gc.isenabled()) == (["waits"], True)


def has_our_kernel():
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::gather", "BackendSelect")


class Tagged(torch.Tensor):
    pass


def everything():
    """Ordinary code, with all that could tell the kernels were there."""
    torch.manual_seed(0)
    torch.zeros(1, device="cuda")
    found, ids = [], torch.tensor([[1, 2], [0, 4]], device="cuda")
    for case in CASES.values():
        found.append(case.function(values(case)[:4].cuda()))
    model = Model().cuda()
    model.generate(ids).sum().backward()
    table = model.encoder["words"].weight
    found += [table.grad, table.detach()[ids.as_subclass(Tagged)].as_subclass(torch.Tensor)]
    found.append(torch.func.vmap(torch.func.grad(lambda w, i: w[i].sum()), (None, 0))(table.detach(), ids))
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        found.append(cuda(F.embedding(ids, table).shape).numel())
    found.append(torch.zeros(5, device="meta")[torch.zeros(2, dtype=torch.long, device="meta")].numel())
    with warnings.catch_warnings(record=True, action="always") as said:
        table[ids[0].new_ones(5, dtype=torch.uint8)]
    found.append([(str(each.message)[:40], each.filename) for each in said])
    return [each.tolist() if isinstance(each, torch.Tensor) else each for each in found], torch.rand(1).item()


def test_a_healthy_run_is_the_same_and_gains_no_synchronisation(standin):
    def run(context):
        with context():
            before = standin.counters()
            return everything(), (standin.counters() - before).syncs, has_our_kernel()

    plain, witnessed = in_fork(run, nullcontext), in_fork(run, witnessing)
    assert plain[:2] == witnessed[:2]
    assert (plain[2], witnessed[2]) == (False, True)


def test_compiled_code_gains_no_graph_and_no_break(gpu):
    def step(table, ids):
        first = table[ids]
        torch._dynamo.graph_break()
        return torch.compiler.disable(lambda: table.gather(0, ids), recursive=False)() + first

    def run(context):
        with context():
            compiled = torch.compile(step, backend="aot_eager")
            results = [compiled(torch.arange(5.0, device="cuda"), cuda([1, 2])).tolist() for _ in range(3)]
        return results, {name: dict(torch._dynamo.utils.counters[name]) for name in ("stats", "frames")}

    assert in_fork(run, nullcontext) == in_fork(run, witnessing)


def test_it_stands_aside_while_a_graph_is_captured(standin):
    table, ids = torch.zeros(5, device="cuda"), cuda([1])
    with witnessing(), standin.capturing_a_graph():
        before = standin.counters()
        table[ids]
    assert (standin.counters() - before).bytes_to_host == 0


@contextmanager
def own_kernel(calls):
    def kernel(keys, *args):
        calls.append(args)
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        return torch.ops.aten.gather.default.redispatch(keys & below, *args)

    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings(action="ignore"):
        library.impl("gather", kernel, "BackendSelect", with_keyset=True)
        yield


def test_the_scripts_own_kernel_runs_whichever_comes_first_and_none_of_ours_is_left():
    calls = []
    for first, second in [(witnessing(), own_kernel(calls)), (own_kernel(calls), witnessing())]:
        with first, second:
            torch.zeros(2).gather(0, torch.tensor([1]))
    assert (len(calls), has_our_kernel()) == (2, False)


def test_kernels_can_come_and_go_while_another_thread_is_in_them():
    done, results = threading.Event(), set()

    def index():
        while not done.is_set():
            results.add(torch.arange(3)[torch.tensor([1])].item())

    threads = [threading.Thread(target=index) for _ in range(2)]
    [thread.start() for thread in threads]
    for _ in range(30):
        with witnessing():
            done.wait(0.002)
    done.set()
    [thread.join() for thread in threads]
    assert results == {1}


def test_variables_that_a_method_makes_with_exec_stay(gpu):
    class Executes(Model):
        def forward(self, ids):
            exec("made = 3")
            torch.zeros(5, device="cuda")[ids]
            return eval("made")

    with witnessing():
        assert Executes()(cuda([1])) == 3


def test_the_search_for_modules_lets_other_threads_build_tuples():
    done, errors = threading.Event(), []

    def build():
        try:
            while not done.is_set():
                tuple(number for number in range(1000))
        except SystemError as error:
            errors.append(error)

    thread = threading.Thread(target=build)
    thread.start()
    models = [Model() for _ in range(3)]
    found = [ModuleNames().of(model.head, None) for model in models]
    done.set()
    thread.join()
    assert (found, errors) == (["head"] * 3, [])


def test_labels_are_reduced_a_slab_at_a_time(monkeypatch):
    labels = torch.tensor([[3, 255, 1], [0, 9, 255]])
    whole = reduction.reduced(labels, 255, by_row=False)
    monkeypatch.setattr(reduction, "_SLAB", 4)
    assert whole.tolist() == reduction.reduced(labels, 255, by_row=False).tolist() == [0, 9, 13]


def test_it_keeps_no_tensor_or_module_alive(gpu):
    class Frees(Model):
        def forward(self, ids):
            hidden = torch.zeros(5, device="cuda")
            freed = weakref.ref(hidden)
            hidden = hidden[ids]
            return freed() is None

    gc.disable()
    with witnessing():
        model = Frees().cuda()
        assert model(cuda([1]))
        freed = weakref.ref(model)
        del model
        assert freed() is None
