// Tiny models of each family, and tokens for them.
#pragma once

#include <array>
#include <map>

#include <widegrad/autograd/modes.h>
#include <widegrad/kernels/random.h>
#include <widegrad/nn/architecture.h>
#include <widegrad/nn/gpt.h>

#include "tests/support/testing.h"

namespace wg::testing {

/// The vocabulary is not a multiple of 8, so that the loss has to pad its logits.
inline nn::GptConfig tiny_gpt2() {
  return {.vocab_size = 65, .context_length = 16, .layers = 2, .width = 16, .heads = 2};
}

inline nn::GptConfig tiny_llama() {
  nn::GptConfig config = nn::GptConfig::preset("llama-tiny");
  config.vocab_size = 65;
  config.context_length = 16;
  config.width = 16;
  config.heads = 2;
  config.kv_heads = 1;
  config.mlp_width = 24;
  config.tie_embeddings = false;
  config.rope_scaling = nn::Llama3Scaling{.original_context_length = 64};
  return config;
}

inline nn::GptConfig tiny_qwen2() {
  nn::GptConfig config = tiny_llama();
  config.rope_scaling.reset();
  config.qkv_bias = true;
  return config;
}

inline nn::GptConfig tiny_qwen3() {
  nn::GptConfig config = tiny_llama();
  config.rope_scaling.reset();
  config.heads = 4;
  config.kv_heads = 2;
  config.head_dim = 8;
  config.qk_norm = config.tie_embeddings = true;
  return config;
}

inline nn::GptConfig tiny_mistral() {
  nn::GptConfig config = tiny_llama();
  config.rope_scaling.reset();
  config.sliding_window = 3;
  return config;
}

inline std::vector<nn::GptConfig> tiny_families() {
  return {tiny_gpt2(), tiny_llama(), tiny_qwen2(), tiny_qwen3(), tiny_mistral()};
}

/// Makes biases and gains random too, and weights large enough for each to matter.
inline void randomize(const nn::Module& model, uint64_t seed = 1) {
  for (const auto& [name, variable] : model.parameters()) {
    kernels::fill_normal(variable.value(), RandomKey(seed).fork(name), name.ends_with("norm.weight") ? 1 : 0,
                         0.2F);
  }
}

inline nn::Gpt random_gpt(const nn::GptConfig& config, const nn::GptOptions& options = {},
                          uint64_t seed = 1) {
  nn::Gpt model(config, options);
  randomize(model, seed);
  return model;
}

inline Tensor random_tokens(const Shape& shape, Device device, uint64_t seed, int64_t vocab_size = 65) {
  std::vector<int32_t> ids(shape.numel());
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = RandomKey(seed).bits(i).word[0] % vocab_size;
  return Tensor::from_vector(ids, shape, DType::int32, device);
}

using Gradients = std::map<std::string, std::vector<double>>;

/// Every parameter's gradient, which is then forgotten.
inline Gradients take_gradients(const nn::Module& model) {
  Gradients gradients;
  for (const auto& [name, variable] : model.parameters())
    gradients[name] = variable.grad().to_vector<double>();
  model.zero_grad();
  return gradients;
}

inline void expect_gradients(const nn::Module& model, const Gradients& expected, double tolerance) {
  for (const auto& [name, variable] : model.parameters()) {
    EXPECT_LE(relative_error(variable.grad(), expected.at(name)), tolerance) << name;
  }
}

/// Holds a loss over packed documents, and its gradients, to the sums over each document run alone.
inline void expect_documents_stay_apart(nn::LanguageModel& model) {
  const Device device = model.device();
  const Tensor tokens = random_tokens({2, 8}, device, 1), targets = random_tokens({2, 8}, device, 2);
  const Tensor ids = Tensor::from_vector<int32_t>({0, 0, 0, 1, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 0, 0}, {2, 8},
                                                  DType::int32, device);
  double alone = 0;
  for (const auto& [row, begin, end] : {std::array{0, 0, 3}, {0, 3, 4}, {0, 4, 8}, {1, 0, 6}, {1, 6, 8}}) {
    const auto part = [row = row, begin = begin, end = end](const Tensor& all) {
      return all.slice(0, row, row + 1).slice(1, begin, end);
    };
    const Variable loss = model.loss(part(tokens), part(targets), Reduction::sum);
    loss.backward();
    alone += loss.item();
  }
  const Gradients expected = take_gradients(model);
  const Variable packed = model.loss(tokens, targets, Reduction::sum, Documents(ids));
  packed.backward();
  EXPECT_NEAR(packed.item() / alone, 1, 1e-6);
  expect_gradients(model, expected, 1e-5);
}

inline void expect_same_weights(const nn::Module& got, const nn::Module& expected) {
  ASSERT_EQ(got.parameters().size(), expected.parameters().size());
  for (const auto& [name, variable] : expected.parameters()) {
    EXPECT_EQ(got.parameter(name).value().to_vector(), variable.value().to_vector()) << name;
  }
}

}  // namespace wg::testing
