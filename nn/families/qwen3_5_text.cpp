// Qwen3.5: a gated DeltaNet in three layers of four, gated attention in the rest, and gains of 1 + weight.
#include <widegrad/autograd/ops.h>
#include <widegrad/nn/families/families.h>
#include <widegrad/nn/recurrent.h>

namespace wg::nn::families {
namespace {

/// Each head's rows of q are followed by as many for a gate on its result.
class GatedAttention : public CausalSelfAttention {
 public:
  explicit GatedAttention(const AttentionOptions& options) : CausalSelfAttention(options, 2) {}

  bool supports_documents() const override { return true; }

 private:
  Variable mix(Variable qkv, const AttentionContext& context) override {
    const auto [both, k, v] = parts_of(qkv);
    const int64_t size = options().head_dim;
    const Variable heads = reshape(both, {qkv.size(0), qkv.size(1), -1, 2 * size});
    const auto half = [&](int64_t i) {
      return reshape(slice(heads, 3, i * size, (i + 1) * size), qkv.shape().with(2, -1));
    };
    return CausalSelfAttention::mix(concat({half(0), k, v}, 2), context) * sigmoid(half(1));
  }
};

DeltaNetOptions delta_net_options(const FamilyConfig& c, const AttentionOptions& attention) {
  c.require_multiple("linear_num_value_heads", "linear_num_key_heads");
  const auto size = [&](const char* key) { return c.count(key, 1, GptConfig::kMaxHeadDim); };
  return {.key_heads = size("linear_num_key_heads"),
          .key_dim = size("linear_key_head_dim"),
          .heads = size("linear_num_value_heads"),
          .value_dim = size("linear_value_head_dim"),
          .conv_width = size("linear_conv_kernel_dim"),
          .epsilon = float(c.norm_epsilon),
          .init = attention.init,
          .out_init = attention.out_init};
}

}  // namespace

Family qwen3_5_text() {
  Family family = like_llama().derive("qwen3_5_text", "Qwen3_5ForCausalLM",
                                      {{"vocab_size", 248320},
                                       {"max_position_embeddings", 32768},
                                       {"num_attention_heads", 16},
                                       {"num_key_value_heads", 4},
                                       {"head_dim", 256},
                                       {"intermediate_size", 12288},
                                       {"attention_bias", false},
                                       {"partial_rotary_factor", 0.25},
                                       {"layer_types", {}},
                                       {"full_attention_interval", 4},
                                       {"linear_num_key_heads", 16},
                                       {"linear_key_head_dim", 128},
                                       {"linear_num_value_heads", 32},
                                       {"linear_value_head_dim", 128},
                                       {"linear_conv_kernel_dim", 4},
                                       {"mrope_section", {}},
                                       {"mrope_interleaved", {}}});
  // They share the pairs out among three axes, on all of which a text has the same position.
  family.rope_keys = {"mrope_section", "mrope_interleaved"};
  family.only["attn_output_gate"] = {true};
  family.name({{"delta.qkv", "linear_attn.in_proj_qkv"},
               {"delta.z", "linear_attn.in_proj_z"},
               {"delta.b", "linear_attn.in_proj_b"},
               {"delta.a", "linear_attn.in_proj_a"},
               {"delta.conv", "linear_attn.conv1d"},
               {"delta.a_log", "linear_attn.A_log"},
               {"delta.dt_bias", "linear_attn.dt_bias"},
               {"delta.norm", "linear_attn.norm"},
               {"delta.out", "linear_attn.out_proj"}});
  family.wrapper = {.type = "qwen3_5"};
  family.other_parts = {"visual", "mtp"};
  family.presets = {{"qwen3.5-0.8b-shape",
                     {{"context_length", 262144},
                      {"layers", 24},
                      {"width", 1024},
                      {"heads", 8},
                      {"kv_heads", 2},
                      {"mlp_width", 3584},
                      {"linear_num_value_heads", 16},
                      {"rope_theta", 1e7},
                      {"tie_embeddings", true}}}};

  family.settle = [](FamilyConfig& c) {
    c.settle_layer_types("linear_attention", [&](int64_t layer) {
      return (layer + 1) % c.count("full_attention_interval") != 0;
    });
  };
  family.block = [](const FamilyConfig& c, int64_t layer, BlockOptions block) {
    block.norm.offset = true;
    block.attention.qk_norm = block.norm;
    block.make_attention = [](const AttentionOptions& options) {
      return std::make_unique<GatedAttention>(options);
    };
    if (!c.is_full_attention(layer)) {
      block.attention_name = "delta";
      block.make_attention = [&](const AttentionOptions& options) {
        return std::make_unique<GatedDeltaNet>(c.width, delta_net_options(c, options));
      };
    }
    return std::make_unique<Block>(block);
  };
  family.ends = [](const FamilyConfig& /*config*/, DecoderOptions& model) { model.norm.offset = true; };
  return family;
}

}  // namespace wg::nn::families
