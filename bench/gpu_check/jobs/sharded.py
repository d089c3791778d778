"""All of a Llama's weights under FSDP2, with one rank and mixed precision."""

import os
import random

import torch
from torch import distributed
from torch._C._distributed_c10d import HashStore
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from gpu_check.jobs import llama, progress

_BATCH = 2


def main() -> None:
    options, rng, log = progress.arguments(), random.Random(0), progress.Progress()
    os.environ["NCCL_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(0)
    distributed.init_process_group("nccl", store=HashStore(), rank=0, world_size=1)
    mesh = distributed.device_mesh.init_device_mesh("cuda", (1,))
    model = llama.model(torch.float32, tiny=options.tiny)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    with progress.preferring_cudnn():
        for _ in range(options.steps):
            length = llama.PADDING * rng.randint(1, llama.LONGEST // llama.PADDING)
            ids = torch.stack([llama.text(rng, length) for _ in range(_BATCH)]).cuda()
            loss = model(input_ids=ids, labels=ids).loss
            log.add(loss)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    log.save(options.facts)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
