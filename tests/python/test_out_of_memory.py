"""The cause that an out-of-memory error gives, and what is done to avoid one."""

import contextlib
import ctypes
import gc
import re
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn

import lowtide
from lowtide._collecting import failures
from meter import Meter
from tensors import MIB, block

pytestmark = pytest.mark.gpu(mib=1024)


def deep(width=512, depth=12):
    with torch.device("cuda"):
        return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.ReLU()) for _ in range(depth)))


def rows(count, width=512):
    return torch.empty(count, width, device="cuda")


def trained(model=None, count=16384):
    """Each row takes 30 KiB."""
    model = model or deep()
    optimizer = torch.optim.Adam(model.parameters())

    def step(count=count):
        model(rows(count, model[0][0].in_features)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        step()
    return model, step


def leak():
    model, total = trained(count=8192)[0].eval(), 0
    while True:
        total += model(rows(8192)).mean()


def joined():
    model, predictions = deep(depth=1).requires_grad_(False), rows(0)
    while True:
        predictions = torch.cat([predictions, model(rows(16384))])


def leftover():
    _, step = trained()
    checkpoint = {"weights": block(600)}
    step()
    return checkpoint


def copied_whole():
    class Remembers(nn.Linear):
        def forward(self, x):
            return super().forward(x), table.clone()

    table = block(600)
    Remembers(512, 512).cuda()(rows(8))


def switched_model():
    old = deep(2048, 30)
    old(rows(1, 2048))
    return old, deep(2048, 40)


def last_validation_graph():
    model, _ = trained(count=20480)
    for _ in range(3):
        output = model.eval()(rows(20480))
    return output


def checkpointing_skipped():
    model = deep()
    model[3].eval().gradient_checkpointing = True
    trained(model, 65536)


def earlier_model():
    first = trained(deep(2048, 12), 64)
    return first, trained(deep(2048, 12), 64)


def exception():
    _, step = trained()
    try:
        step(65536)
    except torch.OutOfMemoryError:
        step()


def gradients_on():
    trained()[0].eval()(rows(65536))


def first_step_in_eval_mode():
    trained(deep().eval(), 65536)


def saliency():
    deep().eval()(rows(65536).requires_grad_())


def first_batch_beside_a_data_set():
    data = block(300)
    return data, trained(count=65536)


def limited():
    torch.cuda.set_per_process_memory_fraction(0.2)
    trained()


def leak_after_probing():
    _, step = trained()
    for count in range(65536, 40000, -2048):
        error_of(lambda count=count: step(count))
    kept = []
    while True:
        kept.append((step(4096), rows(25600)))


def eval_mode():
    class Recomputes(nn.Sequential):
        def forward(self, x):
            if self.training:
                return torch.utils.checkpoint.checkpoint_sequential(list(self), 4, x, use_reentrant=False)
            return super().forward(x)

    model, step = trained(Recomputes(*deep(depth=16)), 32768)
    for is_training in (True, False):
        model.train(is_training)
        step()


def precision():
    with torch.autocast("cuda", cache_enabled=False):
        _, step = trained(count=40960)
    step()


def long_batch():
    _, step = trained()
    for count in range(4096, 24576, 2048):
        step(count)
    step(65536)


def long_batch_beside_a_data_set():
    data = block(300)
    trained()[1](65536)
    return data


def training_after_generating():
    model = deep()
    optimizer = torch.optim.SGD(model.parameters())
    with torch.no_grad():
        model(rows(1))
    penalty = model[0][0].bias.sum()
    return model(rows(65536)), penalty, optimizer


def weights():
    deep(8192)


def optimizer_state():
    trained(deep(4096, 5), 1)


def second_step():
    trained(deep(2048, 10), 6500)


def another_process():
    _, step = trained()
    torch.cuda.empty_cache()
    Meter().call("occupy", 0, ctypes.c_size_t(600 * MIB))
    step()


def threads():
    class Waits(nn.Linear):
        def forward(self, x):
            with contextlib.suppress(threading.BrokenBarrierError):
                together.wait(30)
                return super().forward(x), together.wait(1)

    model, together = Waits(8, 1024).cuda().requires_grad_(False), threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: model(rows(80_000, 8)), range(4)))


def one_tensor():
    trained()
    return rows(65536)[:, 0, None] - rows(65536)[:, 0]


def nothing_known():
    kept = block(200)
    a, b, c, d = block(200), block(200), block(200), block(200)
    return kept, a, b, c, d, rows(50_000)


CASES = {
    leak: ("leak", "graph of `total`.*\nFix: Keep `.item"),
    joined: ("leak", "`predictions`"),
    leftover: ("leftover", "`checkpoint.*\nFix: Delete.*600.00 MiB"),
    copied_whole: ("leftover", "copied whole.*`table`"),
    switched_model: ("leftover", "`old`"),
    last_validation_graph: ("gradients_on", "`output`.*\nFix: .*no_grad"),
    checkpointing_skipped: ("eval_mode", "checkpointing on"),
    earlier_model: ("leftover", "`first"),
    exception: ("exception", "traceback.*\nFix: .*`except`"),
    gradients_on: ("gradients_on", "\nFix: .*no_grad"),
    first_step_in_eval_mode: ("input", r"\(65536, 512\)"),
    saliency: ("input", r"\(65536, 512\)"),
    first_batch_beside_a_data_set: ("input", "\nAlso: .*`data`"),
    limited: ("input", "\nAlso: .*may use only 204.80 MiB"),
    leak_after_probing: ("leak", "`kept`"),
    eval_mode: ("eval_mode", r"\nFix: Call `model.train\(\)`"),
    precision: ("precision", "autocast"),
    long_batch: ("input", r"\(65536, 512\).*\(22528, 512\).*\nFix: .*\(3\d\d00, 512\) would fit"),
    long_batch_beside_a_data_set: ("input", r"\(65536, 512\)"),
    training_after_generating: ("input", r"\(65536, 512\).*\nFix: Use a smaller batch"),
    weights: ("model", "weights do not fit"),
    optimizer_state: ("model", "optimizer state.*\nFix: .*8-bit"),
    second_step: ("model", "more of optimizer state"),
    another_process: ("outside", "600.00 MiB"),
    threads: ("concurrency", "4 threads.*\nFix: Let at most 3"),
    one_tensor: ("request", "16.00 GiB"),
    nothing_known: ("unknown", "\nThe card: 1000.00 MiB live"),
}


def error_of(program):
    warnings.simplefilter("ignore", lowtide.LeakWarning)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        program()
    return caught.value.args[0]


@pytest.mark.parametrize("name", [program.__name__ for program in CASES])
def test_the_first_three_lines_give_the_cause_the_line_and_the_fix(name):
    cause, words = CASES[globals()[name]]
    first, second, third, *_ = (message := error_of(globals()[name])).split("\n")
    assert first.startswith("CUDA out of memory. Tried to allocate ")
    assert re.match(rf"Cause \({cause}\): .* It failed at \S*test_out_of_memory.py:\d+", second), message
    assert re.search(words, message), message
    assert third.startswith("Fix: ") == (cause != "unknown")


@pytest.mark.gpu(mib=4096)
@pytest.mark.any_torch
def test_a_large_vocabulary_is_named_with_the_librarys_line():
    import transformers

    torch.backends.cuda.enable_cudnn_sdp(False)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128256, **sizes)).bfloat16()
        ids = torch.zeros(2, 2048, dtype=torch.long)
    model.gradient_checkpointing_enable()
    message = error_of(lambda: model(input_ids=ids, labels=ids))
    assert re.search(
        r"The logits .*\(2, 2048, 128256\).*loss_utils.py:\d+.*\nFix: Compute the loss in pieces", message
    )
    assert re.search(r"Largest tensors:\n(.*\n)*.*LlamaForCausalLM.lm_head.*modeling_llama.py:\d+", message)


@pytest.mark.gpu(options={"tagging": False})
def test_without_tagging_there_are_still_figures_and_holders():
    kept = block(600)
    assert re.search(r"`kept`(.*\n)+The card: 600", error_of(lambda: block(600)))
    assert kept.is_cuda


def test_many_caught_errors_are_not_each_looked_into():
    looks = []
    failures.listeners.append(lambda _, snapshot, why: looks.append(snapshot.is_close_look))
    kept = [block(0.02) for _ in range(30_000)]
    for _ in range(40):
        error_of(lambda: block(600))
    assert looks[0] and sum(looks) < 10 < len(kept)


def test_a_fault_in_explaining_leaves_the_error_whole(monkeypatch):
    monkeypatch.setattr(failures.explanation, "of", lambda _: 1 / 0)
    assert "could not explain this (ZeroDivisionError" in error_of(lambda: block(2000))


def test_dead_cycles_are_collected_with_one_warning():
    class Sample:
        def __init__(self, features):
            self.features, self.itself = features, self

    gc.disable()
    model = nn.ReLU()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(100):
            Sample(model(block(100)))
    (message,) = (str(each.message) for each in caught)
    assert "dead reference cycles through `Sample` objects" in message
    assert torch.cuda.memory_stats()["num_ooms"] == 0
    assert not gc.isenabled()


def test_float32_copies_that_an_optimizer_updates_are_told_from_the_weights():
    model = deep(2048, 12).half()
    copies = [each.detach().float().requires_grad_() for each in model.parameters()]
    optimizer = torch.optim.SGD(copies)
    message = error_of(lambda: model(rows(40_000, 2048).half()))
    assert re.search(r"Live: 96.05 MiB parameters, .* 192.09 MiB float32 copies of 16-bit weights", message)
    assert optimizer


def test_a_list_that_stopped_growing_is_no_leak_of_the_helper_that_made_it():
    def made(mib):
        return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")

    kept, model = [made(2) for _ in range(450)], deep(depth=1).requires_grad_(False)
    for _ in range(3):
        model(rows(8))
    message = error_of(lambda: made(200))
    assert "Cause (leftover)" in message and "`kept`" in message and kept


def test_the_error_that_ends_a_probe_is_explained_like_the_first():
    _, step = trained()
    kept = [block(0.04) for _ in range(15_000)]
    messages = [error_of(step) for _ in range(12)]
    assert "`kept`" in messages[0] and "Cause (unknown)" not in messages[-1] and kept


@pytest.mark.any_torch
def test_a_notebooks_line_is_named_by_its_cell():
    from IPython import InteractiveShell

    shell = InteractiveShell.instance()
    shell.run_cell("import torch", store_history=True)
    result = shell.run_cell("size = 1 << 31\ntorch.empty(size, device='cuda')", store_history=True)
    assert "It failed at Cell In[2], line 2." in str(result.error_in_exec)


@pytest.mark.parametrize(
    "kind", ["method", "generator", "finalize", "untracked part", "old part", "packed", "context"]
)
def test_finalisers_are_left_to_the_programs_own_collector(kind):
    """One may want a lock that the failing thread holds, or work only on the thread that made its object."""

    class Cycle:
        def __init__(self, mib):
            self.itself, self.tensor = self, block(mib)

    class WithMethod:
        def __del__(self):
            note()

    class Leasing(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.lease = WithMethod()
            return x * 2

    def suspended():
        try:
            yield
        finally:
            note()

    def note():
        threads.append(threading.get_ident())

    threads, old = [], [[WithMethod()]] if kind == "old part" else []
    newer = [[] for _ in range(420_000 * len(old))]
    gc.collect()
    cycle = Cycle(100)
    if kind == "finalize":
        weakref.finalize(cycle, note)
    elif kind == "untracked part":
        cycle.part = numpy.zeros(1)
        weakref.finalize(cycle.part, note)
    elif kind == "packed":
        with torch.autograd.graph.saved_tensors_hooks(lambda _: WithMethod(), print):
            cycle.part = torch.ones(1, requires_grad=True).exp().sum()
    elif kind == "context":
        cycle.part = Leasing.apply(torch.ones(1, requires_grad=True)).sum()
    elif kind == "generator":
        cycle.part = suspended()
        next(cycle.part)
    else:
        cycle.part = old.pop() if newer else WithMethod()
    Cycle(500)
    del cycle
    kept = block(600)  # Only the plain cycle has to go for this.
    error_of(lambda: block(600))
    gc.collect()
    assert threads == [threading.get_ident()] and kept.is_cuda


def test_a_dead_cycle_that_has_a_finaliser_is_named():
    class Lease:
        def __del__(self):
            pass

    lease = Lease()
    lease.itself, lease.tensor = lease, block(600)
    gc.disable()
    del lease
    assert re.search(r"Cause \(leftover\).*cycles through `Lease`", error_of(lambda: block(600)))


def test_old_cycles_are_collected_with_no_full_collection():
    cycle, generations = [block(600)], []
    cycle.append(cycle)
    gc.collect()
    gc.disable()
    del cycle
    gc.callbacks.append(lambda _, info: generations.append(info["generation"]))
    assert block(600).is_cuda and set(generations) == {0}


def test_an_error_reads_no_property_of_an_optimizer():
    class Guarded(torch.optim.SGD):
        def __getattribute__(self, name):
            threads.add(threading.get_ident() if name in ("param_groups", "state") else None)
            return super().__getattribute__(name)

    model, threads = deep(), set()
    optimizer = Guarded(model.parameters())
    model(rows(8)).sum().backward()
    optimizer.step()
    assert "Cause (input)" in error_of(lambda: model(rows(65536)))
    assert threads <= {threading.get_ident(), None}


def test_less_state_is_not_offered_where_one_weight_is_the_model():
    model = nn.Linear(8192, 10240, device="cuda")
    optimizer = torch.optim.Adam(model.parameters())
    model(rows(1, 8192)).sum().backward()
    message = error_of(optimizer.step)
    assert "Cause (model)" in message and "Adafactor" not in message


def test_an_adam_of_the_users_own_need_not_have_every_setting_of_pytorchs():
    class OwnAdam(torch.optim.Optimizer):
        def step(self):
            pass

    model = deep()
    optimizer = OwnAdam(model.parameters(), {"fused": False})
    assert "Cause (input)" in error_of(lambda: model(rows(65536))) and optimizer
