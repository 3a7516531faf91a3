// Lazy weights: any part of one has the values that an ordinary build gives, and making it takes no more.
#include <widegrad/core/allocator.h>
#include <widegrad/kernels/lazy.h>
#include <widegrad/nn/hugging_face.h>

#include "tests/nn/models.h"

namespace wg::testing {
namespace {

WG_DEVICE_SUITE(LazyModel);

void expect_same_parts(const nn::Module& lazy, const nn::Module& ordinary) {
  for (const auto& [name, variable] : lazy.parameters()) {
    const Tensor flat = variable.value().view({-1}), expected = ordinary.parameter(name).value().view({-1});
    const int64_t count = flat.numel();
    for (const auto& [begin, end] : {std::pair<int64_t, int64_t>{0, 5}, {3, count - 2}, {count - 1, count}}) {
      EXPECT_EQ(kernels::values_of(flat.slice(0, begin, end)).to_vector(),
                expected.slice(0, begin, end).to_vector())
          << name << " from " << begin;
    }
    EXPECT_TRUE(kernels::is_lazy(flat)) << name;
    EXPECT_EQ(flat.to_vector(), expected.to_vector()) << name;
    EXPECT_FALSE(kernels::is_lazy(flat)) << name;
  }
}

TEST_P(LazyModel, DrawsTheSameValuesAndTakesNoMemoryUntilThen) {
  manual_seed(3);
  const nn::Gpt ordinary(tiny_gpt2(), {.device = device()});
  const int64_t before = memory_stats(device()).live_bytes;
  manual_seed(3);
  const nn::LazyWeights lazy;
  const nn::Gpt model(tiny_gpt2(), {.device = device()});
  EXPECT_EQ(memory_stats(device()).live_bytes, before);
  expect_same_parts(model, ordinary);
}

TEST(LazyOption, FollowsTheScopeUnlessItIsGiven) {
  const auto is_lazy = [](const nn::ModelOptions& options) {
    return kernels::is_lazy(nn::ModelSpec(tiny_gpt2()).build(options)->head().weight().value());
  };
  const nn::ModelOptions earlier;
  EXPECT_FALSE(is_lazy(earlier));
  EXPECT_TRUE(is_lazy({.lazy = true}));
  const nn::LazyWeights lazy;
  EXPECT_TRUE(is_lazy(earlier));
  EXPECT_FALSE(is_lazy({.lazy = false}));
}

TEST_P(LazyModel, ReadsPackedAndTransposedWeightsAndExportsThemOneAtATime) {
  for (const nn::GptConfig& config : {tiny_gpt2(), tiny_llama()}) {
    const ScratchDir folder;
    const nn::Gpt ordinary = random_gpt(config);
    nn::export_hf_model(ordinary, ordinary.config(), folder / "first");
    const nn::LazyWeights lazy;
    const nn::Gpt model = nn::load_hf_model(folder / "first", {.device = device()});
    const int64_t before = memory_stats({}).live_bytes;
    reset_peak_memory({});
    nn::export_hf_model(model, model.config(), folder / "second");
    EXPECT_LT(memory_stats({}).peak_bytes - before, 4 * model.parameter_count() / 2);
    EXPECT_EQ(file_checksum(folder / "second/model.safetensors"),
              file_checksum(folder / "first/model.safetensors"));
    expect_same_parts(model, ordinary);
  }
}

TEST(HiddenMatrices, LeaveOutEmbeddingsTheHeadAndVectors) {
  for (const nn::GptConfig& config : {tiny_gpt2(), tiny_llama()}) {
    const std::vector<NamedParameter> matrices = nn::Gpt(config).hidden_matrices();
    EXPECT_EQ(std::ssize(matrices), 4 * config.layers);
    for (const auto& [name, variable] : matrices)
      EXPECT_TRUE(name.starts_with("blocks.") && variable.rank() == 2) << name;
  }
}

}  // namespace
}  // namespace wg::testing
