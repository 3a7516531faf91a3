// A GPT whose MLPs are sparse mixtures of experts. With arguments, the program has every command of
// `widegrad`:
//
//   mixture_of_experts train --model experts-tiny --data book.txt --out run
//   mixture_of_experts train --model experts-tiny --set experts=64 balance=bias --data book.txt --out wide
#include <iostream>

#include <widegrad/apps/cli/main.h>
#include <widegrad/widegrad.h>

using namespace wg;

std::unique_ptr<nn::LanguageModel> build_with_experts(const Json& config, const nn::ModelOptions& options) {
  const auto size = [&](const char* key) { return config.get<int64_t>(key); };
  const auto balance = config.get<std::string>("balance");
  if (balance != "loss" && balance != "bias") config["balance"].reject("must be loss or bias");
  const nn::ExpertsOptions experts = {
      .router = {.experts = config["experts"].as_integer(1, 1024),
                 .top_k = size("top_k"),
                 .balance = balance == "bias" ? nn::Balance::bias : nn::Balance::loss},
      .shared_hidden = size("shared_hidden")};
  const auto make_mlp = [&](const nn::GptConfig& gpt, int64_t /*block*/) {
    return std::make_unique<nn::Experts>(gpt.width, 2 * gpt.width, experts);
  };
  return std::make_unique<nn::Gpt>(
      nn::GptConfig{size("vocab_size"), size("context_length"), size("layers"), size("width"), size("heads")},
      nn::GptOptions{.dropout = options.dropout, .make_mlp = make_mlp});
}

nn::Architecture experts_architecture() {
  return {.name = "experts",
          .defaults = {{"vocab_size", 256},
                       {"context_length", 64},
                       {"layers", 2},
                       {"width", 64},
                       {"heads", 2},
                       {"experts", 8},
                       {"top_k", 2},
                       {"shared_hidden", 0},
                       {"balance", "loss"}},
          .presets = {{"experts-tiny", {}}},
          .build = build_with_experts};
}

int main(int argc, char** argv) try {
  nn::register_architecture(experts_architecture());
  if (argc > 1) return cli::main(argc, argv);

  std::string text;
  for (int i = 0; i < 1000; ++i) text += fmt::format("{} + 1 = {}\n", i, i + 1);
  const auto dataset = data::TokenDataset::from_text(text, {.seq_len = 32});
  const auto model = nn::ModelSpec::preset("experts-tiny").build();
  const train::Options options{.schedule = {.lr = 1e-3, .steps = 200, .warmup = 10},
                               .batch = 8,
                               .optimizer = {.clip = 1},
                               .log_every = 50};
  const train::StepMetrics last = *train::Trainer(*model, train::token_loss(*model), dataset,
                                                  /*validation=*/nullptr, options, dist::join())
                                       .run();
  return last.loss < 2 && last.named.at("balance") < 2 ? 0 : 1;
} catch (const Error& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
