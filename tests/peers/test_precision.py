"""fp8 and the gradient audit, beside the same work in PyTorch."""

import collections
import importlib
import json
import struct

import pytest
import torch
import transformers


def write_tokens(path, ids):
    """A token file in llm.c's format."""
    path.write_bytes(struct.pack("<256i", 20240520, 1, len(ids), *[0] * 253) + struct.pack(f"<{len(ids)}H", *ids))
    return path


def one_window(ids, folder):
    """A file whose every window is the same, so that no order of the data has to be matched."""
    return write_tokens(folder / "tokens.bin", ids * 20 + ids[:1]), torch.tensor([ids + ids[:1]])


def gradients(model, window):
    model.zero_grad()
    logits = model(window[:, :-1]).logits[0].float()
    torch.nn.functional.cross_entropy(logits, window[0, 1:]).backward()
    return {name: parameter.grad.double() for name, parameter in model.named_parameters()}


def our_name(name):
    for theirs, ours in [
        ("transformer.", ""), ("wte", "token_embedding"), ("wpe", "position_embedding"), ("ln_f", "final_norm"),
        ("ln_1", "attention_norm"), ("ln_2", "mlp_norm"), ("attn.c_attn", "attention.qkv"),
        ("attn.c_proj", "attention.out"), ("c_fc", "up"), ("c_proj", "down"),
    ]:
        name = name.replace(theirs, ours)
    return "blocks" + name[1:] if name.startswith("h.") else name


def errors(got, exact):
    return {our_name(name): ((got[name] - wide).norm() / wide.norm()).item() for name, wide in exact.items()}


def audit_of(widegrad, model, data, length, recipe):
    return json.loads(widegrad("audit", "--model", model, "--data", data, "--seq-len", length, "--batch", 1,
                               "--precision", recipe, "--device", "cpu", "--json"))


def test_the_audit_of_gpt2_agrees_with_pytorch(widegrad, hub_model, repository, tmp_path):
    """A few channels make most of a norm gain's error, so one text's is noisy. This takes the mean over four."""
    folder = hub_model("openai-community/gpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    fused = {"activation_function": "gelu_pytorch_tanh"}  # The default rounds after each op of its formula.
    models = [transformers.GPT2LMHeadModel.from_pretrained(folder, dtype=dtype, **fused)
              for dtype in (torch.float32, torch.bfloat16)]
    ours, theirs = collections.Counter(), collections.Counter()
    for page in ("architecture", "tutorial", "data", "models"):
        ids = tokenizer.encode((repository / "docs" / f"{page}.md").read_text()[:2000])
        data, window = one_window(ids[:256], tmp_path)
        audit = audit_of(widegrad, folder, data, 256, "bf16-master")
        assert audit["findings"] == []
        wide, narrow = (gradients(model, window) for model in models)
        for name, error in errors(narrow, wide).items():
            theirs[name] += error
            ours[name] += audit["parameters"][name]["error"]
    ratios = {name: ours[name] / theirs[name] for name in theirs}
    print(f"ratios of the errors: {min(ratios.values()):.2f} to {max(ratios.values()):.2f}")
    assert len(ratios) == len(audit["parameters"])
    assert {name: ratio for name, ratio in ratios.items() if not 0.5 < ratio < 2} == {}


def test_a_wide_stream_is_closer_to_fp32_than_autocast(binary, repository, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(repository / "tests" / "bench")
    monkeypatch.setenv("WIDEGRAD_BUILD", str(binary.parents[1]))
    recipes = importlib.import_module("recipes")
    text = "".join((repository / "docs" / f"{page}.md").read_text()[:6144]
                   for page in ("architecture", "library", "data", "checkpoints"))
    totals = {name: sum(each) for name, each in recipes.gradient_errors(text, ["bf16-wide"], tmp_path).items()}
    print(f"bf16-wide has {totals['bf16-wide'] / totals[recipes.AUTOCAST]:.2f} of autocast's error")
    assert totals["bf16-wide"] < totals[recipes.AUTOCAST]


def peak_of(x, headroom):
    """The largest magnitude or, of many rows, a guess at it that is not too low."""
    rows = x.abs().flatten(0, -2)
    return rows.max() if len(rows) < 256 else torch.maximum(rows.max(), headroom * rows[::16].max())


def bound_of(norm):
    return (len(norm.weight) ** 0.5 * norm.weight.abs() + norm.bias.abs()).max().detach()


def rounded(x, dtype, peak):
    most, peak = torch.tensor(torch.finfo(dtype).max), peak.clamp(min=1e-12)
    return (x * (most / peak)).clamp(-most, most).to(dtype).float() * (peak / most)


class Fp8Product(torch.autograd.Function):
    """x @ weight, as GPT-2 stores its weights."""

    @staticmethod
    def forward(context, x, weight, peak):
        x, weight = rounded(x, torch.float8_e4m3fn, peak), rounded(weight, torch.float8_e4m3fn, weight.abs().max())
        context.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(context, dy):
        (x, weight), dy = context.saved_tensors, rounded(dy, torch.float8_e5m2, peak_of(dy, 64))
        return dy @ weight.T, x.flatten(0, -2).T @ dy.flatten(0, -2), None


@pytest.mark.parametrize("length", [32, 256])
def test_fp8_follows_a_simulation(widegrad, tmp_path, length):
    """The model is small, since once a value lies between two codes, all that follows differs by fp8's noise."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=256, n_positions=length, n_embd=32, n_layer=1, n_head=4)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained(tmp_path / "model")
    data, window = one_window(torch.randint(256, (length,)).tolist(), tmp_path)
    exact = gradients(model, window)
    block = model.transformer.h[0]
    norms = {block.attn.c_attn: block.ln_1, block.attn.c_proj: None, block.mlp.c_fc: block.ln_2, block.mlp.c_proj: None}
    for layer, norm in norms.items():
        layer.forward = lambda x, layer=layer, norm=norm: layer.bias + Fp8Product.apply(
            x, layer.weight, bound_of(norm) if norm else peak_of(x.detach(), 2)
        )
    expected = errors(gradients(model, window), exact)
    audit = audit_of(widegrad, tmp_path / "model", data, length, "fp32,products=fp8")
    assert {name: each["error"] for name, each in audit["parameters"].items()} == pytest.approx(expected, rel=1e-3)
