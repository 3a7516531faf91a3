// Qwen3: Qwen2 with a norm on each head's q and k, in place of the biases.
#include <widegrad/nn/families/families.h>

namespace wg::nn::families {

Family qwen3() {
  Family family = qwen2().derive("qwen3", "Qwen3ForCausalLM", {{"head_dim", 128}, {"attention_bias", false}});
  family.base.qkv_bias = false;
  family.base.qk_norm = true;
  return family;
}

}  // namespace wg::nn::families
