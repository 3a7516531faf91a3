// Ministral 3: Mistral with YaRN, whose queries grow with each further span of the original context.
#include <widegrad/autograd/ops.h>
#include <widegrad/nn/families/families.h>

namespace wg::nn::families {
namespace {

constexpr const char* kGrowthKey = "llama_4_scaling_beta";
constexpr const char* kSpanKey = "original_max_position_embeddings";

class MinistralAttention : public CausalSelfAttention {
 public:
  MinistralAttention(const AttentionOptions& options, float growth, int64_t span)
      : CausalSelfAttention(options), growth_(growth), span_(span) {}

  bool supports_documents() const override { return true; }

 private:
  Variable mix(Variable qkv, const AttentionContext& context) override {
    const int64_t end = context.start + qkv.size(1);
    if (end <= span_) return CausalSelfAttention::mix(qkv, context);
    const Variable positions = context.positions(qkv);
    // The whole spans before a position are the multiples of the span that it has reached.
    const Variable borders =
        (Variable(arange((end - 1) / span_, DType::int32, qkv.device())) + 1) * float(span_);
    const Variable reached = ge(reshape(positions, positions.shape().inserted(-1, 1)), borders);
    const Variable scale = log(sum(cast(reached, DType::fp32), -1, /*keep_dim=*/true) + 1) * growth_ + 1;
    const auto [q, k, v] = parts_of(qkv);
    return CausalSelfAttention::mix(concat({cast(q * scale, q.dtype()), k, v}, 2), context);
  }

  float growth_;
  int64_t span_;
};

}  // namespace

Family ministral3() {
  Family family = like_llama().derive("ministral3", "Ministral3ForCausalLM",
                                      {{"vocab_size", 131072},
                                       {"max_position_embeddings", 262144},
                                       {"num_hidden_layers", 34},
                                       {"num_key_value_heads", 8},
                                       {"head_dim", 128},
                                       {"intermediate_size", 14336},
                                       {"rms_norm_eps", 1e-5},
                                       {"sliding_window", {}},
                                       {"pad_token_id", 11},
                                       {kGrowthKey, 0.1},
                                       {kSpanKey, 16384}});
  family.rope_keys = {kGrowthKey, kSpanKey};
  family.wrapper = {.type = "mistral3", .ties_embeddings = true, .head_inside = true};
  family.other_parts = {"vision_tower", "multi_modal_projector"};

  family.read = [](ConfigKeys& file) {
    file.take(kGrowthKey);  // it counts only within RoPE's object
    if (file.has("rope_parameters") || file.has("rope_scaling")) return;
    file.set("rope_parameters", Json::object({{"rope_type", "yarn"},
                                              {"rope_theta", 1e6},
                                              {"factor", 16},
                                              {kSpanKey, 16384},
                                              {"mscale", 1},
                                              {"mscale_all_dim", 1}}));
  };
  family.settle = [](FamilyConfig& c) {
    // config.json has one key for the span and for a scaling's original context.
    const Json scaling = c.rope_scaling ? to_json(*c.rope_scaling, Spelling::transformers) : Json::object({});
    if (scaling.has(kSpanKey)) c.set(kSpanKey, scaling[kSpanKey]);
  };
  family.block = [](const FamilyConfig& c, int64_t /*layer*/, BlockOptions block) {
    block.make_attention = [&](const AttentionOptions& options) {
      return std::make_unique<MinistralAttention>(options, c.at(kGrowthKey).as<float>(),
                                                  c.count(kSpanKey, 1, GptConfig::kMaxContextLength));
    };
    return std::make_unique<Block>(block);
  };
  return family;
}

}  // namespace wg::nn::families
