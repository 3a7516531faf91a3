// Qwen2: Llama with biases on q, k and v, and any window on the later layers.
#include <algorithm>

#include <widegrad/nn/families/families.h>

namespace wg::nn::families {

Family qwen2() {
  Family family = like_llama().derive("qwen2", "Qwen2ForCausalLM",
                                      {{"vocab_size", 151936},
                                       {"max_position_embeddings", 32768},
                                       {"intermediate_size", 22016},
                                       {"sliding_window", 4096},
                                       {"max_window_layers", 28},
                                       {"layer_types", {}}});
  family.base.qkv_bias = true;
  family.read = [](ConfigKeys& file) {
    if (!file.take("use_sliding_window", false).as<bool>()) file.set("sliding_window", {});
  };
  family.write = [](ConfigKeys& file) {
    file.set("use_sliding_window", file.has("sliding_window"));
    if (!file.has("layer_types")) file.take("layer_types");
  };
  family.settle = [](FamilyConfig& c) {
    c.settle_layer_types("sliding_attention", [&](int64_t layer) {
      return c.has_window() && layer >= c.count("max_window_layers", 0);
    });
    if (std::ranges::count(c.windowed, true) == 0) c.sliding_window = 0;
  };
  return family;
}

}  // namespace wg::nn::families
