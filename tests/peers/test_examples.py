"""The two example models beside twins written in PyTorch: the loss and every gradient, in fp32."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

VOCAB, WIDTH, LENGTH, HEADS, EXPERTS = 256, 64, 48, 2, 8


def modern_shapes():
    shapes = {"skip_gates": [2], **{f"{name}.weight": [VOCAB, WIDTH] for name in ("embedding", "values", "head")}}
    for i in range(4):
        shapes[f"blocks.{i}.value_gate"] = [1]
        for name, rows, columns in (("qkv", 3, 1), ("out", 1, 1), ("up", 4, 1), ("down", 1, 4)):
            shapes[f"blocks.{i}.{name}.weight"] = [rows * WIDTH, columns * WIDTH]
    return shapes


def attend(q, k, v, window=LENGTH):
    """From [batch, T, heads, head_dim] to [batch, T, width], with the whole matrix of scores."""
    distance = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = functional.scaled_dot_product_attention(q, k, v, attn_mask=(distance >= 0) & (distance < window))
    return out.transpose(1, 2).flatten(2)


def modern_loss(w, tokens, targets):
    def norm(x):
        return functional.rms_norm(x, x.shape[-1:], eps=1e-6)

    def rotate(x):
        half = x.shape[-1] // 2
        angles = torch.arange(LENGTH)[:, None, None] * 10000.0 ** (-torch.arange(half) / half)
        turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)

    x, inputs = norm(w["embedding.weight"][tokens]), []
    values = w["values.weight"][tokens].unflatten(-1, (HEADS, -1))
    for i in range(4):
        block = f"blocks.{i}."
        if i >= 2:
            x = x + w["skip_gates"][3 - i] * inputs[3 - i]
        inputs.append(x)
        q, k, v = (norm(x) @ w[block + "qkv.weight"].T).unflatten(-1, (3, HEADS, -1)).unbind(2)
        v = v + w[block + "value_gate"] * values
        x = x + attend(rotate(norm(q)), rotate(norm(k)), v, LENGTH if i % 2 else 16) @ w[block + "out.weight"].T
        x = x + (norm(x) @ w[block + "up.weight"].T).relu().square() @ w[block + "down.weight"].T
    logits = 15 * torch.tanh(norm(x) @ w["head.weight"].T / 15)
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


def experts_shapes():
    shapes = {"token_embedding.weight": [VOCAB, WIDTH], "position_embedding.weight": [64, WIDTH]}
    layers = {"final_norm": [WIDTH]}
    for block in ("blocks.0.", "blocks.1."):
        layers |= {block + "attention_norm": [WIDTH], block + "mlp_norm": [WIDTH],
                   block + "attention.qkv": [3 * WIDTH, WIDTH], block + "attention.out": [WIDTH, WIDTH]}
        shapes |= {block + "mlp.router.weight": [EXPERTS, WIDTH], block + "mlp.up": [EXPERTS, WIDTH, 2 * WIDTH],
                   block + "mlp.down": [EXPERTS, 2 * WIDTH, WIDTH]}
    for name, shape in layers.items():
        shapes |= {name + ".weight": shape, name + ".bias": shape[:1]}
    return shapes


def route(x, router, up, down):
    """One sequence, a token at a time. Returns its outputs, its balancing loss and the choices dropped."""
    probabilities = (x @ router.T).softmax(-1)
    capacity, taken, outputs = 3 * LENGTH // EXPERTS, torch.zeros(EXPERTS), []
    for token, odds in zip(x, probabilities, strict=True):
        top, output = odds.topk(2), torch.zeros(WIDTH)
        for gate, expert in zip(top.values / top.values.sum(), top.indices, strict=True):
            taken[expert] += 1
            if taken[expert] <= capacity:
                output = output + gate * functional.gelu(token @ up[expert], approximate="tanh") @ down[expert]
        outputs.append(output)
    balance = EXPERTS * (taken / (2 * LENGTH) * probabilities.sum(0)).sum()
    return torch.stack(outputs), balance, (taken - capacity).relu().sum()


def experts_loss(w, tokens, targets):
    def norm(x, name):
        return functional.layer_norm(x, [WIDTH], w[name + ".weight"], w[name + ".bias"])

    def linear(x, name):
        return functional.linear(x, w[name + ".weight"], w[name + ".bias"])

    x, balance, dropped = w["token_embedding.weight"][tokens] + w["position_embedding.weight"][:LENGTH], 0, 0
    for block in ("blocks.0.", "blocks.1."):
        qkv = linear(norm(x, block + "attention_norm"), block + "attention.qkv")
        x = x + linear(attend(*qkv.unflatten(-1, (3, HEADS, -1)).unbind(2)), block + "attention.out")
        weights = [w[block + name] for name in ("mlp.router.weight", "mlp.up", "mlp.down")]
        outputs, terms, drops = zip(*(route(row, *weights) for row in norm(x, block + "mlp_norm")), strict=True)
        x, balance, dropped = x + torch.stack(outputs), balance + sum(terms) / 2, dropped + sum(drops)
    assert 0 < dropped < tokens.numel() * 2, "the batch has to overflow some experts, and not all"
    logits = norm(x, "final_norm") @ w["token_embedding.weight"].T
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum") + 0.01 * balance


@pytest.mark.parametrize("preset, shapes, twin", [("modern-tiny", modern_shapes, modern_loss),
                                                  ("experts-tiny", experts_shapes, experts_loss)])
def test_loss_and_gradients(preset, shapes, twin, build_dir, run, tmp_path):
    torch.manual_seed(0)
    weights = {name: torch.randn(shape) * 0.15 + name.endswith(("norm.weight", "gate", "gates"))
               for name, shape in shapes().items()}
    weights |= {name: 5 * weights[name] for name in weights.keys() & {"head.weight"}}  # so that the cap bites
    tokens, targets = torch.randint(VOCAB, (2, 3, LENGTH))
    targets[0, :5] = -100
    save_file(weights, tmp_path / "weights")
    save_file({"tokens": tokens.int(), "targets": targets.int()}, tmp_path / "batch")
    run(build_dir / "tests" / "example_driver", preset, tmp_path / "weights", tmp_path / "batch", tmp_path / "out")

    loss = twin({name: weight.requires_grad_() for name, weight in weights.items()}, tokens, targets)
    loss.backward()
    expected = {"loss": loss.detach(), **{name: weight.grad for name, weight in weights.items()}}
    results = load_file(tmp_path / "out")
    assert results.keys() == expected.keys()
    errors = {name: float((results[name] - value).norm() / value.norm()) for name, value in expected.items()}
    print(f"{preset}: the loss differs by {errors['loss']:.1e}, and nothing by more than {max(errors.values()):.1e}")
    assert all(error < 1e-4 for error in errors.values()), errors
