"""Each family through the `widegrad` command, beside transformers and PEFT."""

import copy
import json
import os
import pathlib
import random
import subprocess
import warnings

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import TYPES, WRAPPERS, load, long_rope, model_class, random_model, randomized, tiny_config

STEPS, BATCH, SEQ_LEN, LR, VOCAB = 8, 4, 32, 1e-3, 256
CPU = ["--device", "cpu", "--threads", 1]
FOLDERS = [*TYPES, *WRAPPERS]
IDS = np.random.default_rng(0).integers(0, VOCAB, BATCH * SEQ_LEN + 1)
IDS[[3, 40, 70, 99]] = [0, 1, 7, 11]  # the padding tokens
INPUTS, TARGETS = (torch.tensor(part).view(BATCH, SEQ_LEN) for part in (IDS[:-1], IDS[1:]))


@pytest.fixture
def data(tmp_path):
    """A token file that is one batch."""
    header = np.array([20240520, 1, len(IDS)] + [0] * 253, dtype="<i4")
    (tmp_path / "ids.bin").write_bytes(header.tobytes() + IDS.astype("<u2").tobytes())
    return tmp_path / "ids.bin"


@pytest.fixture
def train(widegrad, data, tmp_path):
    """Trains tmp_path/model into tmp_path/run, and returns the metrics."""

    def run_training(*flags):
        widegrad("train", "--model", tmp_path / "model", "--data", data, "--val", data, "--out", tmp_path / "run",
                 "--precision", "fp32", "--lr", LR, "--schedule", "constant", "--warmup", 0, "--steps", STEPS,
                 "--batch", BATCH, "--seq-len", SEQ_LEN, *CPU, *flags)
        return [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]

    return run_training


def logits_of(model):
    return model(input_ids=INPUTS, use_cache=False).logits


def loss_of(model):
    return torch.nn.functional.cross_entropy(logits_of(model).flatten(0, 1), TARGETS.flatten())


def assert_follows(metrics, model):
    """Trains the model as the command has, and returns the largest differences in loss and gradient norm."""
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p for p in trained if (p.dim() > 1) == decays], "weight_decay": 0.1 * decays}
              for decays in (True, False)]
    optimizer = torch.optim.AdamW(groups, lr=LR, betas=(0.9, 0.95))
    assert len(metrics) == STEPS
    errors = []
    for step in metrics:
        loss = loss_of(model)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
        errors.append((abs(step["loss"] - loss.item()), abs(step["grad_norm"] - norm)))
    worst = np.max(errors, axis=0)
    assert worst.max() < 2e-4, errors
    return worst


@torch.no_grad()
def assert_same_logits(got, expected):
    torch.testing.assert_close(logits_of(got), logits_of(expected), atol=2e-4, rtol=0)


def assert_has_the_runs_weights(exported, metrics, trained):
    """Single logits of two trainings are no measure: AdamW moves transformers' own by 7e-4 between fp32 and fp64."""
    assert loss_of(exported).item() == pytest.approx(metrics[-1]["val_loss"], abs=5e-6)
    assert loss_of(exported).item() == pytest.approx(loss_of(trained).item(), abs=2e-5)


def load_adapter(base, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys.*")
        return peft.PeftModel.from_pretrained(base, folder)


@pytest.mark.parametrize("name", FOLDERS)
def test_two_ranks_at_stage_3_follow_transformers(name, train, widegrad, drive, tmp_path):
    model = random_model(name, VOCAB)
    model.save_pretrained(tmp_path / "model")
    start = load_file(tmp_path / "model" / "model.safetensors")
    metrics = train("--ranks", 2, "--zero", 3)
    worst = assert_follows(metrics, model)
    print(f"{name}: losses within {worst[0]:.1e}, gradient norms within {worst[1]:.1e}")
    widegrad("verify", "--model", tmp_path / "model", "--device", "cpu")

    (tmp_path / "model").rename(tmp_path / "gone")
    widegrad("export", tmp_path / "run", "--out", tmp_path / "model")
    exported = load(tmp_path / "model")
    assert type(exported) is type(model)
    assert_has_the_runs_weights(exported, metrics, model)
    torch.testing.assert_close(drive(INPUTS[None], TARGETS[None])["logits"], logits_of(exported), atol=1e-4, rtol=0)
    tensors = load_file(tmp_path / "model" / "model.safetensors")
    others = [key for key in start if any(word in key for word in ("visual", "vision", "multi_modal"))]
    assert bool(others) == (name in WRAPPERS)
    assert all(torch.equal(tensors[key], start[key]) for key in others)


@pytest.mark.parametrize("name", FOLDERS)
def test_adapters_go_both_ways(name, train, widegrad, tmp_path):
    random_model(name, VOCAB).save_pretrained(tmp_path / "model")
    train("--lora-rank", 4, "--lr", 1e-2)
    widegrad("export", tmp_path / "run", "--out", tmp_path / "adapter", "--adapter-only")
    widegrad("export", tmp_path / "run", "--out", tmp_path / "merged")
    merged, adapted = load(tmp_path / "merged"), load_adapter(load(tmp_path / "model"), tmp_path / "adapter")
    assert_same_logits(adapted, merged)
    assert loss_of(merged) < loss_of(load(tmp_path / "model")) - 0.1
    if name.startswith("qwen3_5"):
        text_alone = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
        assert_same_logits(load_adapter(text_alone, tmp_path / "adapter"), merged)

    widegrad("export", tmp_path / "model", "--adapter", tmp_path / "adapter", "--out", tmp_path / "again")
    assert_same_logits(load(tmp_path / "again"), merged)

    adapted.save_pretrained(tmp_path / "saved", save_embedding_layers=False)
    (tmp_path / "run").rename(tmp_path / "first")
    for key, parameter in adapted.named_parameters():
        parameter.requires_grad = "lora_" in key
    assert_follows(train("--adapter", tmp_path / "saved"), adapted)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "gemma3"])
def test_an_adapter_with_embeddings_loads_by_its_task(name, train, widegrad, tmp_path):
    random_model(name, VOCAB).save_pretrained(tmp_path / "model")
    train("--lora-rank", 4, "--lr", 1e-2, "--lora-embeddings")
    widegrad("export", tmp_path / "run", "--out", tmp_path / "adapter", "--adapter-only")
    widegrad("export", tmp_path / "run", "--out", tmp_path / "merged")
    for base in (load(tmp_path / "model"), transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")):
        assert_same_logits(load_adapter(base, tmp_path / "adapter"), load(tmp_path / "merged"))


def test_the_usual_seven_targets_reach_the_experts(train, widegrad, tmp_path):
    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    model = randomized(tiny_config("qwen3_moe", dict(TYPES["qwen3_moe"], mlp_only_layers=[]), VOCAB))
    model.save_pretrained(tmp_path / "model")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=targets, init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(tmp_path / "adapter")
    assert_follows(train("--adapter", tmp_path / "adapter"), adapted)
    plan = ["plan", "--model", tmp_path / "model", "--lora-rank", 2, "--json"]
    assert widegrad(*plan, "--lora-targets", *targets) == widegrad(*plan)


def test_an_adapter_with_idle_pairs_in_the_vision_tower_is_read(train, tmp_path):
    model = random_model("gemma3", VOCAB)
    model.save_pretrained(tmp_path / "model")
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))
    adapted.save_pretrained(tmp_path / "adapter")
    assert any("vision_tower" in key for key in load_file(tmp_path / "adapter" / "adapter_model.safetensors"))
    assert_follows(train("--adapter", tmp_path / "adapter"), adapted)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_qwens_published_layout(name, train, widegrad, tmp_path):
    """An index to one oddly named shard, stacked experts, and layers that predict further tokens."""
    model, folder = random_model(name, VOCAB), tmp_path / "model"
    model.config.save_pretrained(folder)
    tensors = {key: p.detach().clone() for key, p in model.named_parameters()}
    tensors["mtp.fc.weight"] = torch.randn(3, 5).bfloat16()
    shard = "model.safetensors-00001-of-00001.safetensors"
    save_file(tensors, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(tensors, shard)}))
    metrics = train()
    assert_follows(metrics, model)
    widegrad("export", tmp_path / "run", "--out", tmp_path / "export")
    exported = load_file(tmp_path / "export" / "model.safetensors")
    assert exported.keys() == tensors.keys()
    assert torch.equal(exported["mtp.fc.weight"], tensors["mtp.fc.weight"])
    assert_has_the_runs_weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export"), metrics, model)


def numbers_in(config, path=()):
    """The paths of the numeric and boolean values."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from numbers_in(value, (*path, key))
        elif isinstance(value, bool | int | float):
            yield (*path, key)


def changed(value, dice):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return dice.choice([value + 1, 2 * value + 2, value // 2 or 3])
    return value * dice.choice([0.5, 3.0]) if value else 0.25


@pytest.mark.parametrize("name", FOLDERS)
def test_any_changed_key_gives_transformers_loss_or_is_refused_by_name(name, binary, data, tmp_path):
    random_model(name, VOCAB).config.save_pretrained(tmp_path / "start")
    start = json.loads((tmp_path / "start" / "config.json").read_text())
    dice, outcomes = random.Random(f"{os.environ.get('WIDEGRAD_SEED', 0)} {name}"), {}
    for *parents, key in numbers_in(start):
        config = inner = copy.deepcopy(start)
        for parent in parents:
            inner = inner[parent]
        inner[key] = changed(inner[key], dice)
        if key in ("vocab_size", "n_positions"):
            inner[key] = max(inner[key], VOCAB + 1)  # the data has to fit
        folder = tmp_path / ".".join([*parents, key])
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        try:
            model = randomized(transformers.AutoConfig.from_pretrained(folder)).eval()
            expected = loss_of(model).item()
            model.save_pretrained(folder)
            (folder / "config.json").write_text(json.dumps(config))
        except Exception:  # noqa: BLE001
            expected = None

        command = ["eval", "--model", folder, "--data", data, "--seq-len", SEQ_LEN, "--precision", "fp32", *CPU]
        command = [*(command if expected is not None else ["plan", "--model", folder]), "--json"]
        done = subprocess.run([str(word) for word in [binary, *command]], capture_output=True, text=True, check=False)
        if done.returncode != 0:
            assert done.returncode == 2 and key in done.stderr.replace(str(folder), ""), (key, inner[key], done.stderr)
            outcomes[folder.name] = "refused" if expected is not None else "refused by both"
        elif expected is None:
            outcomes[folder.name] = "only transformers fails"
        else:
            assert json.loads(done.stdout)["loss"] == pytest.approx(expected, abs=2e-5), (key, inner[key])
            outcomes[folder.name] = "same"
    same = sum(outcome == "same" for outcome in outcomes.values())
    assert same > len(outcomes) / 2, outcomes
    print(f"{name}: {same} of {len(outcomes)} the same;", {k: v for k, v in outcomes.items() if v != "same"})


@pytest.mark.parametrize("kind", ["linear", "yarn", "longrope"])
@pytest.mark.parametrize("name", [name for name in TYPES if name != "gpt2"])
def test_set_lengthens_a_context(name, kind, train, widegrad, tmp_path):
    if name == "phi3" and kind != "longrope":
        pytest.skip("transformers gives a phi3 only LongRoPE")
    model = random_model(name, VOCAB)
    model.config.max_position_embeddings = 24
    model.save_pretrained(tmp_path / "model")
    rotary = model.model.rotary_emb
    pairs = len(rotary.full_attention_inv_freq if hasattr(rotary, "full_attention_inv_freq") else rotary.inv_freq)
    scaling = {"linear": {"type": "linear", "factor": 4},
               "yarn": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 24},
               "longrope": {key: value for key, value in long_rope(pairs, 24).items() if key != "rope_theta"}}[kind]
    metrics = train("--steps", 2, "--set", "context_length=96", f"rope_scaling={json.dumps(scaling)}")
    widegrad("export", tmp_path / "run", "--out", tmp_path / "export")
    exported = load(tmp_path / "export")
    rope = exported.config.rope_parameters
    assert (exported.config.max_position_embeddings, rope.get("full_attention", rope)["rope_type"]) == (96, kind)
    assert metrics[-1]["val_loss"] == pytest.approx(loss_of(exported).item(), abs=2e-5)


def count_of(config):
    """The text model's parameters."""
    with torch.device("meta"):
        model = model_class(config).from_config(config)
    return sum(p.numel() for key, p in model.named_parameters() if "vis" not in key and "multi_modal" not in key)


# A folder of models' folders, which need only their config.json.
PUBLISHED = sorted(pathlib.Path(os.environ["WIDEGRAD_CONFIGS"]).iterdir()) if "WIDEGRAD_CONFIGS" in os.environ else []


@pytest.mark.parametrize("source", [*TYPES, "HuggingFaceTB/SmolLM3-3B", *PUBLISHED], ids=str)
def test_full_size_parameter_counts(source, widegrad, tmp_path):
    """Of each type's defaults, and of published configs."""
    folder = source
    if source in TYPES:
        folder = tmp_path
        (folder / "config.json").write_text(json.dumps({"model_type": source}))
    elif isinstance(source, str):
        from huggingface_hub import hf_hub_download

        folder = pathlib.Path(hf_hub_download(source, "config.json")).parent
    count = json.loads(widegrad("plan", "--model", folder, "--seq-len", 8, "--json"))["parameters"]
    assert count == count_of(transformers.AutoConfig.from_pretrained(folder))
    print(f"{source}: {count:,}")
