"""Owners, phases and iterations."""

import copy
import dataclasses
import gc
import pickle
import random
import signal
import sys
import time
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide._native import core
from lowtide._tagging import names, parameters
from models import Net, batch, held, train
from tensors import MIB, block

pytestmark = pytest.mark.gpu(mib=4096)


def test_owners_add_up_in_every_phase():
    model = Net().cuda()
    for _ in train(model, 3):
        report = lowtide.report()
        assert sum(owner.bytes for owner in report.owners) == torch.cuda.memory_allocated()
        assert sum(owner.bytes for owner in report.owners_at_peak) == torch.cuda.max_memory_allocated()
        last = held()
    weights = sum(parameter.nbytes for parameter in model.blocks[0].up.parameters())
    assert (last["Net.blocks.0.up", "backward"], last["Net.blocks.0.up", "optimizer"]) == (
        weights,
        2 * weights,
    )
    assert ("Net.blocks.0", "forward") in {(owner.owner, owner.phase) for owner in report.owners_at_peak}


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_belongs_to_the_module(reentrant):
    model, outputs = Net().cuda(), []
    model(batch())
    model.blocks[1].up.register_forward_hook(lambda _module, _inputs, output: outputs.append(output.detach()))
    checkpoint(model.blocks[1], batch().requires_grad_(), use_reentrant=reentrant).sum().backward()
    assert held()["Net.blocks.1.up", "forward"] == 2 * outputs[0].nbytes
    assert ("Net.blocks.1.up", "backward") in held()


def wrap_in_ddp(model):
    return nn.parallel.DistributedDataParallel(model)


def wrap_in_fsdp(model):
    return dist.fsdp.FullyShardedDataParallel(
        model, auto_wrap_policy=dist.fsdp.wrap.ModuleWrapPolicy({nn.Linear})
    )


def shard_fully(model):
    return dist.fsdp.fully_shard(model)


@pytest.mark.parametrize("wrap", [wrap_in_ddp, wrap_in_fsdp, shard_fully])
def test_wrappers_add_nothing_to_a_name(wrap):
    import torch.distributed.fsdp.wrap  # noqa: F401

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    output = wrap(Net().cuda())(batch())
    assert held()["Net.head", "forward"] >= output.nbytes


def test_compiling_gains_no_break_and_no_warning():
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    @lowtide.scope("step")
    def scoped(x):
        with lowtide.scope("inner"):
            return model(x).sin()

    model = Net().cuda()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*(hook|lowtide).*")
        for _ in train(torch.compile(model, backend=backend, fullgraph=True), 5):
            pass
        assert len(graphs) == 1
        torch.compile(scoped, backend=backend, fullgraph=True)(batch())
    assert lowtide.metrics()["step"] == 5
    assert ("Net", "backward") in held()


def test_a_module_compiled_in_place_is_seen():
    model = Net().cuda()
    model.compile(backend="eager", fullgraph=True)
    with torch.no_grad():
        model(batch())
        workspaces = held().get(("Net", "forward"), 0)
        outputs = [model(batch()) for _ in range(4)]
    assert held()["Net", "forward"] == workspaces + sum(output.nbytes for output in outputs)
    assert lowtide.metrics()["step"] == 4
    assert isinstance(pickle.loads(pickle.dumps(model.cpu())), Net)


def test_a_graph_break_leaves_the_labels_balanced():
    model = Net().cuda()
    model.blocks[0].register_forward_hook(lambda *_: torch._dynamo.graph_break())
    for _ in train(torch.compile(model, backend="eager"), 3):
        before = held().get(("(none)", "other"), 0)
        tensor = block(1)
        assert held()["(none)", "other"] == before + tensor.nbytes
        del tensor
    assert lowtide.report().note is None


def test_models_stay_picklable_and_are_not_kept_alive():
    model = Net()
    pickled = pickle.dumps(model.blocks[0].up.__dict__.keys() - {"_parameters"})
    output = weakref.ref(model(torch.ones(1, 1, 64)))
    assert pickled == pickle.dumps(model.blocks[0].up.__dict__.keys() - {"_parameters"})
    assert len(list(pickle.loads(pickle.dumps(copy.deepcopy(model))).modules())) == len(list(model.modules()))
    gc.disable()
    model = weakref.ref(model)
    assert model() is output() is None
    assert core.named_modules() == []


def test_a_module_at_the_address_of_a_dead_part_has_its_own_name():
    model = nn.Sequential(*(nn.ReLU() for _ in range(100)))
    model(batch())
    addresses = {id(part) for part in model}
    del model[:]
    bare = [object.__new__(nn.ReLU) for _ in range(100_000)]  # enough to fill each gap in the heap
    model.late = next(module for module in bare if id(module) in addresses)
    model.late.__init__()
    output = model(batch())
    assert held()["Sequential.late", "forward"] == output.nbytes


def test_ctrl_c_while_a_model_is_named_loses_no_name(monkeypatch):
    def interrupt(module):
        if module is model.blocks[0].up:
            raise KeyboardInterrupt

    model = Net().cuda()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(parameters, "note_those_of", interrupt)
        model(batch())
    output = model(batch())
    before = held().get(("(none)", "other"), 0)
    tensor = block(1)
    assert held()["(none)", "other"] == before + tensor.nbytes
    assert held()["Net.head", "forward"] >= output.nbytes


def test_late_children_and_slices_keep_their_places():
    model = Net().cuda()
    model(batch())
    model.blocks[0].down = nn.Linear(256, 64).cuda()
    model.blocks[0].down.register_forward_hook(lambda _module, _inputs, output: kept.append(output))
    kept = []
    with torch.no_grad():
        model.blocks[:1](batch())
    assert held()["Net.blocks.0.down", "forward"] == kept[0].nbytes


@pytest.mark.parametrize("exception", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_no_label_behind(exception):
    def fail(*_):
        raise exception

    model = Net().cuda()
    optimizer = torch.optim.SGD(model.parameters())
    with model.blocks[1].up.register_forward_pre_hook(fail), pytest.raises(exception):
        model(batch())
    with optimizer.register_step_pre_hook(fail), pytest.raises(exception):
        optimizer.step()
    model(batch())
    before = held().get(("(none)", "other"), 0)
    tensor = block(1)
    assert held()["(none)", "other"] == before + tensor.nbytes


def test_a_borrowed_module_is_named_and_does_not_hide_an_interruption():
    borrowed, kept = nn.ReLU(), []

    class Borrows(nn.Module):
        def forward(self, x, interrupted=False):
            kept.append(borrowed(x))
            if interrupted:
                raise KeyboardInterrupt

    model = Borrows()
    model(block(1))
    with pytest.raises(KeyboardInterrupt):
        model(block(1), interrupted=True)
    kept.append(block(1))
    assert held() == {("ReLU", "forward"): 2 * MIB, ("(none)", "other"): MIB}


def test_a_module_with_no_hash_and_a_call_of_its_own_is_tagged():
    @dataclasses.dataclass
    class Scale(nn.Module):
        factor: float

        def __post_init__(self):
            super().__init__()

        def __call__(self, x):
            return super().__call__(x)

        def __bool__(self):
            raise TypeError

        def forward(self, x):
            return x * self.factor

    output = Scale(2.0)(block(1))
    assert held() == {("Scale", "forward"): output.nbytes}


def test_tagging_outlasts_tracers_that_patch_the_call():
    model = nn.Sequential(nn.ReLU())
    torch.fx.symbolic_trace(model)
    output = model(block(1))
    assert held() == {("Sequential.0", "forward"): output.nbytes}


def test_a_closure_is_not_the_optimizers_work():
    def closure():
        kept.append(block(3))
        model(batch()).sum().backward()

    class Allocates(torch.optim.SGD):
        @torch.no_grad()
        def step(self, closure):
            with torch.enable_grad():
                closure()
            kept.append(block(5))

    model, kept = Net().cuda(), []
    model(batch())
    before = held().get(("(none)", "other"), 0)
    with torch.autograd.set_multithreading_enabled(False):
        Allocates(model.parameters()).step(closure)
    assert (held()["(none)", "other"] - before, held()["(none)", "optimizer"]) == (3 * MIB, 5 * MIB)
    assert ("Net.head", "backward") in held()


def test_state_goes_to_modules_that_came_late_or_changed_their_parameters():
    model = nn.Sequential(nn.Linear(512, 512, bias=False)).cuda()
    model(torch.empty(1, 512, device="cuda"))
    model[0].weight = nn.Parameter(model[0].weight.clone())
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(4):
        model.append(nn.Linear(512, 512, bias=False).cuda())
        optimizer.add_param_group({"params": model[-1].parameters()})
        model(torch.empty(1, 512, device="cuda")).sum().backward()
        optimizer.step()
    assert [held()[f"Sequential.{index}", "optimizer"] for index in range(5)] == [2 * MIB] * 5


@pytest.mark.parametrize("raised", [TimeoutError, RuntimeError, KeyboardInterrupt])
def test_what_a_handler_raises_reaches_the_program_and_leaves_no_scope_open(raised):
    """It lands in scopes, in naming, in the reviews and in their search for a holder."""

    def handle(number, frame):
        del number, frame
        raise raised

    def work():
        with lowtide.scope("features", may_grow=True):
            leaked.append(nn.Sequential(nn.ReLU())(small))
        leaked.append(model(small))

    model, small, leaked, rng = nn.ReLU(), block(0.05), [], random.Random(0)
    warnings.simplefilter("ignore", lowtide.LeakWarning)
    signal.signal(signal.SIGALRM, handle)
    for _ in range(400):
        with pytest.raises(raised):
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3))
            while signal.getitimer(signal.ITIMER_REAL)[0] > 0:
                work()
            time.sleep(5)
        probe = block(7)
        assert held()["(none)", "other"] == small.nbytes // 512 * 512 + 512 + probe.nbytes
        del probe
    assert lowtide.report().note is None
    assert torch.is_grad_enabled()
    assert gc.isenabled()


@pytest.mark.gpu(install=False)
def test_the_usual_call_and_a_sampled_allocation_run_no_python_of_lowtides(monkeypatch):
    monkeypatch.setattr(core, "untraced", lambda function, *arguments: function(*arguments))
    lowtide.install()
    model, leaked, called, quiet = Net().cuda(), [], [], 0
    warnings.simplefilter("ignore", lowtide.LeakWarning)
    for step, logits in enumerate(train(model, 40)):
        leaked.append(logits.detach())
        sys.setprofile(lambda frame, event, _: called.append(frame.f_code) if event == "call" else None)
        with torch.no_grad():
            model(batch())
        sys.setprofile(None)
        ours = [code.co_name for code in called if code.co_filename.startswith(lowtide.__path__[0])]
        assert ours[:1] in ([], ["on_iteration"]), step
        quiet += not ours
        called.clear()
    assert quiet >= 20
    assert lowtide.report().leaks[0].site


def test_scopes():
    @lowtide.scope("decorated")
    def one():
        return block(1)

    @lowtide.scope("generator")
    def many():
        yield block(2)

    with lowtide.scope("outer"):
        kept = [one(), next(suspended := many()), block(3)]
    assert held() == {
        ("decorated", "other"): MIB,
        ("generator", "other"): 2 * MIB,
        ("outer", "other"): 3 * MIB,
    }
    assert kept and suspended
    with pytest.raises(TypeError, match="takes a name"):
        lowtide.scope(one)


def accumulation(model, optimizer, _other, _step):
    for _ in range(4):
        model(batch()).sum().backward()
    optimizer.step()


def two_optimizers(model, optimizer, other, _step):
    for each in (optimizer, other):
        model(batch()).sum().backward()
        each.step()


def skipped_steps(model, optimizer, _other, step):
    model(batch()).sum().backward()
    if step % 3 == 2:
        optimizer.step()
    optimizer.zero_grad()


def always_overflowing(model, optimizer, _other, _step):
    scaler = torch.amp.GradScaler()
    scaler.scale(model(batch()).sum()).backward()
    scaler.unscale_(optimizer)
    # No kernel here can overflow.
    scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"] = {"cpu": torch.ones(1)}
    scaler.step(optimizer)


def with_evaluation(model, optimizer, _other, step):
    with torch.no_grad():
        for _ in range(50 if step % 5 == 2 else 0):
            model(batch())
    accumulation(model, optimizer, None, step)


def with_closure(model, optimizer, _other, _step):
    optimizer.step(lambda: model(batch()).sum().backward())


@pytest.mark.parametrize(
    "body", [accumulation, two_optimizers, skipped_steps, always_overflowing, with_evaluation, with_closure]
)
def test_iterations_are_counted(body):
    model = Net().cuda()
    optimizers = [torch.optim.SGD(model.parameters()) for _ in range(2)]
    for step in range(12):
        body(model, *optimizers, step)
    assert lowtide.metrics()["step"] == 12


def test_inference_counts_calls_of_the_model_and_step_overrides_it():
    model, transform = Net().cuda(), nn.Identity()
    model(batch())
    for _ in range(10):
        model(transform(transform(batch())))
    assert lowtide.metrics()["step"] == 10
    lowtide.step(1000)
    for _ in train(model, 3):
        pass
    lowtide.step()
    assert lowtide.metrics()["step"] == 1001


def test_a_fault_switches_accounting_off_with_one_warning(monkeypatch):
    monkeypatch.setattr(names, "_class_name", lambda *_: 1 / 0)
    with warnings.catch_warnings(record=True) as caught, lowtide.scope("job"):
        warnings.simplefilter("always")
        assert len(list(train(Net().cuda(), 5))) == 5
    assert ["ZeroDivisionError" in str(w.message) for w in caught if "Lowtide" in str(w.message)] == [True]
    assert "switched off after a fault" in str(lowtide.report())
    assert lowtide.metrics()["reserved"] == torch.cuda.memory_reserved() > 0


@pytest.mark.gpu(options={"tagging": False})
def test_tagging_can_be_off():
    with lowtide.scope("eval"):
        tensor = block(1)
    lowtide.step()
    assert (lowtide.report().owners, lowtide.metrics()["live"]) == ([], tensor.nbytes)
    with pytest.raises(RuntimeError, match="cannot check anything"), lowtide.assert_no_leaks():
        pass
