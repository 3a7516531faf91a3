// Times how long a save of GPT-2's state holds up training, in the background and not:  saving-bench FOLDER
// The two ways take turns. Each run saves twice.
#include <algorithm>
#include <chrono>
#include <iostream>

#include <widegrad/widegrad.h>

namespace {

using namespace wg;
using Clock = std::chrono::steady_clock;

constexpr int kRepeats = 3;

/// Seconds from the end of a step that saves to the start of the next, for each save.
std::vector<double> stalls(const std::filesystem::path& folder, bool background) {
  WG_REQUIRE(!exists(folder), "{} is there already", folder.string());
  nn::Gpt model(nn::GptConfig::preset("gpt2"));
  const auto data =
      data::TokenDataset::from_text(std::string(2000, 'a'), {.seq_len = 128, .vocab_size = 50257});
  constexpr int64_t kSaveEvery = 6;
  std::vector<double> seconds;
  std::optional<Clock::time_point> ended;
  const auto loss = [&](const data::Batch& batch) {
    if (ended) seconds.push_back(std::chrono::duration<double>(Clock::now() - *ended).count());
    ended.reset();
    return model.loss(batch.inputs, batch.targets, Reduction::sum);
  };
  train::Options options{.schedule = {.steps = 2 * kSaveEvery + 1},
                         .batch = 1,
                         .folder = folder,
                         .save_every = kSaveEvery,
                         .keep = 1,
                         .verbose = false};
  options.saves_in_background = background;
  options.on_step = [&](const train::StepMetrics& step) {
    if (step.step % kSaveEvery == 0) ended = Clock::now();
  };
  train::Trainer(model, loss, data, nullptr, options, dist::join()).run();
  std::filesystem::remove_all(folder);
  return seconds;
}

}  // namespace

int main(int argc, char** argv) try {
  WG_REQUIRE(argc == 2, "usage: saving-bench FOLDER, which is new, and on the disk to measure");
  std::vector<double> ratios[2];
  for (int i = 0; i < kRepeats; ++i) {
    const std::vector<double> waiting = stalls(argv[1], false), background = stalls(argv[1], true);
    fmt::print("waiting {:.2f} s and {:.2f} s; in the background {:.2f} s and {:.2f} s\n", waiting[0],
               waiting[1], background[0], background[1]);
    for (const int save : {0, 1}) ratios[save].push_back(background[save] / waiting[save]);
  }
  for (const int save : {0, 1}) {
    std::ranges::sort(ratios[save]);
    fmt::print("{} save: median ratio {:.2f}, from {:.2f} to {:.2f}\n", save == 0 ? "first" : "later",
               ratios[save][kRepeats / 2], ratios[save].front(), ratios[save].back());
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
