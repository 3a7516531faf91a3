"""The example models beside twins written in PyTorch: the loss and every gradient, in fp32."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import Qwen3_5TextConfig, Qwen3MoeConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

VOCAB, WIDTH, LENGTH, HEADS, HEAD_DIM, EXPERTS = 256, 64, 48, 2, 32, 8
SHARES = torch.arange(EXPERTS) / sum(range(EXPERTS))  # of the last step's choices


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


def gpt_shapes(context, blocks):
    """Those of a GPT-2 whose blocks have these weights. A name without ".weight" also has a bias."""
    shapes = {"token_embedding.weight": [VOCAB, WIDTH], "position_embedding.weight": [context, WIDTH]}
    layers = {"final_norm": [WIDTH]}
    for i, block in enumerate(blocks):
        for name, shape in {"attention_norm": [WIDTH], "mlp_norm": [WIDTH], **block}.items():
            (shapes if name.endswith((".weight", "a_log", "dt_bias")) else layers)[f"blocks.{i}.{name}"] = shape
    for name, shape in layers.items():
        shapes |= {name + ".weight": shape, name + ".bias": shape[:1]}
    return shapes


def linear(w, x, name):
    return functional.linear(x, w[name + ".weight"], w.get(name + ".bias"))


def gpt_loss(w, tokens, targets, blocks):
    """Each block is a mixer and an MLP, which get the weights, their input and the start of their names."""
    def norm(x, name):
        return functional.layer_norm(x, [WIDTH], w[name + ".weight"], w[name + ".bias"])

    x = w["token_embedding.weight"][tokens] + w["position_embedding.weight"][:LENGTH]
    for i, layers in enumerate(blocks):
        for name, layer in zip((f"blocks.{i}.attention", f"blocks.{i}.mlp"), layers, strict=True):
            x = x + layer(w, norm(x, name + "_norm"), name + ".")
    logits = norm(x, "final_norm") @ w["token_embedding.weight"].T
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


def call_with(module, w, prefix, names, x):
    weights = {theirs: w[prefix + ours] for theirs, ours in names.items()}
    return torch.func.functional_call(module, weights, x, strict=True)


def experts_shapes():
    return gpt_shapes(64, 2 * [{"attention.qkv": [3 * WIDTH, WIDTH], "attention.out": [WIDTH, WIDTH],
                                "mlp.router.weight": [EXPERTS, WIDTH],
                                "mlp.routed.up.weight": [EXPERTS, 4 * WIDTH, WIDTH],
                                "mlp.routed.down.weight": [EXPERTS, WIDTH, 2 * WIDTH]}])


def experts_loss(w, tokens, targets):
    terms = []

    def attention(w, x, name):
        return linear(w, attend(*linear(w, x, name + "qkv").unflatten(-1, (3, HEADS, -1)).unbind(2)), name + "out")

    def experts(w, x, name):
        terms.append(0.01 * EXPERTS * (linear(w, x, name + "router").softmax(-1) * SHARES)[targets >= 0].sum())
        config = Qwen3MoeConfig(hidden_size=WIDTH, moe_intermediate_size=2 * WIDTH, num_experts=EXPERTS,
                                num_experts_per_tok=2, norm_topk_prob=True, experts_implementation="eager")
        names = {"gate.weight": "router.weight", "experts.gate_up_proj": "routed.up.weight",
                 "experts.down_proj": "routed.down.weight"}
        return call_with(Qwen3MoeSparseMoeBlock(config), w, name, names, x)

    return gpt_loss(w, tokens, targets, 2 * [(attention, experts)]) + sum(terms)


def hybrid_shapes():
    delta = {"conv.weight": [3 * WIDTH, 1, 4], "a_log": [HEADS], "dt_bias": [HEADS], "qkv.weight": [3 * WIDTH, WIDTH],
             "z.weight": [WIDTH, WIDTH], "b.weight": [HEADS, WIDTH], "a.weight": [HEADS, WIDTH],
             "norm.weight": [HEAD_DIM], "out.weight": [WIDTH, WIDTH]}
    latent = {"query": [WIDTH, WIDTH], "squeeze": [HEAD_DIM, WIDTH], "widen.weight": [3 * WIDTH, HEAD_DIM],
              "out": [WIDTH, 2 * WIDTH]}
    sums = {"in": [2 * WIDTH, WIDTH], "out": [WIDTH, WIDTH]}
    mlp = {"mlp.up": [4 * WIDTH, WIDTH], "mlp.down": [WIDTH, 4 * WIDTH]}
    return gpt_shapes(256, [{"attention." + name: shape for name, shape in mixer.items()} | mlp
                            for mixer in (delta, latent, sums)])


def hybrid_loss(w, tokens, targets):
    def norm(x):
        return functional.rms_norm(x, x.shape[-1:], eps=1e-6)

    def delta(w, x, name):
        config = Qwen3_5TextConfig(hidden_size=WIDTH, linear_num_key_heads=HEADS, linear_num_value_heads=HEADS,
                                   linear_key_head_dim=HEAD_DIM, linear_value_head_dim=HEAD_DIM)
        names = {"conv1d.weight": "conv.weight", "A_log": "a_log", "dt_bias": "dt_bias", "norm.weight": "norm.weight",
                 "out_proj.weight": "out.weight",
                 **{f"in_proj_{p}.weight": f"{p}.weight" for p in ("qkv", "z", "b", "a")}}
        return call_with(Qwen3_5GatedDeltaNet(config, 0), w, name, names, x)

    def latent(w, x, name):
        kv = linear(w, norm(linear(w, x, name + "squeeze")), name + "widen").unflatten(-1, (HEADS, -1))
        q = linear(w, x, name + "query").unflatten(-1, (HEADS, -1))
        return linear(w, attend(q, kv[..., :HEAD_DIM], kv[..., HEAD_DIM:]), name + "out")

    def sums(w, x, name):
        gate, value = linear(w, x, name + "in").chunk(2, -1)
        return linear(w, norm((functional.silu(gate) * value).cumsum(1)), name + "out")

    def mlp(w, x, name):
        return linear(w, functional.gelu(linear(w, x, name + "up"), approximate="tanh"), name + "down")

    return gpt_loss(w, tokens, targets, [(delta, mlp), (latent, mlp), (sums, mlp)])


@pytest.mark.parametrize("preset, shapes, twin", [("modern-tiny", modern_shapes, modern_loss),
                                                  ("experts-tiny", experts_shapes, experts_loss),
                                                  ("hybrid-tiny", hybrid_shapes, hybrid_loss)])
def test_loss_and_gradients(preset, shapes, twin, build_dir, run, tmp_path):
    torch.manual_seed(0)
    weights = {name: torch.randn(shape) * 0.15 + name.endswith(("norm.weight", "gate", "gates"))
               for name, shape in shapes().items()}
    weights |= {name: 5 * weights[name] for name in weights.keys() & {"head.weight"}}  # so that the cap bites
    tokens, targets = torch.randint(VOCAB, (2, 3, LENGTH))
    targets[0, :5] = -100
    buffers = {name.replace("weight", "shares"): SHARES.clone() for name in weights if name.endswith("router.weight")}
    save_file(weights | buffers, tmp_path / "weights")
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
