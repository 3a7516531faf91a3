// OLMo 3: OLMo 2 in which three layers of four have a window, and a RoPE of their own.
#include <widegrad/nn/families/families.h>

namespace wg::nn::families {

Family olmo3() {
  constexpr double kTheta = 5e5;
  Family family = olmo2().derive("olmo3", "Olmo3ForCausalLM",
                                 {{"rope_theta", kTheta},
                                  {"local_rope_theta", kTheta},
                                  {"local_rope_scaling", {}},
                                  {"sliding_window", 4096},
                                  {"layer_types", {}}});
  family.read = [](ConfigKeys& file) {
    if (file.has("rope_theta") && !file.has("rope_parameters") && file.positive("rope_theta") != kTheta) {
      file.reject("rope_theta",
                  "is for all layers in transformers 4, and for the full ones in 5; give rope_parameters for "
                  "full_attention and for sliding_attention");
    }
  };
  family.write = [](ConfigKeys& file) { file.take("local_rope_theta"); };
  family.settle = [](FamilyConfig& c) {
    c.settle_layer_types("sliding_attention", [](int64_t layer) { return (layer + 1) % 4 != 0; });
  };
  return family;
}

}  // namespace wg::nn::families
