"""Trains GPT-2 or a Llama in PyTorch for a few steps, as a careful user would, and prints its speed as JSON.

compare.py runs this. It uses the fastest stock parts: scaled_dot_product_attention and fused AdamW, and on a GPU
bf16 autocast and a vocabulary padded to a multiple of 64. On a CPU, the mode says whether to use autocast.
"""

import argparse
import json
import time

import torch
from torch import nn
from torch.nn import functional as F
from torch_llama import Llama


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        parts = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x)), approximate="tanh"))


class Gpt(nn.Module):
    def __init__(self, vocab, context, layers, width, heads):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens, targets):
        x = self.norm(self.blocks(self.tokens(tokens) + self.positions.weight[: tokens.size(1)]))
        return F.cross_entropy(F.linear(x, self.tokens.weight).flatten(0, 1), targets.flatten())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("vocab", "context", "layers", "width", "heads", "batch", "length", "untimed", "timed", "threads"):
        parser.add_argument(f"--{name}", type=int, required=True)
    for name in ("micro-batch", "kv-heads", "mlp-width", "qkv-bias", "untied", "muon", "offload-by"):
        parser.add_argument(f"--{name}", type=int, default=0)
    parser.add_argument("--device", choices=("cpu", "cuda"), required=True)
    parser.add_argument("--mode", choices=("eager", "compile", "autocast", "compile-autocast"), required=True)
    args = parser.parse_args()

    gpu = args.device == "cuda"
    torch.set_num_threads(args.threads)
    torch.set_default_device(args.device)
    vocab = -(-args.vocab // 64) * 64 if gpu else args.vocab
    if args.kv_heads:
        sizes = (args.layers, args.width, args.heads, args.kv_heads, args.mlp_width)
        model = Llama(vocab, args.length, *sizes, bool(args.qkv_bias))
        if args.untied:
            model.head = nn.Parameter(model.head.detach().clone())
    else:
        model = Gpt(vocab, args.context, args.layers, args.width, args.heads)
    if args.offload_by:
        # With 8 bytes per parameter it fits on the card, which is faster than any way to offload.
        model.bfloat16()
    matrices = [p for p in model.blocks.parameters() if p.dim() == 2 and args.muon]
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2 and p not in set(matrices)], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizers = [torch.optim.AdamW(groups, lr=1e-4, betas=(0.9, 0.95), fused=True)]
    if matrices:
        optimizers.append(torch.optim.Muon(matrices, lr=1e-4, adjust_lr_fn="match_rms_adamw"))
    windows = torch.randint(97, 123, (args.untimed + args.timed, args.batch, args.length + 1))
    torch.set_default_device(None)  # It intercepts every call.
    loss_of = model if "compile" not in args.mode else model.compiled() if args.kv_heads else torch.compile(model)
    micro_batch = min(args.micro_batch or args.batch, args.batch)

    def train(batches):
        for batch in batches:
            for part in batch.split(micro_batch):
                with torch.autocast(args.device, torch.bfloat16, enabled=gpu or "autocast" in args.mode):
                    loss = loss_of(part[:, :-1].contiguous(), part[:, 1:].contiguous())
                (loss * (len(part) / len(batch))).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert loss.isfinite().item()  # Also waits for the device.

    train(windows[: args.untimed, : 2 * micro_batch])
    start = time.perf_counter()
    train(windows[args.untimed :])
    seconds = time.perf_counter() - start
    result = {"tokens_per_s": args.timed * args.batch * args.length / seconds, "version": torch.__version__}
    print(json.dumps(result))


if __name__ == "__main__":
    main()
