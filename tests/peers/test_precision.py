"""fp8 and the gradient audit, beside the same work in PyTorch."""

import json
import struct

import pytest
import torch
import transformers

SEQ_LEN = 64


def write_tokens(path, ids):
    """A token file in llm.c's format."""
    path.write_bytes(struct.pack("<256i", 20240520, 1, len(ids), *[0] * 253) + struct.pack(f"<{len(ids)}H", *ids))
    return path


def one_window(ids, folder):
    """A file whose every window is the same, so that no order of the data has to be matched."""
    return write_tokens(folder / "tokens.bin", ids[:SEQ_LEN] * 20 + ids[:1]), torch.tensor([ids[:SEQ_LEN] + ids[:1]])


def gradients(model, window):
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


def test_the_audit_of_gpt2_agrees_with_pytorch(widegrad, hub_model, repository, tmp_path):
    folder = hub_model("openai-community/gpt2")
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode((repository / "LICENSE").read_text())
    data, window = one_window(ids, tmp_path)
    wide, narrow = (
        gradients(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), window)
        for dtype in (torch.float32, torch.bfloat16)
    )
    audit = json.loads(widegrad("audit", "--model", folder, "--data", data, "--seq-len", SEQ_LEN, "--batch", 1,
                                "--device", "cpu", "--json"))
    ratios = {
        name: audit["parameters"][our_name(name)]["error"] / ((narrow[name] - exact).norm() / exact.norm()).item()
        for name, exact in wide.items()
    }
    print(f"ratios of the errors: {min(ratios.values()):.2f} to {max(ratios.values()):.2f}")
    assert len(ratios) == len(audit["parameters"])
    assert {name: ratio for name, ratio in ratios.items() if not 0.5 < ratio < 2} == {}
    assert audit["findings"] == []


def rounded(x, dtype):
    scale = x.abs().max().clamp(min=1e-12) / torch.finfo(dtype).max
    return (x / scale).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).float() * scale


class Fp8Product(torch.autograd.Function):
    """x @ weight, as GPT-2 stores its weights."""

    @staticmethod
    def forward(context, x, weight):
        x, weight = rounded(x, torch.float8_e4m3fn), rounded(weight, torch.float8_e4m3fn)
        context.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(context, dy):
        (x, weight), dy = context.saved_tensors, rounded(dy, torch.float8_e5m2)
        return dy @ weight.T, x.flatten(0, -2).T @ dy.flatten(0, -2)


def test_fp8_follows_a_simulation(widegrad, tmp_path):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=256, n_positions=SEQ_LEN, n_embd=64, n_layer=2, n_head=4)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained(tmp_path / "model")
    data, window = one_window(torch.randint(256, (SEQ_LEN,)).tolist(), tmp_path)
    exact = gradients(model, window)
    model.zero_grad()
    for layer in model.modules():
        if isinstance(layer, transformers.Conv1D):
            layer.forward = lambda x, layer=layer: Fp8Product.apply(x, layer.weight) + layer.bias
    simulated = gradients(model, window)
    audit = json.loads(widegrad("audit", "--model", tmp_path / "model", "--data", data, "--seq-len", SEQ_LEN,
                                "--batch", 1, "--precision", "fp32,products=fp8", "--device", "cpu", "--json"))
    for name, gradient in exact.items():
        expected = ((simulated[name] - gradient).norm() / gradient.norm()).item()
        assert audit["parameters"][our_name(name)]["error"] == pytest.approx(expected, rel=0.02), name
