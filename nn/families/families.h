// The library's families. Each is the file of its name, and may be derived from.
#pragma once

#include <widegrad/nn/family.h>

namespace wg::nn::families {

/// What most families share: Llama's keys and names, with no biases.
Family like_llama();

Family gpt2(), llama(), qwen2(), qwen3(), mistral();
Family gemma3_text(), granite(), lfm2(), ministral3(), olmo2(), olmo3(), phi3(), qwen3_moe(), qwen3_5_text(),
    qwen3_5_moe_text(), smollm3();

/// Those whose models are Gpts. An export takes the first that has its model.
inline std::vector<Family> of_gpt() { return {gpt2(), llama(), qwen2(), qwen3(), mistral()}; }

/// Those that are architectures of their own.
inline std::vector<Family> others() {
  return {gemma3_text(), granite(),   lfm2(),         ministral3(),       olmo2(),  olmo3(),
          phi3(),        qwen3_moe(), qwen3_5_text(), qwen3_5_moe_text(), smollm3()};
}

}  // namespace wg::nn::families
