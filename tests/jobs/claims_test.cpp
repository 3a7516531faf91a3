// A job checks what it relies on in a program's own architecture.
#include <widegrad/widegrad.h>

#include "tests/cli/program.h"

namespace wg::train {
namespace {

using testing::refuses;

/// It claims the cache and documents, honours neither, and reads its weight past any adapter.
struct Boaster : nn::AttentionLayer {
  Variable forward(const Variable& x, const nn::AttentionContext& /*context*/) override {
    return cumsum(linear(x, inner.base_weight()), 1);
  }
  bool supports_cache() const override { return true; }
  bool supports_documents() const override { return true; }
  nn::Linear& inner = add_module<nn::Linear>("inner", 16, 16, {.bias = false});
};

/// A GPT of one block, with this mixer.
nn::ModelSpec spec_with(const std::string& name,
                        const std::function<std::unique_ptr<nn::AttentionLayer>()>& make) {
  const auto build = [make](const Json& config, const nn::ModelOptions& /*options*/) {
    return std::make_unique<nn::Gpt>(
        nn::GptConfig{config.get<int64_t>("vocab_size"), 64, 1, 16, 2},
        nn::GptOptions{.make_attention = [&](const nn::GptConfig&, int64_t) { return make(); }});
  };
  if (nn::find_architecture(name) == nullptr)
    nn::register_architecture({name, {{"vocab_size", 256}, {"context_length", 64}}, {}, build});
  return {name, {}};
}

struct ClaimsShop : testing::Workshop {
  ClaimsShop() {
    write("chats.jsonl",
          R"({"messages": [{"role": "user", "content": "x"}, {"role": "assistant", "content": "ok"}]})");
  }
  Job job(const ModelChoice& model, const char* data, const char* out) const {
    Job job{.model = model, .data = {path() / data}, .out = path() / out, .steps = 2, .batch = 2};
    job.val = job.data;
    job.machine.device = "cpu";
    if (job.data[0].extension() == ".jsonl") job.chat_format = "chatml";
    return job;
  }
};

TEST(Claims, AFalseOneIsRefusedWhereItWouldMatter) {
  const ClaimsShop shop;
  const nn::ModelSpec spec = spec_with("boaster", [] { return std::make_unique<Boaster>(); });
  const Job text = shop.job(spec, "text.txt", "text");
  EXPECT_TRUE(text.train().trained);
  EXPECT_FALSE(text.verify());
  EXPECT_TRUE(refuses([&] { text.sample("x"); }, {"'boaster'", "'cache'", "'blocks.0'", "supports_cache()"}));
  EXPECT_EQ(text.sample("x", {.max_tokens = 2, .use_cache = false}).ids.size(), 2);
  EXPECT_TRUE(
      refuses([&] { shop.job(spec, "chats.jsonl", "chats").train(); }, {"'documents'", "'blocks.0'"}));
  Job tune = shop.job((shop / "text").string(), "text.txt", "tuned");
  tune.lora.rank = 2;
  EXPECT_TRUE(refuses([&] { tune.train(); }, {"'adapter'", "'blocks.0'"}));
}

nn::ModelSpec delta_spec() {
  return spec_with("delta", [] {
    return std::make_unique<nn::GatedDeltaNet>(16, nn::DeltaNetOptions{2, 4});
  });
}

TEST(Claims, AChatWithARecurrenceIsTheSameWithoutACache) {
  const ClaimsShop shop;
  Job job = shop.job(delta_spec(), "chats.jsonl", "run");
  job.lr = 0.1;
  job.train();
  Chat cached = job.chat({.max_tokens = 5, .temperature = 0}),
       plain = job.chat({.max_tokens = 5, .temperature = 0, .use_cache = false});
  for (const char* question : {"x", "yy", "z"})
    EXPECT_EQ(cached.answer(question).ids, plain.answer(question).ids);
}

TEST(OldMuonRuns, KeepTheRuleOfAKernelThatWasAHiddenMatrix) {
  const testing::ScratchDir dir;
  const auto data = data::TokenDataset::from_text("abcabcabcabca", {.seq_len = 4});
  const auto run = [&](const char* folder, int64_t stop_after, bool with_kernel) {
    manual_seed(1);
    const auto model = delta_spec().build();
    std::vector<NamedParameter> matrices = model->hidden_matrices();
    const std::string kernel = "blocks.0.attention.conv.weight";
    if (with_kernel) matrices.push_back({kernel, model->parameter(kernel)});
    const Options options{.schedule = {.lr = 0.1, .steps = 4},
                          .batch = 2,
                          .optimizer = {.groups = {{.parameters = matrices, .rule = optim::muon()}}},
                          .stop_after = stop_after,
                          .folder = dir / folder,
                          .verbose = false};
    return Trainer(*model, token_loss(*model), data, nullptr, options).run().value().loss;
  };
  run("old", 2, true);
  EXPECT_EQ(run("old", 0, false), run("whole", 0, true));
}

}  // namespace
}  // namespace wg::train
