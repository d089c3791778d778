"""Growing sizes in private pools: the memory that they take, and the bits of their results."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from gpu_check.probes import session
from gpu_check.probes.churn import churn
from gpu_check.probes.determinism import digest

_WIDTH = 1024
_ROWS = range(4096, 65537, 4096)  # up to 2 GiB live, and 17 GiB if no memory is reused


def grow(contender: str) -> Iterator[tuple[str, object]]:
    session.start(contender, headroom="0")
    session.make_deterministic()
    for name, run in (("MemPool", _in_a_mem_pool), ("graphs", _in_graphs)):
        session.start_afresh()
        network = nn.Sequential(nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH))
        inputs = torch.randn(_ROWS[-1], _WIDTH, device="cuda")
        before = session.lowtide_counts(contender)
        with torch.no_grad():
            result = run(network.cuda(), inputs)
        del network, inputs
        yield name, result | session.counts_since(before, contender)


def _in_a_mem_pool(network: nn.Module, inputs: Tensor) -> dict[str, object]:
    network(inputs[:8])  # cuBLAS's workspace would keep the pool alive.
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        sums = [network(inputs[:rows]).sum(0) for rows in _ROWS]
    peaks = _peaks()
    churn()
    result = peaks | _bits(sums)
    sums.clear()  # A pool must outlive its tensors.
    return result


def _in_graphs(network: nn.Module, inputs: Tensor) -> dict[str, object]:
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        network(inputs[:8])  # cuBLAS cannot start inside a capture.
    graphs, output = [], torch.empty(_WIDTH, device="cuda")
    for rows in _ROWS:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool=pool, stream=stream):
            output.copy_(network(inputs[:rows]).sum(0))
    peaks, sums = _peaks(), []
    for graph in (*graphs, *reversed(graphs)):  # The first graphs were captured before the pool grew.
        graph.replay()
        sums.append(output.clone())
        churn()
    return peaks | _bits(sums)


def _peaks() -> dict[str, object]:
    return {
        "peak_live_bytes": torch.cuda.max_memory_allocated(),
        "peak_reserved_bytes": torch.cuda.max_memory_reserved(),
    }


def _bits(results: list[Tensor]) -> dict[str, object]:
    on_host = torch.stack(results).cpu()
    return {"bits": digest([on_host]), "plausible": bool(on_host.isfinite().all() and on_host.any(1).all())}
