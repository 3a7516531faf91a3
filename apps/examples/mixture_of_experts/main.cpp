// A GPT whose MLPs are mixtures of experts with top-2 routing, from public ops alone. The host never waits
// for the routing. With arguments, the program has every command of `widegrad`:
//
//   mixture_of_experts train --model experts-tiny --data book.txt --out run
#include <iostream>

#include <widegrad/apps/cli/main.h>
#include <widegrad/nn/architecture.h>
#include <widegrad/widegrad.h>

using namespace wg;

class Experts : public nn::Layer {
 public:
  Experts(const nn::GptConfig& config, int64_t experts)
      : layers_(config.layers),
        router_(add_module<nn::Linear>("router", config.width, experts, {.bias = false})),
        up_(add_parameter("up", {experts, config.width, 2 * config.width}, nn::Init::normal(0.02F))),
        down_(add_parameter("down", {experts, 2 * config.width, config.width}, nn::Init::normal(0.01F))) {}

  Variable forward(const Variable& x) override {
    const int64_t batch = x.size(0), length = x.size(1), width = x.size(2), experts = up_.size(0);
    const Variable probabilities = softmax(cast(router_(x), DType::fp32));
    const ValuesAndIndices top = topk(probabilities, 2);

    // From here on, a sequence has a row for each choice: two for each token.
    const Shape choices = {batch, 2 * length, 1};
    const Variable expert = reshape(top.indices, choices);
    const Variable gate = reshape(top.values / sum(top.values, 2, /*keep_dim=*/true), choices);
    const Variable assigned = eq(expert, arange(experts, DType::int32, x.device()));
    balance(cast(assigned, DType::fp32), probabilities);

    // In training an expert takes 1.5 times its even share of each sequence, and drops the choices that come
    // later. So shapes are fixed, and no result depends on the other sequences of a micro-batch.
    const int64_t capacity = is_training() ? std::min(length, ceil_div(3 * length, experts)) : length;
    const Variable place = gather(cumsum(assigned, 1), 2, expert) - 1, kept = lt(place, capacity);
    const Variable sequence = arange(batch, DType::int32, x.device()).view({batch, 1, 1});
    // A dropped choice adds zeros to slot 0, and gives that slot's answer no weight.
    const Variable slot = reshape(where(kept, (expert * batch + sequence) * capacity + place, 0), {-1});
    const Variable twice = reshape(concat({x, x}, 2), choices.with(2, width));
    const Variable inbox =
        index_add(Tensor::zeros({experts * batch * capacity, width}, x.dtype(), x.device()), 0, slot,
                  reshape(where(kept, twice, 0), {-1, width}));

    const Variable outbox = matmul(gelu(matmul(reshape(inbox, {experts, -1, width}), up_)), down_);
    const Variable answers = reshape(index_select(reshape(outbox, {-1, width}), 0, slot), twice.shape());
    return sum(reshape(answers * cast(where(kept, gate, 0), x.dtype()), {batch, length, 2, width}), 2);
  }

 private:
  /// The Switch Transformer's loss within each sequence, summed over tokens as every loss is. Per token it is
  /// 1 when the experts get even shares.
  void balance(const Variable& assigned, const Variable& probabilities) const {
    const Variable term = sum(mean(assigned, 1) * sum(probabilities, 1)) * up_.size(0) / layers_;
    nn::add_auxiliary_loss(0.01F * term);
    log_metric("balance", term);
  }

  int64_t layers_;
  nn::Linear& router_;
  Variable up_, down_;
};

struct ExpertsGpt : nn::Gpt {
  using Gpt::Gpt;
  /// In training, the documents of a row would compete for the experts.
  bool supports_documents() const override { return !is_training(); }
};

nn::Architecture experts_architecture() {
  const auto build = [](const Json& config, const nn::ModelOptions& options) {
    const auto size = [&](const char* key) { return config.get<int64_t>(key); };
    const auto make_mlp = [&](const nn::GptConfig& gpt, int64_t /*block*/) {
      return std::make_unique<Experts>(gpt, config["experts"].as_integer(2, 1024));
    };
    return std::make_unique<ExpertsGpt>(nn::GptConfig{size("vocab_size"), size("context_length"),
                                                      size("layers"), size("width"), size("heads")},
                                        nn::GptOptions{.dropout = options.dropout, .make_mlp = make_mlp});
  };
  return {.name = "experts",
          .defaults = {{"vocab_size", 256},
                       {"context_length", 64},
                       {"layers", 2},
                       {"width", 64},
                       {"heads", 2},
                       {"experts", 8}},
          .presets = {{"experts-tiny", {}}},
          .build = build};
}

int main(int argc, char** argv) try {
  nn::register_architecture(experts_architecture());
  if (argc > 1) return cli::main(argc, argv);

  std::string text;
  for (int i = 0; i < 1000; ++i) text += fmt::format("{} + 1 = {}\n", i, i + 1);
  const auto dataset = data::TokenDataset::from_text(text, {.seq_len = 32});
  const auto model = nn::ModelSpec::preset("experts-tiny").build();
  const auto loss = [&](const data::Batch& batch) {
    return model->loss(batch.inputs, batch.targets, Reduction::sum);
  };
  const train::Options options{.schedule = {.lr = 1e-3, .steps = 200, .warmup = 10},
                               .batch = 8,
                               .optimizer = {.clip = 1},
                               .log_every = 50};
  const train::StepMetrics last =
      *train::Trainer(*model, loss, dataset, /*validation=*/nullptr, options, dist::join()).run();
  return last.loss < 2 && last.named.at("balance") < 2 ? 0 : 1;
} catch (const Error& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
