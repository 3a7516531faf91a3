"""Small random models of each family, run and trained beside transformers and torch's AdamW."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import LLAMA3_ROPE, MODELS, SIZES, VOCAB, load, random_model, randomized, tiny_config


def random_batches(count, length=24):
    ids = torch.randint(VOCAB, (count, 3, length + 1), generator=torch.Generator().manual_seed(1))
    tokens, targets = ids[..., :-1].clone(), ids[..., 1:].clone()
    targets[:, 0, :5] = -100
    return tokens, targets


def torch_training(model, tokens, targets):
    """The steps of gpt_driver.cpp: the losses, the gradient norms and the first step's gradients."""
    groups = [dict(params=[p for p in model.parameters() if (p.dim() >= 2) == decayed],
                   weight_decay=0.1 * decayed) for decayed in (True, False)]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.95), eps=1e-6)
    losses, norms, gradients = [], [], {}
    for x, y in zip(tokens, targets):
        loss = torch.nn.functional.cross_entropy(model(x).logits.flatten(0, 1).float(), y.flatten())
        loss.backward()
        gradients = gradients or {key: p.grad.clone() for key, p in model.named_parameters()}
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms, gradients


def relative_error(got, expected):
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_same_logits(got, model, tokens):
    torch.testing.assert_close(got, model(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [*MODELS, "own"])
def test_fp32_training_follows_transformers(name, drive, tmp_path):
    # The driver registers the manual's own family.
    model = randomized(tiny_config("gemma", dict(SIZES, head_dim=16))) if name == "own" else random_model(name)
    model.save_pretrained(tmp_path / "model")
    tokens, targets = random_batches(10)
    ours = drive(tokens, targets)
    assert_same_logits(ours["logits"], model, tokens[0])

    losses, norms, gradients = torch_training(model, tokens, targets)
    assert ours["losses"].tolist() == pytest.approx(losses, abs=1e-4)
    assert ours["norms"].tolist() == pytest.approx(norms, abs=1e-4)
    our_gradients = dict(load(tmp_path / "gradients").named_parameters())
    assert our_gradients.keys() == gradients.keys()
    errors = {key: relative_error(our_gradients[key], gradients[key]) for key in gradients}
    assert max(errors.values()) < 1e-4, errors
    print(f"{name}: loss within {(ours['losses'] - torch.tensor(losses)).abs().max():.1e}, "
          f"norms within {(ours['norms'] - torch.tensor(norms)).abs().max():.1e}, gradients within {max(errors.values()):.1e}")

    exported = load(tmp_path / "trained")
    assert type(exported) is type(model)
    assert_same_logits(exported(tokens[0]).logits, model, tokens[0])


@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
def test_bf16_training_is_as_close_to_fp32_as_torchs_bf16(name, drive, tmp_path):
    model = random_model(name)
    model.save_pretrained(tmp_path / "model")
    tokens, targets = random_batches(10)
    ours = drive(tokens, targets, "bf16-master")
    _, _, narrow = torch_training(copy.deepcopy(model).bfloat16(), tokens[:1], targets[:1])
    losses, norms, gradients = torch_training(model, tokens, targets)

    assert ours["losses"].tolist() == pytest.approx(losses, rel=2**-8)
    assert ours["norms"].tolist() == pytest.approx(norms, rel=2e-2)
    our_gradients = load_file(tmp_path / "gradients" / "model.safetensors")
    errors = {key: (relative_error(our_gradients[key], exact), relative_error(narrow[key], exact))
              for key, exact in gradients.items()}
    assert all(mine < 2 * theirs for mine, theirs in errors.values()), errors
    print(f"{name}: worst bf16 gradient error, ours and torch's: {[max(e) for e in zip(*errors.values())]}")


@pytest.mark.parametrize("layout", ["bare", "head", "sharded", "float16", "bfloat16", "float64"])
def test_gpt2_checkpoints_as_people_save_them(layout, drive, tmp_path):
    model, folder = random_model("gpt2"), tmp_path / "model"
    if "float" in layout:
        model.to(getattr(torch, layout))
    model.save_pretrained(folder, max_shard_size="40KB" if layout == "sharded" else "1GB")
    if layout == "sharded":
        assert len(list(folder.glob("*.safetensors"))) > 2
    elif layout == "bare":
        tensors = model.transformer.state_dict()
        for block in range(2):
            tensors[f"h.{block}.attn.bias"] = torch.ones(1, 1, 64, 64, dtype=torch.bool).tril()
            tensors[f"h.{block}.attn.masked_bias"] = torch.tensor(-1e4)
        save_file(tensors, folder / "model.safetensors")
    elif layout == "head":
        save_file({key: value.clone() for key, value in model.state_dict().items()},
                  folder / "model.safetensors")
    tokens, targets = random_batches(1)
    assert_same_logits(drive(tokens, targets)["logits"], model.float(), tokens[0])


def test_both_rope_spellings_are_read_and_written(drive, tmp_path):
    model = random_model("llama")
    model.save_pretrained(tmp_path / "model")
    tokens, targets = random_batches(1, length=600)
    new = drive(tokens, targets)["logits"]
    assert_same_logits(new, model, tokens[0])

    def keep_only_the_old_spelling(folder, **fields):
        config = json.loads((folder / "config.json").read_text())
        del config["rope_parameters"]
        (folder / "config.json").write_text(json.dumps(config | fields))

    keep_only_the_old_spelling(tmp_path / "trained")
    assert load(tmp_path / "trained").config.rope_parameters == model.config.rope_parameters
    (tmp_path / "trained").rename(tmp_path / "edited")
    keep_only_the_old_spelling(tmp_path / "model", rope_theta=5000, rope_scaling=LLAMA3_ROPE)
    assert torch.equal(drive(tokens, targets)["logits"], new)
