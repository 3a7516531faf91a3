"""LoRA through the `widegrad` command, beside PEFT."""

import copy
import json
import os
import subprocess

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {
    "llama": transformers.LlamaConfig(
        vocab_size=256, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, max_position_embeddings=64, initializer_range=0.1, tie_word_embeddings=False,
    ),
    "gpt2": transformers.GPT2Config(
        vocab_size=256, n_embd=32, n_layer=2, n_head=4, n_positions=64, initializer_range=0.1,
        bos_token_id=0, eos_token_id=0,
    ),
}
TEXT = b"The keeper climbed the stairs at dusk, lit the lamp, and wrote the weather in his book."
STEPS, SEQ_LEN, LR = 8, 32, 1e-3


@pytest.fixture(scope="module")
def base_folder(hub_model, tmp_path_factory):
    def folder(name):
        if name not in TINY:
            return hub_model(name)
        torch.manual_seed(0)
        path = tmp_path_factory.mktemp(name)
        transformers.AutoModelForCausalLM.from_config(TINY[name]).save_pretrained(path)
        return path

    return folder


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def random_adapter(base, folder, **settings):
    """PEFT's model with random values in B too, saved in `folder`."""
    torch.manual_seed(1)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **({"r": 4, "lora_alpha": 6} | settings)))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


def one_window(folder, base):
    """Ids for exactly one example, so that every step of both sides sees the same, and a token file of them."""
    real = (base / "tokenizer.json").exists()
    ids = (transformers.AutoTokenizer.from_pretrained(base).encode(TEXT.decode() * 2) if real else list(TEXT))
    ids = ids[: SEQ_LEN + 1]
    header = np.array([20240520, 1, len(ids)] + [0] * 253, dtype="<i4")
    (folder / "ids.bin").write_bytes(header.tobytes() + np.array(ids, dtype="<u2").tobytes())
    return torch.tensor([ids]), folder / "ids.bin"


def peft_training(model, ids):
    """The losses, and the adapter after them."""
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p for p in trained if (p.dim() > 1) == decays], "weight_decay": 0.1 * decays}
              for decays in (True, False)]
    optimizer = torch.optim.AdamW(groups, lr=LR, betas=(0.9, 0.95))
    losses = []
    for _ in range(STEPS):
        loss = torch.nn.functional.cross_entropy(model(ids[:, :-1]).logits[0], ids[0, 1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, peft.get_peft_model_state_dict(model, save_embedding_layers=False)


def distance_of(adapter, expected):
    difference = torch.cat([(adapter[key] - expected[key]).flatten() for key in expected])
    return (difference.norm() / torch.cat([value.flatten() for value in expected.values()]).norm()).item()


@torch.no_grad()
def assert_same_logits(ours, theirs, ids):
    expected = theirs(ids).logits
    error = ((ours(ids).logits - expected).norm() / expected.norm()).item()
    assert error < 1e-5, error
    return error


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("llama", {"target_modules": ["k_proj", "up_proj"], "use_rslora": True}),
        ("llama", {"target_modules": r".*\.[qv]_proj", "exclude_modules": ["0.self_attn.q_proj"]}),
        ("llama", {"target_modules": ["gate_proj"], "layers_to_transform": [1],
                   "modules_to_save": ["lm_head", "norm"]}),
        ("gpt2", {"target_modules": "all-linear"}),
        ("gpt2", {"target_modules": ["mlp.c_proj"]}),
        (SMOL, {"target_modules": "all-linear"}),
        (SMOL, {"target_modules": ["q_proj", "v_proj"]}),
        (GPT2, {"target_modules": ["c_attn", "c_proj", "c_fc"]}),
    ],
)
def test_steps_and_exports_follow_peft(name, settings, base_folder, widegrad, tmp_path):
    base = base_folder(name)
    model = random_adapter(load(base), tmp_path / "start", **settings)
    ids, data = one_window(tmp_path, base)
    widegrad(
        "train", "--model", base, "--adapter", tmp_path / "start", "--data", data, "--val", data,
        "--out", tmp_path / "run", "--steps", STEPS, "--batch", 1, "--seq-len", SEQ_LEN, "--precision", "fp32",
        "--lr", LR, "--schedule", "constant", "--warmup", 0,
    )
    ours = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]

    losses, expected = peft_training(copy.deepcopy(model).double(), ids)
    their_losses, theirs = peft_training(model, ids)
    assert [step["loss"] for step in ours] == pytest.approx(their_losses, abs=1e-4)
    assert losses[-1] < losses[0] - 0.01
    assert [step["loss"] for step in ours] == pytest.approx(losses, abs=1e-4)

    widegrad("export", tmp_path / "run", "--out", tmp_path / "adapter", "--adapter-only")
    exported = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert exported.keys() == expected.keys()
    # AdamW magnifies the rounding of gradients near zero, so on real models PEFT in fp32 misses its own fp64 result.
    distance, their_distance = distance_of(exported, expected), distance_of(theirs, expected)
    assert distance < max(1e-4, their_distance)

    widegrad("export", tmp_path / "run", "--out", tmp_path / "merged")
    loaded = peft.PeftModel.from_pretrained(load(base), tmp_path / "adapter")
    logits = assert_same_logits(load(tmp_path / "merged"), loaded, ids)
    worst = max(abs(step["loss"] - loss) for step, loss in zip(ours, their_losses, strict=True))
    print(f"{name} {settings}: losses within {worst:.1e}, merged logits {logits:.1e}, "
          f"adapter {distance:.1e} from fp64, and PEFT's {their_distance:.1e}")


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_new_adapter_with_embeddings_loads_in_peft(name, base_folder, widegrad, tmp_path):
    base = base_folder(name)
    ids, data = one_window(tmp_path, base)
    widegrad(
        "train", "--model", base, "--lora-rank", 4, "--lora-embeddings", "--lora-dropout", 0.1, "--data", data,
        "--val", data, "--out", tmp_path / "run", "--steps", 4, "--batch", 1, "--seq-len", SEQ_LEN, "--lr", 0.01,
    )
    widegrad("export", tmp_path / "run", "--out", tmp_path / "adapter", "--adapter-only")
    widegrad("export", base, "--adapter", tmp_path / "adapter", "--out", tmp_path / "merged")
    loaded = peft.PeftModel.from_pretrained(load(base), tmp_path / "adapter")
    assert_same_logits(load(tmp_path / "merged"), loaded, ids)
    assert not torch.allclose(loaded(ids).logits, load(base)(ids).logits, atol=0.1)


@pytest.mark.parametrize("saved", [["embed_tokens", "lm_head"], None])
def test_new_tokens_go_both_ways(saved, base_folder, widegrad, tmp_path):
    def grown():
        model = load(base)
        model.resize_token_embeddings(259)
        return model

    base = base_folder("llama")
    model = random_adapter(grown(), tmp_path / "theirs", modules_to_save=saved)
    model.save_pretrained(tmp_path / "theirs", save_embedding_layers=True)
    ids = torch.tensor([[1, 258, 7, 256]])
    widegrad("export", base, "--adapter", tmp_path / "theirs", "--out", tmp_path / "merged")
    assert_same_logits(load(tmp_path / "merged"), model, ids)
    widegrad("export", base, "--adapter", tmp_path / "theirs", "--out", tmp_path / "ours", "--adapter-only")
    assert_same_logits(peft.PeftModel.from_pretrained(grown(), tmp_path / "ours"), model, ids)


@pytest.fixture(scope="module")
def half_billion(tmp_path_factory):
    """Random bf16 weights in the shape of Qwen2.5-0.5B."""
    config = transformers.Qwen2Config(vocab_size=151936, hidden_size=896, intermediate_size=4864, num_hidden_layers=24,
                                      num_attention_heads=14, num_key_value_heads=2, tie_word_embeddings=True)
    folder = tmp_path_factory.mktemp("qwen")
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("flags", "env"), [([], {}), (["--recompute"], {"WIDEGRAD_NO_CACHE": "1"})])
def test_peak_memory_is_as_planned(flags, env, binary, half_billion, widegrad, tmp_path):
    """The whole process, from loading to saving.

    A plan leaves out the allocator's idle blocks. They take the smaller run past the bound, so it keeps none.
    """
    text = tmp_path / "text.txt"
    text.write_bytes(TEXT * 50)
    shared = ["--model", half_billion, "--lora-rank", 16, "--seq-len", 1024, "--micro-batch", 1, "--device", "cpu"]
    planned = json.loads(widegrad("plan", *shared, *flags, "--json"))["total_bytes"]
    command = ["/usr/bin/time", "-f", "%M", binary, "train", *shared, *flags, "--data", text, "--val", text,
               "--val-tokens", 1, "--steps", 2, "--batch", 1, "--out", tmp_path / "run"]
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=True,
                          env=os.environ | env)
    measured = int(done.stderr.splitlines()[-1]) << 10
    print(f"{flags}: planned {planned >> 20} MiB, resident {measured >> 20} MiB")
    assert measured == pytest.approx(planned, rel=0.1)
