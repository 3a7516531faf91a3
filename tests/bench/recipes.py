"""Draws bytes per parameter against gradient error and loss, for every recipe and for PyTorch's two ways.

The error is that of SmolLM2-135M, which this downloads, as a mean over four passages of the text. The loss is that of
`widegrad study`, whose model PyTorch trains too: from the same weights, on windows of the same text in another order.
"""

import argparse
import json
import math
import os
import struct
import subprocess
import tempfile
from pathlib import Path
from statistics import mean

import torch
import transformers
from huggingface_hub import snapshot_download

MODEL, PASSAGES, ROWS, LENGTH = "HuggingFaceTB/SmolLM2-135M", 4, 4, 256
STEPS, BATCH, WINDOW, LR = 1500, 16, 64, 1e-4
AUTOCAST, PURE = "PyTorch autocast", "PyTorch bf16"
# Autocast keeps fp32 weights, gradients and moments. Its passing bf16 copies are left out.
TORCH_BYTES = {AUTOCAST: 16, PURE: 8}
# Masters and moments take no part in a gradient.
SAME_GRADIENT = dict.fromkeys(["bf16-split", "bf16-nomaster", "bf16-stochastic", "bf16-lean"], "bf16-master")
SAME_GRADIENT |= dict.fromkeys(["bf16-kahan", "bf16-pure"], "bf16-grads")


def widegrad(*arguments):
    binary = Path(os.environ["WIDEGRAD_BUILD"]) / "bin" / "widegrad"
    command = [str(word) for word in (binary, *arguments, "--device", "cpu", "--json")]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def torch_model(folder, way):
    dtype = torch.bfloat16 if way == PURE else torch.float32
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def torch_loss(model, way, rows):
    with torch.autocast("cpu", torch.bfloat16, enabled=way == AUTOCAST):
        logits = model(rows[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), rows[:, 1:].flatten())


def gradient_errors(text, recipes, scratch):
    """Each one's relative distance from fp32's gradient, for each passage."""
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    models = {way: torch_model(folder, way) for way in (None, AUTOCAST, PURE)}
    errors = {name: [] for name in (*recipes, AUTOCAST, PURE)}
    for start in range(0, len(text) - len(text) % PASSAGES, len(text) // PASSAGES):
        # With its tenth held out, the file is one batch.
        ids = tokenizer.encode(text[start : start + 6 * ROWS * LENGTH])[: ROWS * LENGTH * 8 // 7]
        rows, path = torch.tensor(ids).unfold(0, LENGTH + 1, LENGTH), scratch / "tokens.bin"
        path.write_bytes(struct.pack(f"<256i{len(ids)}H", 20240520, 1, len(ids), *[0] * 253, *ids))
        audit = ["audit", "--model", folder, "--data", path, "--seq-len", LENGTH, "--batch", ROWS, "--precision"]
        audits = {name: widegrad(*audit, name) for name in {SAME_GRADIENT.get(r, r) for r in recipes}}
        measured = {name: each["error"] for name, each in audits.items()}
        gradients = {}
        for way, model in models.items():
            model.zero_grad()
            loss = torch_loss(model, way, rows)
            assert way or all(abs(each["fp32_loss"] - loss.item()) < 1e-4 for each in audits.values()), "other tokens"
            loss.backward()
            gradients[way] = torch.cat([p.grad.flatten().double() for p in model.parameters()])
            measured[way] = ((gradients[way] - gradients[None]).norm() / gradients[None].norm()).item()
        for name, each in errors.items():
            each.append(measured[SAME_GRADIENT.get(name, name)])
    return errors


def torch_validation_loss(folder, way, data):
    model, ids = torch_model(folder, way).train(), torch.tensor(list(data))
    train, held_out = (part.unfold(0, WINDOW + 1, WINDOW) for part in ids.tensor_split([len(ids) - len(ids) // 10]))
    groups = [{"params": [p for p in model.parameters() if (p.dim() > 1) == decays], "weight_decay": 0.1 * decays}
              for decays in (True, False)]
    optimizer, warmup = torch.optim.AdamW(groups, betas=(0.9, 0.95)), STEPS // 30
    shuffle = torch.Generator().manual_seed(0)
    order = torch.cat([torch.randperm(len(train), generator=shuffle) for _ in range(STEPS * BATCH // len(train) + 1)])
    for step, rows in zip(range(1, STEPS + 1), order.split(BATCH), strict=False):
        decay = 0.55 + 0.45 * math.cos(math.pi * (step - warmup) / (STEPS - warmup))
        for group in optimizer.param_groups:
            group["lr"] = LR * (step / warmup if step <= warmup else decay)
        torch_loss(model, way, train[rows]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return torch_loss(model, way, held_out).item()


def measure(data, scratch):
    """Each one's bytes, gradient error and loss."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=256, n_positions=WINDOW, n_embd=64, n_layer=2, n_head=4, attn_pdrop=0.0,
                                     embd_pdrop=0.0, resid_pdrop=0.0, activation_function="gelu_pytorch_tanh",
                                     bos_token_id=None, eos_token_id=None)
    transformers.GPT2LMHeadModel(config).save_pretrained(scratch / "tiny")
    study = widegrad("study", "--model", scratch / "tiny", "--data", data, "--out", scratch / "study", "--steps", STEPS,
                     "--batch", BATCH, "--seq-len", WINDOW, "--lr", LR, "--depth", 1)["recipes"]
    errors = gradient_errors(data.read_text(), list(study), scratch)
    rows = {name: (each["bytes_per_parameter"], mean(errors[name]), each["val_loss"]) for name, each in study.items()}
    for way, size in TORCH_BYTES.items():
        rows[way] = (size, mean(errors[way]), torch_validation_loss(scratch / "tiny", way, data.read_bytes()))
    return rows


def draw(rows, path):
    from matplotlib import figure, rcParams

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif", "font.size": 10})
    names = sorted(rows, key=lambda name: (rows[name][0], name in TORCH_BYTES))
    colours = ["#d9822b" if name in TORCH_BYTES else "#1864ab" for name in names]
    page = figure.Figure(figsize=(9, 4.6), layout="constrained")
    titles = {"Bytes per parameter": "{:.3g}", "Gradient error, SmolLM2-135M": "{:.3f}", "Loss, tiny": "{:.3f}"}
    for column, (axes, (title, form)) in enumerate(zip(page.subplots(1, 3, sharey=True), titles.items(), strict=True)):
        axes.bar_label(axes.barh(names, [rows[name][column] for name in names], color=colours), fmt=form, padding=3)
        axes.set(title=title, xticks=[], xmargin=0.25)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(length=0)
    page.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a text file of about a megabyte")
    parser.add_argument("--out", type=Path, default=Path("build/recipes.svg"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="widegrad-bench-") as scratch:
        rows = measure(args.data, Path(scratch))
    for name, (size, error, loss) in rows.items():
        print(f"{name:20}{size:8.3f}{error:10.5f}{loss:10.4f}")
    draw(rows, args.out)


if __name__ == "__main__":
    main()
