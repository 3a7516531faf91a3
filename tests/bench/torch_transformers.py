"""Trains a model of transformers for a few steps, and prints its speed as JSON.

compare.py runs this. With a --rank above 0, it trains a PEFT adapter on all projections. It uses
scaled_dot_product_attention and fused AdamW.
"""

import argparse
import json
import time
from pathlib import Path

import peft
import torch
import transformers

MODES = ("fp32", "bf16", "autocast", "compile", "compile-bf16")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("rank", "batch", "length", "untimed", "timed", "threads"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--device", choices=("cpu", "cuda"), required=True)
    parser.add_argument("--mode", choices=MODES, required=True)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    autocast = args.mode == "autocast" or (args.mode == "compile" and args.device == "cuda")
    dtype = torch.bfloat16 if args.mode.endswith("bf16") or (autocast and args.rank > 0) else torch.float32
    if any(Path(args.model).glob("*.safetensors")):
        base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    else:
        shape = transformers.AutoConfig.from_pretrained(args.model)
        with torch.device(args.device):
            base = transformers.AutoModelForCausalLM.from_config(shape, dtype=dtype)
    config = peft.LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear", task_type="CAUSAL_LM")
    model = (peft.get_peft_model(base, config) if args.rank > 0 else base).to(args.device).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    compiles, large = args.mode.startswith("compile"), args.device == "cuda" or args.rank == 0
    forward = torch.compile(model) if compiles and not large else model
    if compiles and large:
        # One block at a time takes seconds, where a large model as a whole takes minutes.
        for block in base.model.layers:
            block.compile()

    ends = [time.perf_counter()]
    for ids in torch.randint(97, 123, (args.untimed + args.timed, args.batch, args.length), device=args.device):
        with torch.autocast(args.device, torch.bfloat16, enabled=autocast):
            loss = forward(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        assert loss.isfinite().item()  # Also waits for the device.
        ends.append(time.perf_counter())
    speed = args.timed * args.batch * args.length / (ends[-1] - ends[args.untimed])
    version = f"{torch.__version__} with transformers {transformers.__version__} and PEFT {peft.__version__}"
    print(json.dumps({"tokens_per_s": speed, "version": version}))


if __name__ == "__main__":
    main()
