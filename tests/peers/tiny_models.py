"""Small random models of each family, as transformers makes them."""

import copy

import torch
import transformers

VOCAB = 101
LLAMA3_ROPE = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0,
                   original_max_position_embeddings=128)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=256, rope_theta=300.0)
SIZES = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2,
             intermediate_size=72, max_position_embeddings=1024)
ONE_WINDOW = dict(sliding_window=5, layer_types=["sliding_attention", "full_attention"])
# A random DeltaNet's results may be near zero, where a norm with the usual epsilon magnifies rounding on both sides.
DELTA = dict(head_dim=16, rms_norm_eps=1e-2, layer_types=["linear_attention", "full_attention"],
             linear_num_key_heads=2, linear_num_value_heads=4,
             linear_key_head_dim=8, linear_value_head_dim=12, linear_conv_kernel_dim=3,
             rope_parameters=dict(rope_type="default", rope_theta=100.0, partial_rotary_factor=0.5,
                                  mrope_section=[2, 1, 1], mrope_interleaved=True))
EXPERTS = dict(num_experts=5, num_experts_per_tok=2, moe_intermediate_size=24)
PLAIN_ROPE = dict(rope_type="default", rope_theta=50.0)


def long_rope(pairs, original):
    return dict(rope_type="longrope", rope_theta=100.0, original_max_position_embeddings=original,
                short_factor=[1 + i / 4 for i in range(pairs)], long_factor=[2.0 + i for i in range(pairs)])


# One of each model type, by its name.
TYPES = {
    "gpt2": dict(n_embd=48, n_layer=2, n_head=3, n_positions=64, layer_norm_epsilon=1e-3,
                 attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0),
    "llama": dict(SIZES, head_dim=16, rope_parameters=dict(LLAMA3_ROPE, rope_theta=5000.0)),
    "mistral": dict(SIZES, head_dim=16, sliding_window=5),
    "qwen2": dict(SIZES, rms_norm_eps=1e-3, tie_word_embeddings=True),
    "qwen3": dict(SIZES, head_dim=16, rope_parameters=dict(rope_type="default", rope_theta=1e6)),
    "qwen3_moe": dict(SIZES, **EXPERTS, head_dim=16, norm_topk_prob=True, num_hidden_layers=3, mlp_only_layers=[1]),
    "qwen3_5_text": dict(SIZES, **DELTA, tie_word_embeddings=True),
    "qwen3_5_moe_text": dict(SIZES, **DELTA, **EXPERTS, shared_expert_intermediate_size=20),
    "gemma3_text": dict(SIZES, **ONE_WINDOW, head_dim=16, query_pre_attn_scalar=10, rope_parameters=dict(
        full_attention=dict(rope_type="linear", factor=8.0, rope_theta=1e4), sliding_attention=PLAIN_ROPE)),
    "smollm3": dict(SIZES, no_rope_layer_interval=2, pad_token_id=7),
    "olmo2": dict(SIZES),
    "olmo3": dict(SIZES, **ONE_WINDOW, rope_parameters=dict(
        full_attention=dict(YARN, attention_factor=1.2, beta_fast=16.0, beta_slow=2.0), sliding_attention=PLAIN_ROPE)),
    "phi3": dict(SIZES, pad_token_id=7, sliding_window=9, original_max_position_embeddings=20,
                 rope_parameters=dict(long_rope(3, 20), partial_rotary_factor=0.75)),
    "granite": dict(SIZES, embedding_multiplier=3.0, attention_multiplier=0.2, residual_multiplier=0.6,
                    logits_scaling=2.0),
    "ministral3": dict(SIZES, head_dim=16, rope_parameters=dict(
        YARN, original_max_position_embeddings=7, llama_4_scaling_beta=0.3, mscale=1.0, mscale_all_dim=1.0)),
    "lfm2": dict(SIZES, full_attn_idxs=[1], block_multiple_of=32),
}
MODELS = {name: (name, fields) for name, fields in TYPES.items()} | {
    "llama-biases": ("llama", dict(SIZES, attention_bias=True, mlp_bias=True, tie_word_embeddings=True)),
    "llama-longrope": ("llama", dict(SIZES, rope_parameters=long_rope(4, 64))),
    "mistral-no-window": ("mistral", dict(SIZES, sliding_window=None, rope_parameters=dict(YARN, truncate=False))),
    "qwen2-window": ("qwen2", dict(SIZES, use_sliding_window=True, sliding_window=5, max_window_layers=1,
                                   rope_parameters=dict(rope_type="linear", factor=3.0, rope_theta=1e4))),
    "qwen3-yarn": ("qwen3", dict(SIZES, head_dim=16, rope_parameters=dict(YARN, mscale=2.0, mscale_all_dim=0.5))),
    "gemma3-capped": ("gemma3_text", dict(TYPES["gemma3_text"], final_logit_softcapping=1.5, attention_bias=True)),
    "lfm2-biases": ("lfm2", dict(TYPES["lfm2"], conv_bias=True, conv_L_cache=4)),
    "smollm3-window": ("smollm3", dict(TYPES["smollm3"], use_sliding_window=True, sliding_window=5)),
}

# The wrappers: the text model's type, and the other keys.
TOWER = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28,
             patch_size=14)
QWEN_TOWER = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32,
                  num_position_embeddings=16)
WRAPPERS = {
    "qwen3_5": ("qwen3_5_text", dict(vision_config=QWEN_TOWER, tie_word_embeddings=True)),
    "qwen3_5_moe": ("qwen3_5_moe_text", dict(vision_config=QWEN_TOWER)),
    "gemma3": ("gemma3_text", dict(vision_config=dict(TOWER, vision_use_head=False), mm_tokens_per_image=4)),
    "mistral3": ("ministral3", dict(vision_config=dict(TOWER, head_dim=8), tie_word_embeddings=False)),
}


def tiny_config(model_type, fields, vocab=VOCAB):
    return transformers.AutoConfig.for_model(model_type, vocab_size=vocab, bos_token_id=1, eos_token_id=2,
                                             **copy.deepcopy(fields))


def model_class(config):
    wrapped = config.model_type in WRAPPERS
    return transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM


def randomized(config):
    """Biases and gains are random too, so that one read into the wrong place shows."""
    torch.manual_seed(0)
    model = model_class(config).from_config(config)
    for key, parameter in model.named_parameters():
        is_gain = parameter.dim() == 1 and key.endswith("weight") and bool(parameter.any())
        torch.nn.init.normal_(parameter, mean=float(is_gain), std=0.15)
    return model


def random_model(name, vocab=VOCAB):
    if name not in WRAPPERS:
        return randomized(tiny_config(*MODELS[name], vocab))
    text, fields = WRAPPERS[name]
    text_config = tiny_config(text, TYPES[text], vocab).to_dict()
    return randomized(transformers.AutoConfig.for_model(name, text_config=text_config, **copy.deepcopy(fields)))


def load(folder):
    """With every tensor that the model needs, and no other."""
    auto = model_class(transformers.AutoConfig.from_pretrained(folder))
    model, report = auto.from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    assert not any(report.values()), report
    return model
