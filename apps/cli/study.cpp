// widegrad study
#include <algorithm>

#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/data_flags.h>
#include <widegrad/apps/cli/shared_flags.h>
#include <widegrad/apps/data/sources.h>
#include <widegrad/apps/study/study.h>
#include <widegrad/apps/train/options.h>
#include <widegrad/core/file.h>
#include <widegrad/core/log.h>

namespace wg::cli {

int run_study(Flags& flags) {
  std::vector<std::filesystem::path> paths;
  std::filesystem::path out;
  std::string model = "tiny";
  std::vector<std::string> recipes;
  int64_t seq_len = 64;
  study::Options options;
  DataFlags reading;
  MachineFlags machine;
  bool json = false;
  flags
      .add("--data PATH...", paths, "Text, read as bytes, or token files; the last tenth of each is held out")
      ->required();
  reading.declare(flags);
  flags.add("--out DIR", out, "The folder for study.html and study.json")->required();
  flags.add_config();
  flags.add("--model PRESET", model, "The model to train", one_of(nn::GptConfig::preset_names()));
  flags.add("--recipes NAME...", recipes,
            "The recipes to compare, the baseline first (default: every preset)");
  flags.add("--steps N", options.steps, "Optimizer steps per recipe", between(1, 1 << 24));
  flags.add("--seq-len T", seq_len, "Tokens per sequence", between(1, nn::GptConfig::kMaxContextLength));
  flags.add("--batch N", options.batch, "Sequences per step", between(1, train::Options::kMaxBatch));
  flags.add("--lr X", options.lr, "The peak learning rate", between(0, kMaxRate));
  flags.add("--depth N", options.depth, "The most micro-batches to accumulate", between(1, 1 << 20));
  flags.add("--seed N", options.seed, "For initial weights, data order and rounding");
  machine.declare(flags, false);
  flags.add("--json", json, "Print the results as JSON");
  flags.parse({"widegrad study --data book.txt --out study",
               "widegrad study --data book.txt --out study --lr 1e-3 --recipes fp32 bf16-nomaster "
               "bf16-grads,master=none"});

  for (const std::string& name : recipes) {
    const optim::Recipe recipe = optim::parse_recipe(name);
    WG_REQUIRE(std::count(options.recipes.begin(), options.recipes.end(), recipe) == 0,
               "--recipes: {} is given twice", recipe);
    options.recipes.push_back(recipe);
  }
  if (recipes.empty()) {
    for (const optim::NamedRecipe& preset : optim::recipe_presets()) options.recipes.push_back(preset.recipe);
  }
  options.model = nn::GptConfig::preset(model, seq_len);
  const data::Tokenizer tokenizer = reading.load_tokenizer({});
  options.model.vocab_size = std::max(options.model.vocab_size, tokenizer.vocab_size());
  const data::Sources sources(paths, {}, {seq_len, options.model.vocab_size, tokenizer},
                              {.reading = reading.options()});
  WG_REQUIRE(sources.validation() != nullptr, "--data: is too small to hold out a tenth; add data");
  sources.log();
  const data::TokenSplit data = {dynamic_cast<const data::TokenDataset&>(sources.train()),
                                 dynamic_cast<const data::TokenDataset&>(*sources.validation())};
  options.device = machine.select();

  // Opened now, so that a folder that cannot be written is found before the work and not after it.
  make_folder(out);
  AtomicFile(out / "study.html").write("");
  const study::Results results = study::run(data, options);
  write_file(out / "study.html", study::to_html(results));
  write_file(out / "study.json", study::to_json(results));
  print(json ? study::to_json(results) : study::to_text(results));
  logging::info("plots are in {}", (out / "study.html").string());
  return 0;
}

}  // namespace wg::cli
