"""Child process: trains under one allocator and prints a sample after each step."""

import itertools
import sys
import time
from collections.abc import Iterator

import torch

import lowtide
from lowtide._demo import model, task
from lowtide._demo.contenders import LOWTIDE
from lowtide._demo.runs import Sample
from lowtide._install import clean_exit


def _train(batch: int) -> Iterator[Sample]:
    torch.manual_seed(0)
    network = model.language_model()
    optimizer = torch.optim.AdamW(network.parameters())
    for length in task.lengths():
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        optimizer.zero_grad()
        ids = model.text(batch, length)
        loss = model.next_word_loss(network(ids), ids)
        torch.autograd.backward(loss)
        optimizer.step()
        value = loss.item()  # waits for the card, so the time covers the whole step
        seconds = time.perf_counter() - start
        stats = torch.cuda.memory_stats()
        yield Sample(stats["requested_bytes.all.peak"], stats["reserved_bytes.all.peak"], seconds, value)


def _main(contender: str, steps: str, batch: str) -> None:
    clean_exit.start()  # PyTorch's own allocators need it too.
    if contender == LOWTIDE.name:
        lowtide.install()
    for sample in itertools.islice(_train(int(batch)), int(steps)):
        print(sample.to_line(), flush=True)


if __name__ == "__main__":
    try:
        _main(*sys.argv[1:])
    except RuntimeError as error:  # out of memory, or Lowtide cannot be installed: the message says it all
        sys.exit(str(error))
