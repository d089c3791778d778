"""A causal transformer, and made-up text that it can learn."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_WORDS = 17_794
_HEAD_WIDTH = 64


class _Layer(nn.Module):
    """It calls scaled_dot_product_attention itself, so that a probe can choose the kernel."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Unflatten(-1, (3, -1, _HEAD_WIDTH))
        )
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.heads(x).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


def model(width: int, layers: int) -> nn.Sequential:
    with torch.device("cuda"):
        embedding, body = nn.Embedding(_WORDS, width), [_Layer(width) for _ in range(layers)]
        return nn.Sequential(embedding, *body, nn.LayerNorm(width), nn.Linear(width, _WORDS))


def text(batch: int, length: int) -> Tensor:
    """Consecutive word ids, made on the card so that the host never waits."""
    return (torch.randint(_WORDS, (batch, 1), device="cuda") + torch.arange(length, device="cuda")) % _WORDS


def loss(logits: Tensor, ids: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), (ids.flatten() + 1) % _WORDS)
