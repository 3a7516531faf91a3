// LFM2: most layers have a short convolution between two gates, in the place of attention.
#include <widegrad/autograd/ops.h>
#include <widegrad/core/allocator.h>
#include <widegrad/nn/families/families.h>
#include <widegrad/nn/recurrent.h>

namespace wg::nn::families {
namespace {

class ShortConvolution : public AttentionLayer {
 public:
  ShortConvolution(const AttentionOptions& o, int64_t taps, bool bias)
      : weight_(add_parameter("taps.weight", {o.width, 1, taps}, o.init)),
        bias_(bias ? add_parameter("taps.bias", {o.width}, Init::constant(0)) : Variable()),
        in_(add_module<Linear>("in", o.width, 3 * o.width,
                               {bias, o.init, {{"b", o.width}, {"c", o.width}, {"x", o.width}}})),
        out_(add_module<Linear>("out", o.width, o.width, {bias, o.out_init})) {}

  Variable forward(const Variable& x, const AttentionContext& context) override {
    const Variable all = in_(x);
    const auto third = [&](int64_t i) { return slice(all, 2, i * x.size(2), (i + 1) * x.size(2)); };
    const Variable mixed = convolve(third(0) * third(2), weight_, context);
    return out_(third(1) * (bias_.defined() ? mixed + bias_ : mixed));
  }
  bool supports_cache() const override { return true; }
  bool supports_documents() const override { return true; }

 private:
  Variable weight_, bias_;
  Linear &in_, &out_;
};

/// The MLP's true width, of which the file has the ingredients.
int64_t take_lfm2_mlp_width(ConfigKeys& file) {
  file.set("intermediate_size", file.take("block_ff_dim", file.take("intermediate_size", 12288)));
  file.values.insert({{"block_ffn_dim_multiplier", 1}, {"block_multiple_of", 256}});
  const int64_t width = file.count("intermediate_size");
  if (!file.take("block_auto_adjust_ff_dim", true).as<bool>()) return width;
  const int64_t two_thirds = 2 * width / 3;
  if (!file.has("block_ffn_dim_multiplier")) return two_thirds;
  const double scaled = file.positive("block_ffn_dim_multiplier") * double(two_thirds);
  if (scaled < 1 || scaled > GptConfig::kMaxWidth)
    file.reject("block_ffn_dim_multiplier", "makes an MLP too narrow or too wide");
  return round_up(int64_t(scaled), file.count("block_multiple_of"));
}

}  // namespace

Family lfm2() {
  Family family = like_llama().derive("lfm2", "Lfm2ForCausalLM",
                                      {{"vocab_size", 65536},
                                       {"max_position_embeddings", 128000},
                                       {"hidden_size", 2560},
                                       {"num_key_value_heads", 8},
                                       {"intermediate_size", 8192},
                                       {"rms_norm_eps", 1e-5},
                                       {"rope_theta", 1e6},
                                       {"tie_word_embeddings", true},
                                       {"pad_token_id", 0},
                                       {"layer_types", {}},
                                       {"full_attn_idxs", {}},
                                       {"conv_L_cache", 3},
                                       {"conv_bias", false}});
  family.only = {{"block_use_swiglu", {true}}};
  family.base.qk_norm = true;
  family.name({{"attention_norm", "operator_norm"},
               {"attention.q_norm", "self_attn.q_layernorm"},
               {"attention.k_norm", "self_attn.k_layernorm"},
               {"attention.out", "self_attn.out_proj"},
               {"conv.in", "conv.in_proj"},
               {"conv.taps", "conv.conv"},
               {"conv.out", "conv.out_proj"},
               {"mlp_norm", "ffn_norm"},
               {"mlp.up.gate", "feed_forward.w1"},
               {"mlp.up.up", "feed_forward.w3"},
               {"mlp.down", "feed_forward.w2"},
               {"final_norm", "embedding_norm"}});

  family.read = [](ConfigKeys& file) {
    file.set("intermediate_size", take_lfm2_mlp_width(file));
    file.set("rms_norm_eps", file.take("norm_eps"));
    file.rename("tie_embedding", "tie_word_embeddings");
  };
  family.write = [](ConfigKeys& file) {
    file.set("block_ff_dim", file.at("intermediate_size"));
    file.set("block_auto_adjust_ff_dim", false);
    file.rename("rms_norm_eps", "norm_eps");
  };
  family.settle = [](FamilyConfig& c) {
    c.settle_layer_types(
        "conv", [&](int64_t layer) { return c.has("full_attn_idxs") && !c.lists("full_attn_idxs", layer); });
  };
  family.block = [](const FamilyConfig& c, int64_t layer, BlockOptions block) {
    if (!c.is_full_attention(layer)) {
      block.attention_name = "conv";
      block.make_attention = [&](const AttentionOptions& options) {
        return std::make_unique<ShortConvolution>(options, c.count("conv_L_cache", 1, 4096),
                                                  c.flag("conv_bias"));
      };
    }
    return std::make_unique<Block>(block);
  };
  return family;
}

}  // namespace wg::nn::families
