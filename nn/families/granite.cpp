// Granite: Llama with four scalars.
#include <widegrad/autograd/ops.h>
#include <widegrad/nn/families/families.h>

namespace wg::nn::families {
namespace {

class GraniteBlock : public Block {
 public:
  GraniteBlock(const BlockOptions& options, float scale) : Block(options), scale_(scale) {}

  Residual forward(Residual x, const AttentionContext& context) override {
    x += dropout_(attention_(attention_norm_(x), context)) * scale_;
    x += dropout_(mlp_(mlp_norm_(x))) * scale_;
    return x;
  }

 private:
  float scale_;
};

}  // namespace

Family granite() {
  Family family = like_llama().derive("granite", "GraniteForCausalLM",
                                      {{"attention_bias", false},
                                       {"mlp_bias", false},
                                       {"embedding_multiplier", 1.0},
                                       {"attention_multiplier", 1.0},
                                       {"residual_multiplier", 1.0},
                                       {"logits_scaling", 1.0}});
  family.block = [](const FamilyConfig& c, int64_t /*layer*/, BlockOptions block) {
    block.attention.attend.scale = float(c.positive("attention_multiplier"));
    return std::make_unique<GraniteBlock>(block, float(c.positive("residual_multiplier")));
  };
  family.ends = [](const FamilyConfig& c, DecoderOptions& model) {
    model.embedding_scale = float(c.positive("embedding_multiplier"));
    model.logit_scale = float(1 / c.positive("logits_scaling"));
  };
  return family;
}

}  // namespace wg::nn::families
