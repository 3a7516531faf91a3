"""Times the delta rule and a layer of experts on the CPU, forward and backward, beside transformers' PyTorch forms.

Each time is the fastest of three passes after a first. The contenders take turns, and each ratio is the median over
the rounds of the ratio to transformers' fastest mode in that round.
"""

import argparse
import os
import statistics
import subprocess
import time
from pathlib import Path

import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

HEADS, HEAD_DIM, WIDTH, HIDDEN, TOKENS = 16, 128, 512, 512, 8192
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# Without instructions for bf16, one of PyTorch's passes in it takes half a minute.
THEIR_DTYPES = ["fp32", "bf16"] if torch.ops.mkldnn._is_mkldnn_bf16_supported() else ["fp32"]
BINARY = Path(os.environ.get("WIDEGRAD_BUILD", Path(__file__).resolve().parents[2] / "build")) / "bin" / "layers-bench"


def ours(*arguments):
    """Seconds, and the peak in MiB."""
    seconds, peak = subprocess.run([BINARY, *map(str, arguments)], check=True, capture_output=True).stdout.split()
    return float(seconds), int(peak) / 2**20


def fastest(forward, leaves):
    times, upstream = [], None
    for _ in range(4):
        for leaf in leaves:
            leaf.grad = None
        start = time.perf_counter()
        result = forward()
        upstream = torch.randn_like(result) if upstream is None else upstream
        result.backward(upstream)
        times.append(time.perf_counter() - start)
    return min(times[1:])


def their_delta(dtype, tokens):
    vectors = [(torch.randn(1, tokens, HEADS, HEAD_DIM) * scale).to(dtype) for scale in (1, HEAD_DIM**-0.5, 1)]
    gates = [torch.randn(1, tokens, HEADS).sigmoid() * scale for scale in (-0.1, 1)]
    leaves = [x.requires_grad_() for x in vectors + gates]
    return fastest(lambda: torch_chunk_gated_delta_rule(*leaves)[0], leaves)


def their_experts(dtype, experts, implementation):
    config = Qwen3MoeConfig(hidden_size=WIDTH, moe_intermediate_size=HIDDEN, num_experts=experts, num_experts_per_tok=2,
                            norm_topk_prob=True, experts_implementation=implementation)
    layer = Qwen3MoeSparseMoeBlock(config).to(dtype)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    x = torch.randn(1, TOKENS, WIDTH, dtype=dtype, requires_grad=True)
    return fastest(lambda: layer(x), [x, *layer.parameters()])


def medians(rounds):
    return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}


def ratio(rounds, above, below):
    """Of the least of some times to another."""
    return statistics.median(min(each[name] for name in above) / each[below] for each in rounds)


def compare_delta(repeats):
    print(f"The delta rule, with {HEADS} heads of {HEAD_DIM}, at 2,048 tokens")
    rounds = [{**{dtype: ours("delta", dtype, 2048, HEADS, HEAD_DIM)[0] for dtype in DTYPES},
               **{f"transformers {dtype}": their_delta(DTYPES[dtype], 2048) for dtype in THEIR_DTYPES}}
              for _ in range(repeats)]
    peers = rounds[0].keys() - DTYPES.keys()
    for name, seconds in medians(rounds).items():
        print(f"  {name}: {1e3 * seconds:.0f} ms, speed ratio {ratio(rounds, peers, name):.2f}")
    for tokens in (2048, 4096, 8192, 16384):
        seconds, peak = ours("delta", "fp32", tokens, HEADS, HEAD_DIM)
        print(f"  a token of {tokens:,} in fp32: {1e6 * seconds / tokens:.1f} µs and {1024 * peak / tokens:.1f} KiB")


def compare_experts(repeats):
    print(f"Top-2 experts of width {WIDTH} and hidden width {HIDDEN}, at {TOKENS:,} tokens")
    rounds = []
    for _ in range(repeats):
        rounds.append({(dtype, count): ours("experts", dtype, TOKENS, count, WIDTH, HIDDEN)[0]
                       for dtype in DTYPES for count in (8, 64)})
        rounds[-1] |= {(f"transformers {dtype} {kind}", count): their_experts(DTYPES[dtype], count, kind)
                       for dtype in THEIR_DTYPES for kind in ("eager", "grouped_mm") for count in (8, 64)}
    for (name, count), seconds in medians(rounds).items():
        peers = [(other, n) for other, n in rounds[0] if n == count and other not in DTYPES]
        print(f"  {name}, {count} experts: {1e3 * seconds:.0f} ms, "
              f"speed ratio {ratio(rounds, peers, (name, count)):.2f}, "
              f"{ratio(rounds, [(name, count)], (name, 8)):.2f} times as long as 8")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["delta", "experts"])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for name, compare in (("delta", compare_delta), ("experts", compare_experts)):
        if options.only in (None, name):
            compare(options.repeats)


if __name__ == "__main__":
    main()
