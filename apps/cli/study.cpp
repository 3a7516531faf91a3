// widegrad study
#include <algorithm>

#include <widegrad/apps/cli/command.h>
#include <widegrad/apps/cli/shared_flags.h>
#include <widegrad/apps/study/study.h>
#include <widegrad/apps/train/options.h>
#include <widegrad/core/file.h>
#include <widegrad/core/log.h>

namespace wg::cli {
namespace {

class StudyCommand : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("--data PATH...", data_, "Text, read as bytes, or token files; the last tenth is held out")
        ->required();
    flags.add("--out DIR", out_, "The folder for study.html and study.json")->required();
    flags.add_config();
    flags.add("--model PRESET", model_, "The model to train", one_of(nn::GptConfig::preset_names()));
    flags.add("--recipes NAME...", recipes_,
              "The recipes to compare, the baseline first (default: every preset)");
    flags.add("--steps N", options_.steps, "Optimizer steps per recipe", between(1, 1 << 24));
    flags.add("--seq-len T", seq_len_, "Tokens per sequence", between(1, nn::GptConfig::kMaxContextLength));
    flags.add("--batch N", options_.batch, "Sequences per step", between(1, train::Options::kMaxBatch));
    flags.add("--lr X", options_.lr, "The peak learning rate", between(0, kMaxRate));
    flags.add("--depth N", options_.depth, "The most micro-batches to accumulate", between(1, 1 << 20));
    flags.add("--seed N", options_.seed, "For initial weights, data order and rounding");
    machine_.declare(flags, false);
    flags.add("--json", json_, "Print the results as JSON");
  }

  int run() override {
    for (const std::string& name : recipes_) {
      const optim::Recipe recipe = optim::parse_recipe(name);
      WG_REQUIRE(std::count(options_.recipes.begin(), options_.recipes.end(), recipe) == 0,
                 "--recipes: {} is given twice", recipe);
      options_.recipes.push_back(recipe);
    }
    if (recipes_.empty()) {
      for (const optim::NamedRecipe& preset : optim::recipe_presets())
        options_.recipes.push_back(preset.recipe);
    }
    options_.model = nn::GptConfig::preset(model_, seq_len_);
    const data::TokenSplit data =
        data::TokenDataset::split(data_, {}, {.seq_len = seq_len_, .vocab_size = options_.model.vocab_size});
    options_.device = machine_.select();

    // Opened now, so that a folder that cannot be written is found before the work and not after it.
    make_folder(out_);
    AtomicFile(out_ / "study.html").write("");
    const study::Results results = study::run(data, options_);
    write_file(out_ / "study.html", study::to_html(results));
    write_file(out_ / "study.json", study::to_json(results));
    print(json_ ? study::to_json(results) : study::to_text(results));
    logging::info("plots are in {}", (out_ / "study.html").string());
    return 0;
  }

 private:
  std::vector<std::filesystem::path> data_;
  std::filesystem::path out_;
  std::string model_ = "tiny";
  std::vector<std::string> recipes_;
  int64_t seq_len_ = 64;
  study::Options options_;
  MachineFlags machine_;
  bool json_ = false;
};

const Registration<StudyCommand> kStudyCommand({.name = "study",
                                                .position = 80,
                                                .summary = "Compare the precision recipes on one model",
                                                .examples = R"(  widegrad study --data book.txt --out study
  widegrad study --data book.txt --out study --lr 1e-3 --recipes fp32 bf16-nomaster bf16-grads,master=none)"});

}  // namespace
}  // namespace wg::cli
