"""A Llama or Qwen2 for torch_gpt.py, with its projections packed as a tuned trainer has them."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1).type_as(x)


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, heads: int, kv_heads: int, mlp_width: int, qkv_bias: bool) -> None:
        super().__init__()
        self.heads, self.head_dim = (heads, kv_heads, kv_heads), width // heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.qkv = nn.Linear(width, sum(self.heads) * self.head_dim, qkv_bias)
        self.out = nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 2 * mlp_width, False), nn.Linear(mlp_width, width, False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        packed = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.head_dim))
        q, k, v = packed.transpose(1, 2).split(self.heads, dim=1)
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, value = self.up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * value)


class Llama(nn.Module):  # type: ignore[misc]
    def __init__(
        self, vocab: int, length: int, layers: int, width: int, heads: int, kv_heads: int, mlp: int, qkv_bias: bool
    ) -> None:
        super().__init__()
        self.tokens, self.norm = nn.Embedding(vocab, width), nn.RMSNorm(width, 1e-6)
        self.blocks = nn.ModuleList(Block(width, heads, kv_heads, mlp, qkv_bias) for _ in range(layers))
        self.head = self.tokens.weight
        pairs = width // heads // 2
        angles = torch.outer(torch.arange(length), 1e6 ** (-torch.arange(pairs) / pairs))
        self.cos, self.sin = angles.cos(), angles.sin()
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)

    def compiled(self) -> "Llama":
        """Compiles one block and the head, which takes seconds where the whole model takes minutes."""
        for block in self.blocks:
            block.compile()
        self.loss = torch.compile(self.loss)  # type: ignore[method-assign]
        return self

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(self.norm(x), self.head).flatten(0, 1), targets.flatten())

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.tokens(tokens)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return self.loss(x, targets)
