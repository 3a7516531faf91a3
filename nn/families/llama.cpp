// Llama: RoPE, RMSNorm, SwiGLU and grouped queries.
#include <widegrad/nn/families/families.h>

namespace wg::nn::families {

Family like_llama() {
  return {.keys = {{"vocab_size", 32000},
                   {"max_position_embeddings", 2048},
                   {"num_hidden_layers", 32},
                   {"hidden_size", 4096},
                   {"num_attention_heads", 32},
                   {"num_key_value_heads", {}},
                   {"head_dim", {}},
                   {"intermediate_size", 11008},
                   {"rms_norm_eps", 1e-6},
                   {"rope_theta", 1e4},
                   {"rope_scaling", {}},
                   {"tie_word_embeddings", false},
                   {"initializer_range", 0.02}},
          .only = {{"hidden_act", {"silu", "swish"}}},
          .base = {.norm = NormKind::rms,
                   .activation = Activation::swiglu,
                   .positions = Positions::rotary,
                   .qkv_bias = false,
                   .out_bias = false,
                   .mlp_bias = false},
          .names = {{"token_embedding", "embed_tokens"},
                    {"attention_norm", "input_layernorm"},
                    {"attention.qkv.q", "self_attn.q_proj"},
                    {"attention.qkv.k", "self_attn.k_proj"},
                    {"attention.qkv.v", "self_attn.v_proj"},
                    {"attention.q_norm", "self_attn.q_norm"},
                    {"attention.k_norm", "self_attn.k_norm"},
                    {"attention.out", "self_attn.o_proj"},
                    {"mlp_norm", "post_attention_layernorm"},
                    {"mlp.up.gate", "mlp.gate_proj"},
                    {"mlp.up.up", "mlp.up_proj"},
                    {"mlp.down", "mlp.down_proj"},
                    {"final_norm", "norm"}}};
}

Family llama() {
  Family family =
      like_llama().derive("llama", "LlamaForCausalLM", {{"attention_bias", false}, {"mlp_bias", false}});
  family.settle = [](FamilyConfig& c) { c.require_multiple("width", "heads"); };
  return family;
}

}  // namespace wg::nn::families
