// A program with a Trainer of its own:  own_trainer FOLDER [STOP_AFTER]
// It made run/ with release 0.1.0's library, so it stays as it is.
#include <iostream>

#include <widegrad/widegrad.h>

using namespace wg;

int main(int argc, char** argv) try {
  std::string text;
  for (int i = 0; i < 40; ++i) text += fmt::format("{} ", i * i);
  const auto dataset = data::TokenDataset::from_text(text, {.seq_len = 8});
  const auto validation = data::TokenDataset::from_text("1 8 27 64 125 216 343", {.seq_len = 8});

  nn::Gpt model({.vocab_size = 58, .context_length = 8, .layers = 1, .width = 4, .heads = 1, .mlp_width = 4},
                {.dropout = 0.1F});
  const auto loss = [&](const data::Batch& batch) {
    return model.loss(batch.inputs, batch.targets, Reduction::sum);
  };
  train::Options options;
  options.schedule = {.lr = 0.1, .steps = 6, .warmup = 2};
  options.batch = 3;
  options.optimizer = {.recipe = optim::parse_recipe("fp32"), .weight_decay = 0.1, .clip = 1};
  options.folder = argc > 1 ? argv[1] : "run";
  options.stop_after = argc > 2 ? std::stoi(argv[2]) : 0;
  options.model_facts = train::gpt_facts(model.config());
  train::Trainer(model, loss, dataset, &validation, options, dist::join({.device = "cpu"})).run();
  return 0;
} catch (const Error& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
