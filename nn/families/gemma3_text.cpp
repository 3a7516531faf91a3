// Gemma 3: a norm before and after each branch, gains of 1 + weight, GeGLU, and a window in five layers of
// six.
#include <cmath>

#include <widegrad/nn/families/families.h>

namespace wg::nn::families {
namespace {

class GemmaBlock : public Block {
 public:
  explicit GemmaBlock(const BlockOptions& o)
      : Block(o),
        after_attention_(add_module<Norm>("attention_out_norm", o.attention.width, o.norm)),
        after_mlp_(add_module<Norm>("mlp_out_norm", o.mlp.width, o.norm)) {}

  Residual forward(Residual x, const AttentionContext& context) override {
    x += dropout_(after_attention_(attention_(attention_norm_(x), context)));
    x += dropout_(after_mlp_(mlp_(mlp_norm_(x))));
    return x;
  }

 private:
  Norm &after_attention_, &after_mlp_;
};

}  // namespace

Family gemma3_text() {
  Family family = like_llama().derive("gemma3_text", "Gemma3ForCausalLM",
                                      {{"vocab_size", 262208},
                                       {"max_position_embeddings", 131072},
                                       {"num_hidden_layers", 26},
                                       {"hidden_size", 2304},
                                       {"num_attention_heads", 8},
                                       {"num_key_value_heads", 4},
                                       {"head_dim", 256},
                                       {"intermediate_size", 9216},
                                       {"tie_word_embeddings", true},
                                       {"attention_bias", false},
                                       {"pad_token_id", 0},
                                       {"rope_theta", 1e6},
                                       {"local_rope_theta", 1e4},
                                       {"local_rope_scaling", {}},
                                       {"sliding_window", 4096},
                                       {"sliding_window_pattern", 6},
                                       {"layer_types", {}},
                                       {"query_pre_attn_scalar", 256},
                                       {"final_logit_softcapping", {}}});
  family.only = {{"hidden_activation", {"gelu_pytorch_tanh", "gelu_new"}},
                 {"attn_logit_softcapping", {Json()}},
                 {"use_bidirectional_attention", {false}}};
  family.base.activation = Activation::geglu;
  family.name({{"attention_out_norm", "post_attention_layernorm"},
               {"mlp_norm", "pre_feedforward_layernorm"},
               {"mlp_out_norm", "post_feedforward_layernorm"}});
  family.wrapper = {.type = "gemma3", .ties_embeddings = true, .head_inside = true};
  family.other_parts = {"vision_tower", "multi_modal_projector"};

  family.read = [](ConfigKeys& file) { file.rename("rope_local_base_freq", "local_rope_theta"); };
  family.write = [](ConfigKeys& file) {
    file.rename("local_rope_theta", "rope_local_base_freq");
    if (file.has("final_logit_softcapping"))
      file.set("final_logit_softcapping", file.positive("final_logit_softcapping"));
  };
  family.settle = [](FamilyConfig& c) {
    c.require_multiple("width", "heads");
    c.settle_layer_types("sliding_attention",
                         [&](int64_t layer) { return (layer + 1) % c.count("sliding_window_pattern") != 0; });
    if (c.has("wrapper") && c.has("final_logit_softcapping"))
      c.reject("final_logit_softcapping",
               "is set, and transformers applies it only to a text model that stands alone");
  };
  family.block = [](const FamilyConfig& c, int64_t /*layer*/, BlockOptions block) {
    block.norm.offset = true;
    block.attention.qk_norm = block.norm;
    block.attention.attend.scale = float(1 / std::sqrt(c.positive("query_pre_attn_scalar")));
    return std::make_unique<GemmaBlock>(block);
  };
  family.ends = [](const FamilyConfig& c, DecoderOptions& model) {
    model.norm.offset = true;
    model.embedding_scale = std::sqrt(float(c.width));
    if (c.has("final_logit_softcapping")) model.soft_cap = float(c.positive("final_logit_softcapping"));
  };
  return family;
}

}  // namespace wg::nn::families
