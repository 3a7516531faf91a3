// Models of one's own: the interface, the registry, shapes-only builds and Hugging Face mappings.
#include <widegrad/apps/jobs/plan.h>
#include <widegrad/autograd/metrics.h>
#include <widegrad/autograd/ops.h>
#include <widegrad/autograd/record.h>
#include <widegrad/core/allocator.h>
#include <widegrad/core/safetensors.h>
#include <widegrad/core/shapes_only.h>
#include <widegrad/kernels/copy.h>
#include <widegrad/nn/architecture.h>
#include <widegrad/nn/auxiliary_loss.h>
#include <widegrad/nn/generate.h>
#include <widegrad/nn/hugging_face.h>

#include "tests/nn/models.h"

namespace wg::testing {
namespace {

/// An embedding and a head, with a trunk that each test may choose.
struct Bigram : nn::LanguageModel {
  explicit Bigram(int64_t ids = 65, int64_t context = 16)
      : LanguageModel(context), table(add_module<nn::Embedding>("table", ids, 8, nn::Init::normal(1))) {
    set_head(add_module<nn::Linear>("out", 8, ids, {.bias = false, .init = nn::Init::normal(1)}));
  }

  LogitOptions logit_options() const override { return logits; }
  bool supports_cache() const override { return cache; }
  Variable trunk(nn::Pass& pass) override { return rest(table(pass.tokens()), pass); }

  nn::Embedding& table;
  const Tensor& seen = add_buffer("seen", Tensor::full({}, (1 << 24) + 1, DType::int32));
  const Tensor& bias = add_buffer("bias", Tensor::full({}, 1.001));
  std::function<Variable(const Variable&, nn::Pass&)> rest = [](const Variable& x, nn::Pass&) { return x; };
  LogitOptions logits;
  bool cache = false;
};

nn::Architecture bigram_architecture(const std::string& name) {
  return {.name = name,
          .defaults = {{"vocab_size", 65}, {"context_length", 16}},
          .presets = {{name + "-small", {{"vocab_size", 9}}}},
          .build = [](const Json& config, const nn::ModelOptions& /*options*/) {
            return std::make_unique<Bigram>(config.get<int64_t>("vocab_size"),
                                            config.get<int64_t>("context_length"));
          }};
}

/// One that transformers knows as NAME_lm. Its mapping leaves out the head unless it is `whole`.
nn::Architecture mapped_bigram(const std::string& name, bool whole) {
  nn::Architecture architecture = bigram_architecture(name);
  architecture.hugging_face = nn::HfMapping{
      .model_types = {name + "_lm"},
      .read_config =
          [](const Json& file) {
            return Json::object({{"vocab_size", file["ids"]}});
          },
      .write_config =
          [name](const Json& config) {
            return Json::object({{"model_type", name + "_lm"}, {"ids", config["vocab_size"]}});
          },
      .tensors =
          [whole](const nn::LanguageModel& model, const Json& /*config*/) {
            std::vector<nn::HfTensor> tensors = {{"model.wte", model.parameter("table.weight").value()},
                                                 {"seen", model.buffers()[0].value},
                                                 {"bias", model.buffers()[1].value}};
            if (whole) tensors.push_back({"output", model.head().weight().value().t()});
            return tensors;
          }};
  return architecture;
}

class Architectures : public ::testing::Test {
 protected:
  static void SetUpTestSuite() {
    if (nn::find_architecture("bigram") != nullptr) return;
    nn::register_architecture(bigram_architecture("bigram"));
    nn::register_architecture(mapped_bigram("mapped", true));
    nn::register_architecture(mapped_bigram("headless", false));
  }
};

TEST_F(Architectures, AConfigIsCompletedFromTheDefaults) {
  const nn::ModelSpec spec = nn::ModelSpec::preset("bigram-small").with("context_length", 5);
  EXPECT_EQ(describe(spec), R"(bigram {"context_length": 5, "vocab_size": 9})");
  EXPECT_EQ(spec.build({.dtype = DType::bf16})->head().weight().dtype(), DType::bf16);
  EXPECT_EQ(spec.build()->parameter_count(), 2 * 9 * 8);
  EXPECT_EQ(nn::ModelSpec("gpt", {{"width", 24}, {"heads", 2}}).config().get<int>("head_dim"), 12);

  const ScratchDir dir;
  dir.write("config.json", R"({"model_type": "bigram", "vocab_size": 7, "eos_token_id": 6})");
  EXPECT_EQ(nn::read_hf_spec(dir.path()).config().line(), R"({"context_length": 16, "vocab_size": 7})");
  dir.write("config.json", R"({"model_type": "bigram", "vocab_sise": 7})");
  EXPECT_TRUE(refuses([&] { nn::read_hf_spec(dir.path()); }, {"config.json", "vocab_sise", "vocab_size"}));
  dir.write("config.json", R"({"model_type": "bigram", "vocab_size": "many"})");
  EXPECT_TRUE(refuses([&] { nn::read_hf_spec(dir.path()).build(); }, {"config.json: vocab_size"}));
  dir.write("config.json", R"({"model_type": "trigram"})");
  EXPECT_TRUE(refuses([&] { nn::read_hf_spec(dir.path()); }, {"trigram", "llama", "bigram", "mapped_lm"}));
}

TEST_F(Architectures, WhatIsTakenOrIncompleteIsRefused) {
  const auto refused = [](const std::function<void(nn::Architecture&)>& change, const char* fragment) {
    nn::Architecture architecture = mapped_bigram("other", true);
    change(architecture);
    return refuses([&] { nn::register_architecture(architecture); }, {fragment});
  };
  EXPECT_TRUE(refused([](auto& a) { a.name = "gpt"; }, "'gpt' already"));
  EXPECT_TRUE(refused([](auto& a) { a.name = "a.b"; }, "lower-case"));
  EXPECT_TRUE(refused([](auto& a) { a.presets[0].first = "tiny"; }, "preset 'tiny'"));
  EXPECT_TRUE(refused([](auto& a) { a.hugging_face->model_types = {"llama"}; }, "model type 'llama'"));
  EXPECT_TRUE(refused([](auto& a) { a.hugging_face->tensors = {}; }, "all three"));
  EXPECT_TRUE(refused([](auto& a) { a.defaults.pop_back(); }, "context_length"));
  EXPECT_TRUE(refuses([] { nn::ModelSpec("other", {}); }, {"no architecture 'other'"}));
  EXPECT_TRUE(refuses([] { nn::ModelSpec::preset("huge"); }, {"huge", "gpt2-xl", "bigram-small"}));
}

TEST_F(Architectures, ExportNeedsAMappingOfEveryWeight) {
  const ScratchDir dir;
  const auto export_new = [&](const nn::ModelSpec& spec) {
    std::unique_ptr<nn::LanguageModel> model = spec.build();
    nn::export_hf_model(*model, spec, dir / "out");
    return model;
  };
  EXPECT_TRUE(refuses([&] { export_new({"bigram", {}}); }, {"cannot export", "'bigram'", "no mapping"}));
  EXPECT_TRUE(refuses([&] { export_new({"headless", {}}); }, {"'headless'", "out.weight"}));
  EXPECT_FALSE(std::filesystem::exists(dir / "out"));

  const auto model = export_new(nn::ModelSpec::preset("mapped-small"));
  const nn::ModelSpec spec = nn::read_hf_spec(dir / "out");
  const auto copy = spec.build({.initialize = false});
  nn::load_hf_weights(*copy, spec, dir / "out");
  expect_same_weights(*copy, *model);
  EXPECT_EQ(SafetensorsReader(dir / "out/model.safetensors").read("seen").item<int32_t>(), (1 << 24) + 1);
  nn::export_hf_model(*model, spec, dir / "narrow", {.dtype = DType::bf16});
  const SafetensorsReader narrow(dir / "narrow/model.safetensors");
  EXPECT_EQ(narrow.read("output").dtype(), DType::bf16);
  EXPECT_EQ(narrow.read("bias").item(), 1.001F);
}

TEST_F(Architectures, ASubclassIsNotTheModelThatItDerivesFrom) {
  struct Capped : Bigram {
    LogitOptions logit_options() const override { return {.soft_cap = 1}; }
  };
  struct Classifier : nn::Gpt {
    using Gpt::Gpt;
    int64_t head() const { return config().heads; }  // a name that programs are free to hide
  };
  EXPECT_TRUE(nn::ModelSpec("bigram", {}).custom_layers(Bigram()).empty());
  EXPECT_EQ(nn::ModelSpec("bigram", {}).custom_layers(Capped()), std::vector<std::string>{"all"});
  EXPECT_TRUE(nn::ModelSpec(tiny_gpt2()).custom_layers(Classifier(tiny_gpt2())).empty());
  EXPECT_EQ(Classifier(tiny_gpt2()).head(), 2);
}

TEST(CustomLayers, AreThoseThatTheArchitectureDoesNotBuild) {
  const nn::ModelSpec spec = tiny_gpt2();
  const auto with_heads = [&](int64_t heads) {
    return spec.custom_layers(nn::Gpt(
        tiny_gpt2(), {.dropout = 0.5F, .make_attention = [=](nn::GptConfig c, int64_t block) {
                        c.heads = c.kv_heads = block == 1 ? heads : c.heads;
                        c.head_dim = 0;
                        return std::make_unique<nn::CausalSelfAttention>(nn::block_options(c).attention);
                      }}));
  };
  EXPECT_TRUE(with_heads(2).empty());
  EXPECT_EQ(with_heads(4), std::vector<std::string>{"blocks.1.attention"});  // with the same shapes
}

TEST(ShapesOnly, TakesNoMemoryAndLeavesTheRandomSequenceAlone) {
  manual_seed(3);
  const std::vector<float> first = randn({4}).to_vector();
  manual_seed(3);
  reset_peak_memory({});
  const int64_t before = memory_stats({}).peak_bytes;
  const nn::ModelSpec huge = nn::GptConfig{.layers = 96, .width = 12288, .heads = 96};
  EXPECT_EQ(huge.outline()->parameter_count(), 174'591'676'416);
  EXPECT_GT(train::measure_activations({.job = {.model = huge,
                                                .seq_len = 1024,
                                                .micro_batch = 1 << 24,
                                                .precision = optim::parse_recipe("fp32")}}),
            int64_t{1} << 59);
  EXPECT_EQ(memory_stats({}).peak_bytes, before);
  EXPECT_EQ(randn({4}).to_vector(), first);
}

TEST(ShapesOnly, GivesZerosToAKernelOfOnesOwnAndNothingAfterwards) {
  Tensor kept;
  {
    const ShapesOnly shapes;
    kept = exp(randn({1000})).value();
    EXPECT_EQ(kept.data<float>()[999], 0);
    EXPECT_EQ(shapes.counts().live_bytes, 4000);
    EXPECT_EQ(shapes.counts().peak_bytes, 8000);
    EXPECT_TRUE(refuses([] { Tensor::empty({1}, DType::fp32, Device::cuda()); }, {"on the CPU", "cuda:0"}));
  }
  EXPECT_EQ(kept.shape(), Shape{1000});
  EXPECT_TRUE(refuses([&] { kept.to_vector(); }, {"no values", "static"}));
}

WG_DEVICE_SUITE(LanguageModelOnDevice);

TEST_P(LanguageModelOnDevice, PackedDocumentsGiveTheLossAndGradientsOfEachAlone) {
  for (const nn::GptConfig& config : {tiny_gpt2(), tiny_qwen3()}) {
    nn::Gpt model = random_gpt(config, {.device = device(), .recompute = config.qk_norm});
    expect_documents_stay_apart(model);
  }
}

TEST_P(LanguageModelOnDevice, TheLossHasItsExtraTermsOnlyInTraining) {
  Bigram model;
  model.to(device());
  const Tensor tokens = random_tokens({1, 4}, device(), 1);
  const Tensor targets =
      Tensor::from_vector<int32_t>({3, kIgnoreTarget, 5, 7}, {1, 4}, DType::int32, device());
  const std::vector<double> raw = model(tokens).value().to_vector<double>();
  model.logits = {.soft_cap = 2, .z_loss = 0.5F};
  model.rest = [](const Variable& x, nn::Pass& /*pass*/) {
    nn::add_auxiliary_loss(sum(x * 0) + 30);
    return x;
  };

  std::vector<double> capped = raw;
  for (double& logit : capped) logit = 2 * std::tanh(logit / 2);
  double entropy = 0, z_loss = 0;
  for (const int row : {0, 2, 3}) {
    double total = 0;
    for (int id = 0; id < 65; ++id) total += std::exp(capped[row * 65 + id]);
    entropy += std::log(total) - capped[row * 65 + targets.to_vector<int32_t>()[row]];
    z_loss += 0.5 * std::pow(std::log(total), 2);
  }
  EXPECT_LT(relative_error(model(tokens).value(), capped), 1e-5);
  EXPECT_LT(relative_error(model.next_logits(tokens), std::vector(capped.end() - 65, capped.end())), 1e-5);
  EXPECT_NEAR(model.loss(tokens, targets, Reduction::sum).item(), entropy + z_loss + 30, 1e-3);
  EXPECT_NEAR(model.loss(tokens, targets).item(), (entropy + z_loss + 30) / 3, 1e-3);
  model.eval();
  EXPECT_NEAR(model.loss(tokens, targets, Reduction::sum).item(), entropy, 1e-3);
}

TEST(LanguageModel, ACacheOrDocumentsThatWouldGoWrongAreRefused) {
  struct Twice : nn::Module {
    static Variable forward(const Variable& x, const nn::AttentionContext& context) {
      const Variable heads = reshape(x, {1, -1, 1, 8});
      return reshape(nn::attend(nn::attend(heads, heads, heads, context), heads, heads, context), x.shape());
    }
  } twice;
  const NoGrad no_grad;
  Bigram model;
  nn::KvCache cache(8);
  const Tensor tokens = random_tokens({1, 4}, {}, 1);
  const Documents documents(tokens);
  EXPECT_TRUE(refuses([&] { model(tokens, &cache); }, {"does not support a KV cache"}));
  EXPECT_TRUE(refuses([&] { model.hidden(tokens, nullptr, documents); }, {"does not support packed"}));
  EXPECT_EQ(nn::generate(model, std::vector{1}, {.max_tokens = 3}).size(), 3);
  model.cache = true;
  EXPECT_TRUE(refuses([&] { model(tokens, &cache); }, {"Pass::through"}));
  EXPECT_TRUE(refuses([&] { model.hidden(tokens, &cache, documents); }, {"KV cache", "packed"}));
  model.rest = [&](const Variable& x, nn::Pass& pass) { return pass.through(twice, x); };
  model(tokens.slice(1, 0, 3), &cache);
  EXPECT_LT(relative_error(model.next_logits(tokens.slice(1, 3, 4), &cache), model.next_logits(tokens)),
            1e-6);
  model.rest = [&](const Variable& x, nn::Pass& pass) { return pass.through(twice, pass.through(twice, x)); };
  EXPECT_TRUE(refuses([&] { model(tokens, &cache); }, {"another batch size or model"}));
  EXPECT_EQ(cache.length(), 4);
  model.rest = [](const Variable& x, nn::Pass& /*pass*/) { return sum(x, 1); };
  EXPECT_TRUE(refuses([&] { model(tokens); }, {"trunk()", "[1, 8]"}));
}

TEST(LanguageModel, ABlockThatWritesABufferIsNotRecomputed) {
  struct Counting : nn::Module {
    const Tensor& calls = add_buffer("calls", Tensor::zeros({}));
    const Tensor &unnamed = add_buffer(Tensor::zeros({})), *written = &calls;
    Variable forward(const Variable& x, const nn::AttentionContext& /*context*/) const {
      kernels::copy_into({*written, true}, Tensor::full({}, 1));
      return x * 2;
    }
  } block;
  Bigram model;
  model.rest = [&](const Variable& x, nn::Pass& pass) { return pass.through(block, x); };
  const Tensor tokens = random_tokens({1, 4}, {}, 1);
  model.loss(tokens, tokens).backward();
  EXPECT_EQ(block.calls.item(), 1);
  model.set_recompute(true);
  EXPECT_TRUE(refuses([&] { model.loss(tokens, tokens); }, {"block 0", "'calls'", "twice"}));
  block.written = &block.unnamed;
  EXPECT_TRUE(refuses([&] { model.loss(tokens, tokens); }, {"block 0", "a buffer", "twice"}));
  model.rest = [&](const Variable& x, nn::Pass& /*pass*/) { return block.forward(x, {}); };
  EXPECT_TRUE(refuses([&] { model.loss(tokens, tokens); }, {"recompute", "Pass::through()"}));
}

TEST(LanguageModel, GeneratingAddsToNoLossAndNoMetric) {
  Bigram model;
  model.rest = [](const Variable& x, nn::Pass& /*pass*/) {
    nn::add_auxiliary_loss(sum(x));
    log_metric("total", sum(x));
    return x;
  };
  const nn::AuxiliaryLoss auxiliary;
  detail::MetricSums metrics;
  metrics.collect([&] {
    nn::generate(model, std::vector{1}, {.max_tokens = 2});
    EXPECT_TRUE(metrics.sums().empty() && !auxiliary.sum().defined());
    return model(random_tokens({1, 2}, {}, 1));
  });
  EXPECT_EQ(metrics.sums().at("total").item(), auxiliary.sum().item());
}

}  // namespace
}  // namespace wg::testing
