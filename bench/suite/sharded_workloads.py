"""One rank of an FSDP2 job, where several streams allocate. A fake process group plays the others."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed

from suite.workloads import causal_loss, long_tail

_LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
_LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}


@dataclass(frozen=True)
class ShardedLlama:
    widths: dict[str, int]
    layers: int
    ranks: int
    tokens: int
    median_tokens: int | None = None  # if given, lengths have a long tail that ends at `tokens`
    recomputes: bool = True
    batches: int = 1  # in a step; only the last one's backward pass reduces the gradients
    steps: int = 60

    def __call__(self, rng: random.Random) -> Iterator[None]:
        model = self._sharded_model()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        while True:
            for batch in range(1, self.batches + 1):
                model.set_requires_gradient_sync(batch == self.batches)
                length = (
                    long_tail(rng, self.median_tokens, self.tokens) if self.median_tokens else self.tokens
                )
                causal_loss(model, 1, length).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield

    def _sharded_model(self) -> Any:
        """Its class is made by FSDP."""
        import transformers
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
        from torch.testing._internal.distributed.fake_pg import FakeStore

        distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=self.ranks)
        config = transformers.AutoConfig.for_model(
            "llama",
            **self.widths,
            num_hidden_layers=self.layers,
            num_key_value_heads=8,
            vocab_size=128256,
            max_position_embeddings=self.tokens,
        )
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
        if self.recomputes:
            model.gradient_checkpointing_enable()
        for module in (*model.model.layers, model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        return model.to_empty(device="cuda").train()


SHARDED = {
    "fsdp_fixed": ShardedLlama(_LLAMA_8B, layers=8, ranks=16, tokens=4096),
    "fsdp_varied": ShardedLlama(
        _LLAMA_8B, layers=8, ranks=4, tokens=8192, median_tokens=2000, recomputes=False
    ),
    "fsdp_accumulating": ShardedLlama(_LLAMA_8B, layers=4, ranks=8, tokens=2048, recomputes=False, batches=3),
    # The whole model, whose steps take the host ten times as long.
    "fsdp_70b": ShardedLlama(_LLAMA_70B, layers=80, ranks=32, tokens=8192, steps=6),
}
