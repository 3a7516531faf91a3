"""Muon beside torch.optim.Muon, and the trials of ZeRO that take too long for ./dev test."""

import json
import os
import random
import signal
import subprocess
import time

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

STEPS, BATCH, SEQ_LEN, LR = 10, 4, 32, 3e-3
TEXT = b"The keeper climbed the stairs at dusk, lit the lamp, and wrote the weather in his book. " * 40
CPU = ["--device", "cpu", "--threads", 1]


def llama(folder, weights=False, **sizes):
    config = transformers.LlamaConfig(**({
        "vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": SEQ_LEN,
        "tie_word_embeddings": False} | sizes))
    torch.manual_seed(0)
    (transformers.AutoModelForCausalLM.from_config(config) if weights else config).save_pretrained(folder)
    return folder


def metrics(run):
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [{key: value for key, value in line.items() if key != "tokens_per_s"} for line in lines]


@pytest.fixture(scope="module")
def torch_muon(tmp_path_factory):
    """A model, a token file that is one batch, and PyTorch's losses and weights on them."""
    folder = tmp_path_factory.mktemp("muon")
    ids = np.random.default_rng(0).integers(0, 256, BATCH * SEQ_LEN + 1)
    header = np.array([20240520, 1, len(ids)] + [0] * 253, dtype="<i4")
    (folder / "ids.bin").write_bytes(header.tobytes() + ids.astype("<u2").tobytes())
    inputs, targets = torch.tensor(ids[:-1]).view(BATCH, SEQ_LEN), torch.tensor(ids[1:])

    model = transformers.AutoModelForCausalLM.from_pretrained(llama(folder / "model", weights=True))
    named = dict(model.named_parameters())
    matrices = [p for name, p in named.items() if ".layers." in name and p.dim() == 2]
    tables = [p for name, p in named.items() if ".layers." not in name and p.dim() == 2]
    gains = [p for p in named.values() if p.dim() == 1]
    optimizers = [
        torch.optim.Muon(matrices, lr=LR, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([{"params": tables, "weight_decay": 0.1}, {"params": gains, "weight_decay": 0}],
                          lr=LR, betas=(0.9, 0.95)),
    ]
    losses = []
    for _ in range(STEPS):
        loss = torch.nn.functional.cross_entropy(model(inputs).logits.flatten(0, 1), targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return folder, losses, model.state_dict()


@pytest.mark.parametrize(("zero", "ranks", "micro_batch"), [(1, 1, 4), (1, 3, 1), (2, 2, 1), (3, 1, 3), (3, 4, 1)])
def test_muon_follows_pytorch(zero, ranks, micro_batch, torch_muon, widegrad, tmp_path):
    folder, losses, weights = torch_muon
    widegrad("train", "--model", folder / "model", "--data", folder / "ids.bin", "--val", folder / "ids.bin",
             "--optimizer", "muon", "--precision", "fp32", "--lr", LR, "--schedule", "constant", "--warmup", 0,
             "--steps", STEPS, "--batch", BATCH, "--zero", zero, "--ranks", ranks, "--micro-batch", micro_batch,
             *CPU, "--out", tmp_path / "run")
    ours = [line["loss"] for line in metrics(tmp_path / "run")]
    widegrad("export", tmp_path / "run", "--out", tmp_path / "export")
    start, end = load_file(folder / "model/model.safetensors"), load_file(tmp_path / "export/model.safetensors")
    apart = max(((end[name] - weights[name]).norm() / (weights[name] - start[name]).norm()).item() for name in end)
    print(f"losses differ by {np.abs(np.subtract(ours, losses)).max():.1e}, and a weight's change by {apart:.1%}")
    assert losses[-1] < losses[0] - 1
    assert ours == pytest.approx(losses, abs=1e-3)
    # Both sides iterate in bf16, which is itself about 1.5% from the exact result at each step.
    assert apart < 0.05


def test_fifty_kills_at_stage_3_with_muon_lose_nothing(binary, widegrad, tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT)
    flags = ["train", "--model", llama(tmp_path / "model"), "--data", tmp_path / "text.txt", "--optimizer", "muon",
             "--zero", 3, "--ranks", 3, "--batch", 5, "--micro-batch", 1, "--dropout", 0.1, "--steps", 400,
             "--save-every", 2, *CPU, "--out"]
    run, chance = tmp_path / "killed", random.Random(0)

    def recorded():
        return (run / "metrics.jsonl").read_text().count("\n") if (run / "metrics.jsonl").exists() else 0

    for _ in range(50):
        goal = recorded() + chance.randint(1, 3)
        with subprocess.Popen([str(word) for word in (binary, *flags, run)], stderr=subprocess.PIPE,
                              start_new_session=True) as process:
            while process.poll() is None and recorded() < goal:
                time.sleep(0.002)
            time.sleep(chance.uniform(0, 0.03))
            assert process.poll() is None, process.communicate()[1]
            os.killpg(process.pid, signal.SIGKILL)
            process.communicate()  # ends when every rank has gone
    widegrad(*flags, run)
    widegrad(*flags, tmp_path / "whole")
    assert metrics(run) == metrics(tmp_path / "whole")
    for rank in range(3):
        file = f"checkpoints/step-00000400/rank-{rank:05}.safetensors"
        assert (run / file).read_bytes() == (tmp_path / "whole" / file).read_bytes()


def test_resident_memory_falls_with_each_stage(binary, tmp_path):
    """A Llama of 32 layers and 109M parameters on four ranks: the largest rank, from start-up to saving."""
    (tmp_path / "text.txt").write_bytes(TEXT)
    model = llama(tmp_path / "model", hidden_size=512, intermediate_size=1536, num_hidden_layers=32,
                  num_attention_heads=8, num_key_value_heads=8)
    peaks = {}
    for zero in (1, 2, 3):
        command = ["/usr/bin/time", "-f", "%M", binary, "train", "--model", model, "--data", tmp_path / "text.txt",
                   "--zero", zero, "--ranks", 4, "--batch", 8, "--micro-batch", 1, "--steps", 2, "--val-tokens", 128,
                   *CPU, "--out", tmp_path / str(zero)]
        done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=True)
        peaks[zero] = int(done.stderr.splitlines()[-1]) >> 10
    print(f"peak resident MiB by stage: {peaks}")
    assert peaks[2] < 0.85 * peaks[1]
    assert peaks[3] < 0.7 * peaks[1]
