"""A small job that pages, for the tests of paging's rules."""

import torch
from torch import nn

import lowtide
from host_kernels import Place
from paging import digest, is_parked, is_short, occupy
from tensors import MIB, block

CARD, FREE = 256, 64  # MiB. A neighbour holds the rest.
LENGTH = 2 * MIB // 4


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(values())

    def forward(self, x):
        return (x * self.weight).tanh()


def values():
    return (torch.rand(LENGTH) + 1).cuda()


class Job:
    """Each layer has 2 MiB of weights, of gradients and of activations."""

    def __init__(self, layer=Layer, wrap=lambda model: model, depth=12):
        occupy(CARD - FREE)
        self.layers = nn.Sequential(*(layer() for _ in range(depth)))
        self.model, self.input = wrap(self.layers), values()
        self.weight = self.layers[depth // 2].weight

    def step(self):
        self.model.zero_grad()
        loss = self.model(self.input).sum()
        loss.backward()
        self.update()
        return digest(loss)

    def update(self):
        with torch.no_grad():
            for each in self.model.parameters():
                each.sub_(each.grad, alpha=0.01)

    def score(self):
        with torch.no_grad():
            return digest(self.model(self.input))

    def weights(self):
        return digest(*self.layers.parameters())

    def park(self):
        """Until the next pass, the pager then watches, and `weight` is in host memory."""
        self.score()
        squeeze()
        assert is_parked(self.weight) == is_short()

    def assert_goes_home(self):
        occupy(0)
        self.step(), self.step()
        assert lowtide.metrics()["spilled"] == 0
        spills = lowtide.metrics()["spills"]
        self.step()
        assert lowtide.metrics()["spills"] == spills


class JobWithMomentum(Job):
    def __init__(self, **keywords):
        super().__init__(**keywords)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9, foreach=False)

    def update(self):
        self.optimizer.step()


def warm_up(job):
    """With room, until the pager no longer watches."""
    occupy(0)
    for _ in range(4):
        job.step()


def squeeze():
    """Drives out all that may leave, and poisons the memory that it gave up."""
    return len([block(8).fill_(0xFF) for _ in range(FREE // 8)])


def pass_time():
    """After this an address is no longer taken to be on its way to a kernel."""
    for _ in range(20):
        torch.empty(1, device="cuda").zero_()


def product(target, first, second):
    torch.mul(first, second, out=target)


def call_from(module, function, *arguments):
    """The pager goes by whose code asks for an address."""
    return eval("function(*arguments)", {"__name__": module, "function": function, "arguments": arguments})


def tritons_way(tensor):
    return Place.of(tensor, call_from("triton.runtime.jit", tensor.data_ptr))


def inductors_buffer():
    """A tensor that no operator has made."""
    return torch._C._dynamo.guards._empty_strided_cuda((LENGTH,), (1,), torch.float32)
