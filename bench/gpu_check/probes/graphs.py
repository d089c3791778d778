"""Training through CUDA graphs while chunks move, reduced to bit patterns that two processes can compare."""

import os
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch._inductor import config as inductor_config

from gpu_check.probes import session
from gpu_check.probes.churn import churn
from gpu_check.probes.determinism import digest
from lowtide._native import simulator

_ROWS, _WIDTH = 4096, 1024
_WARM_UP_STEPS = 3

Step = Callable[[Tensor], Tensor]


def train(contender: str, method: str, steps: int) -> Iterator[tuple[str, object]]:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # required for a deterministic cuBLAS
    session.start(contender, headroom="0")
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, _WIDTH)).cuda()
    step = {"captured": _captured, "compiled": _compiled}[method](network)
    for _ in range(_WARM_UP_STEPS):
        step(_batch())

    replays = _record_replays()
    before = session.lowtide_counts(contender)
    losses = []
    for _ in range(steps):
        losses.append(step(_batch()).clone())
        churn()
    on_host = torch.stack(losses).cpu()
    yield from session.counts_since(before, contender).items()
    yield "replays", len(replays)
    yield "learned", bool(on_host.isfinite().all() and on_host[-1] < on_host[0])
    yield "weights", digest(network.parameters())
    yield "losses", digest([on_host])


def _batch() -> Tensor:
    return torch.randn(_ROWS, _WIDTH, device="cuda")


def _descend(network: nn.Module, forward: Step, batch: Tensor) -> Tensor:
    loss = nn.functional.mse_loss(forward(batch), batch)
    gradients = torch.autograd.grad(loss, list(network.parameters()))
    with torch.no_grad():
        for parameter, gradient in zip(network.parameters(), gradients, strict=True):
            parameter.sub_(gradient)
    return loss.detach()


def _captured(network: nn.Module) -> Step:
    """The whole step is one graph."""
    graph, stream, static = torch.cuda.CUDAGraph(), torch.cuda.Stream(), _batch()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        _descend(network, network, static)  # cuBLAS cannot start inside a capture
    with torch.cuda.graph(graph, stream=stream):
        loss = _descend(network, network, static)

    def step(batch: Tensor) -> Tensor:
        static.copy_(batch)
        graph.replay()
        return loss

    return step


def _compiled(network: nn.Module) -> Step:
    if simulator.active():
        compiled = torch.compile(network, backend="cudagraphs")  # the same graph trees, without Triton
    else:
        inductor_config.compile_threads = 1  # Workers take longer to start than these few kernels.
        compiled = torch.compile(network, mode="reduce-overhead")

    def step(batch: Tensor) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return _descend(network, compiled, batch)

    return step


def _record_replays() -> list[int]:
    """torch.compile falls back to plain launches without an error, which would pass every comparison."""
    replays: list[int] = []
    replay = torch.cuda.CUDAGraph.replay

    def recorded(graph: torch.cuda.CUDAGraph) -> None:
        replays.append(id(graph))
        replay(graph)

    torch.cuda.CUDAGraph.replay = recorded  # type: ignore[method-assign, assignment]
    return replays
