#include <cmath>

#include <widegrad/apps/jobs/plan.h>
#include <widegrad/core/allocator.h>
#include <widegrad/kernels/tuning.h>
#include <widegrad/nn/architecture.h>

#include "tests/nn/models.h"

namespace wg::testing {
namespace {

/// Runs store this text, so every release has to read it.
constexpr std::string_view kVersionOneConfig =
    R"({"version": 1, "vocab_size": 65, "context_length": 16, "layers": 2, "width": 16, "heads": 2, )"
    R"("kv_heads": 1, "head_dim": 8, "mlp_width": 24, "norm": "rms", "norm_epsilon": 1e-05, )"
    R"("activation": "swiglu", "positions": "rotary", "rope_theta": 10000, "rope_scaling": {"type": "llama3", )"
    R"("factor": 8, "low_frequency_factor": 1, "high_frequency_factor": 4, "original_context_length": 64}, )"
    R"("qkv_bias": false, "out_bias": false, "mlp_bias": false, "qk_norm": false, "tie_embeddings": false, )"
    R"("init_stddev": 0.02})";

TEST(GptConfig, RoundTripsThroughJson) {
  EXPECT_EQ(tiny_llama().to_json(), kVersionOneConfig);
  EXPECT_EQ(nn::GptConfig::from_json(kVersionOneConfig), tiny_llama());
  for (nn::GptConfig config : tiny_families()) {
    config.norm_epsilon = 1.0 / 3;
    const nn::GptConfig read = nn::GptConfig::from_json(config.to_json());
    EXPECT_EQ(read, config);
    EXPECT_EQ(read.norm_epsilon, 1.0 / 3);
  }
  EXPECT_NE(tiny_qwen2(), tiny_llama());
}

TEST(GptConfig, RefusesJsonThatItDoesNotUnderstand) {
  const auto refuses_edit = [](std::string_view from, std::string_view to, const std::string& fragment) {
    std::string text(kVersionOneConfig);
    text.replace(text.find(from), from.size(), to);
    return refuses([&] { nn::GptConfig::from_json(text, "run.json"); }, {"run.json", fragment});
  };
  EXPECT_TRUE(refuses_edit(R"("version": 1)", R"("version": 2)", "newer"));
  EXPECT_TRUE(refuses_edit(R"("layers": 2)", R"("layers": 2, "experts": 8)", "experts"));
  EXPECT_TRUE(refuses_edit(R"("layers": 2)", R"("layers": -2)", "layers"));
  EXPECT_TRUE(refuses_edit("swiglu", "relu", "relu"));
  EXPECT_TRUE(refuses_edit("llama3", "dynamic", "rope_scaling.type"));
}

TEST(GptConfig, AFieldThatIsNotStoredHasItsDefault) {
  EXPECT_EQ(nn::GptConfig::from_json(R"({"version": 1, "layers": 2})"), nn::GptConfig{.layers = 2});
}

TEST(GptConfig, RefusesFieldsByName) {
  const auto refused = [](const nn::GptConfig& config, const std::string& field) {
    return refuses([&] { config.resolved(); }, {field});
  };
  EXPECT_TRUE(refused({.vocab_size = 0}, "vocab_size"));
  EXPECT_TRUE(refused({.context_length = INT64_MAX}, "context_length"));
  EXPECT_TRUE(refused({.layers = 1 << 20}, "layers"));
  EXPECT_TRUE(refused({.width = 100}, "multiple of its 12 heads"));
  EXPECT_TRUE(refused({.heads = 0}, "heads"));
  EXPECT_TRUE(refused({.kv_heads = 5}, "kv_heads"));
  EXPECT_TRUE(refused({.kv_heads = -1}, "kv_heads"));
  EXPECT_TRUE(refused({.head_dim = INT64_MAX}, "head_dim"));
  EXPECT_TRUE(refused({.head_dim = 7, .positions = nn::Positions::rotary}, "even"));
  EXPECT_TRUE(refused({.norm_epsilon = NAN}, "norm_epsilon"));
  EXPECT_TRUE(refused({.qk_norm = true}, "qk_norm"));
  EXPECT_TRUE(
      refused({.positions = nn::Positions::rotary, .rope_scaling = nn::Llama3Scaling{8, 4, 4}}, "high"));
  EXPECT_TRUE(refuses([] { nn::GptConfig::preset("gpt3"); }, {"gpt3", "gpt2-xl", "llama-tiny"}));
}

TEST(GptConfig, PresetsHaveThePublishedSizes) {
  const auto count = [](const char* name) {
    return nn::ModelSpec::preset(name).outline()->parameter_count();
  };
  EXPECT_EQ(count("gpt2"), 124'439'808);
  EXPECT_EQ(count("gpt2-medium"), 354'823'168);
  EXPECT_EQ(count("gpt2-large"), 774'030'080);
  EXPECT_EQ(count("gpt2-xl"), 1'557'611'200);
  EXPECT_EQ(count("smollm2-135m-shape"), 134'515'008);
  EXPECT_EQ(count("qwen2.5-0.5b-shape"), 494'032'768);
  EXPECT_EQ(count("qwen2.5-1.5b-shape"), 1'543'714'304);
  EXPECT_EQ(count("qwen2.5-7b-shape"), 7'615'616'512);
  EXPECT_EQ(count("qwen3-8b-shape"), 8'190'735'360);
  for (const std::string& name : nn::GptConfig::preset_names()) {
    EXPECT_EQ(nn::GptConfig::preset(name, 65536).resolved().context_length, 65536);
  }
  EXPECT_EQ(nn::GptConfig::preset("gpt2", 64).context_length, 1024);
}

TEST(GptCost, ShapesAreThoseOfTheBuiltModel) {
  for (const nn::GptConfig& config : tiny_families()) {
    const std::vector<NamedParameter> built = nn::Gpt(config).parameters();
    const std::vector<NamedParameter> planned = nn::ModelSpec(config).outline()->parameters();
    ASSERT_EQ(planned.size(), built.size());
    for (size_t i = 0; i < built.size(); ++i) {
      EXPECT_EQ(planned[i].name, built[i].name);
      EXPECT_EQ(planned[i].variable.shape(), built[i].variable.shape());
    }
  }
}

TEST(GptCost, FlopsFollowTheUsualFormula) {
  const double matrices = 12 * 12 * 768 * 768 + 50257 * 768;
  EXPECT_EQ(train::measure_pass({.job = {.model = nn::GptConfig(), .seq_len = 1024}}).flops_per_token,
            6 * matrices + 6 * 12 * 768 * 1024);
}

/// Holds the estimate to the allocator's peak, in the second of two passes.
void expect_activation_estimates(const nn::GptConfig& config, int64_t micro_batch, Device device) {
  const Tensor tokens = Tensor::zeros({micro_batch, config.context_length}, DType::int32, device);
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    nn::Gpt model(config, {.dtype = dtype, .device = device, .initialize = device.is_cpu(), .dropout = 0.1F});
    for (const bool recompute : {false, true}) {
      model.set_recompute(recompute);
      model.loss(tokens, tokens).backward();
      const int64_t resting = memory_stats(device).live_bytes;
      reset_peak_memory(device);
      model.loss(tokens, tokens).backward();
      const double peak = memory_stats(device).peak_bytes - resting;
      const train::Job job{.model = config,
                           .seq_len = config.context_length,
                           .micro_batch = micro_batch,
                           .precision = optim::parse_recipe(dtype == DType::fp32 ? "fp32" : "bf16-master"),
                           .recompute = recompute ? train::Recompute::blocks : train::Recompute::none};
      EXPECT_NEAR(train::measure_activations({.job = job, .device = device}) / peak, 1, 0.1)
          << describe(config) << ", " << dtype << ", recompute " << recompute;
    }
  }
}

TEST(GptCost, ActivationsAreWithinATenthOfTheMeasuredPeak) {
  for (nn::GptConfig config : {tiny_gpt2(), tiny_qwen2(), tiny_qwen3()}) {
    config.context_length = 64;
    config.width *= 4;
    config.mlp_width *= 8;
    config.head_dim *= 4;
    for (const int64_t vocab_size : {65, 1001}) {
      config.vocab_size = vocab_size;
      expect_activation_estimates(config, 4, Device::cpu());
    }
  }
}

/// At full size, where cuBLASLt's workspace is a small part. The emulator runs this as a dry run.
TEST(GptCost, FullSizeActivationsOn_cuda) {
  const Device device = devices().back();
  if (device.is_cpu() || device_info(device).memory_bytes < 20e9) GTEST_SKIP() << "needs a GPU with 20 GB";
  nn::GptConfig qwen3 = tiny_qwen3();
  qwen3.context_length = qwen3.width = 1024;
  qwen3.layers = 4;
  qwen3.heads = 16;
  qwen3.kv_heads = 8;
  qwen3.head_dim = 128;
  qwen3.mlp_width = 3072;
  kernels::set_plan_checks(false);
  for (nn::GptConfig config : {nn::GptConfig::preset("gpt2"), qwen3}) {
    for (const int64_t vocab_size : {256, 50257, 151936}) {
      config.vocab_size = vocab_size;
      expect_activation_estimates(config, 16, device);
    }
  }
  kernels::set_plan_checks(true);
  empty_cache(device);
}

}  // namespace
}  // namespace wg::testing
