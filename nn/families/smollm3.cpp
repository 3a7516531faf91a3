// SmolLM3: Llama in which some layers have no positions, and may have a window.
#include <widegrad/nn/families/families.h>

namespace wg::nn::families {

Family smollm3() {
  Family family = qwen2().derive("smollm3", "SmolLM3ForCausalLM",
                                 {{"vocab_size", 128256},
                                  {"num_hidden_layers", 36},
                                  {"hidden_size", 2048},
                                  {"num_attention_heads", 16},
                                  {"num_key_value_heads", 4},
                                  {"intermediate_size", 11008},
                                  {"rope_theta", 2e6},
                                  {"tie_word_embeddings", true},
                                  {"attention_bias", false},
                                  {"mlp_bias", false},
                                  {"sliding_window", {}},
                                  {"pad_token_id", 128004},
                                  {"no_rope_layers", {}},
                                  {"no_rope_layer_interval", 4}});
  family.keys.erase("max_window_layers");
  family.base.qkv_bias = false;

  // In spite of its name, the list has a 1 for each layer that has RoPE.
  static const auto turns = [](const FamilyConfig& c, int64_t layer) {
    return c.per_layer("no_rope_layers").at(layer).as_integer(0, 1) == 1;
  };
  family.settle = [](FamilyConfig& c) {
    if (!c.has("no_rope_layers")) {
      std::vector<int> usual(c.layers);
      for (int64_t i = 0; i < c.layers; ++i)
        usual[i] = (i + 1) % c.count("no_rope_layer_interval") != 0 ? 1 : 0;
      c.set("no_rope_layers", usual);
    }
    c.settle_layer_types("sliding_attention",
                         [&](int64_t layer) { return c.has_window() && !turns(c, layer); });
  };
  family.block = [](const FamilyConfig& c, int64_t layer, BlockOptions block) {
    block.attention.rotary = turns(c, layer);
    return std::make_unique<Block>(block);
  };
  return family;
}

}  // namespace wg::nn::families
