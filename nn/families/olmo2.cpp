// OLMo 2: norms after the branches and none before, and one norm over all heads for q and for k.
#include <widegrad/autograd/ops.h>
#include <widegrad/nn/families/families.h>

namespace wg::nn::families {
namespace {

class OlmoAttention : public CausalSelfAttention {
 public:
  OlmoAttention(const AttentionOptions& o, const NormOptions& norm)
      : CausalSelfAttention(o),
        q_norm_(add_module<Norm>("q_norm", o.heads * o.head_dim, norm)),
        k_norm_(add_module<Norm>("k_norm", o.kv_heads * o.head_dim, norm)) {}

  bool supports_documents() const override { return true; }

 private:
  Variable mix(Variable qkv, const AttentionContext& context) override {
    const auto [q, k, v] = parts_of(qkv);
    return CausalSelfAttention::mix(concat({q_norm_(q), k_norm_(k), v}, 2), context);
  }

  Norm &q_norm_, &k_norm_;
};

class OlmoBlock : public Block {
 public:
  using Block::Block;

  Residual forward(Residual x, const AttentionContext& context) override {
    x += dropout_(attention_norm_(attention_(x.value(), context)));
    x += dropout_(mlp_norm_(mlp_(x.value())));
    return x;
  }
};

}  // namespace

Family olmo2() {
  Family family = like_llama().derive(
      "olmo2", "Olmo2ForCausalLM",
      {{"vocab_size", 50304}, {"rms_norm_eps", 1e-5}, {"attention_bias", false}, {"pad_token_id", 1}});
  family.name({{"attention_norm", "post_attention_layernorm"}, {"mlp_norm", "post_feedforward_layernorm"}});
  family.block = [](const FamilyConfig& /*config*/, int64_t /*layer*/, BlockOptions block) {
    block.make_attention = [norm = block.norm](const AttentionOptions& options) {
      return std::make_unique<OlmoAttention>(options, norm);
    };
    return std::make_unique<OlmoBlock>(block);
  };
  return family;
}

}  // namespace wg::nn::families
