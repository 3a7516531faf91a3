// Mistral: Llama with a window, and without biases.
#include <algorithm>

#include <widegrad/nn/families/families.h>

namespace wg::nn::families {

Family mistral() {
  Family family = like_llama().derive("mistral", "MistralForCausalLM",
                                      {{"max_position_embeddings", 131072},
                                       {"num_key_value_heads", 8},
                                       {"intermediate_size", 14336},
                                       {"sliding_window", 4096},
                                       {"layer_types", {}}});
  family.settle = [](FamilyConfig& c) {
    c.settle_layer_types("sliding_attention", [&](int64_t /*layer*/) { return c.has_window(); });
    if (std::ranges::count(c.windowed, true) == 0) c.sliding_window = GptConfig::kWholeWindow;
  };
  // transformers takes a Mistral that has the key for a model of another class.
  family.write = [](ConfigKeys& file) {
    if (file.at("layer_types").dump().find("full_attention") == std::string::npos) file.take("layer_types");
  };
  return family;
}

}  // namespace wg::nn::families
