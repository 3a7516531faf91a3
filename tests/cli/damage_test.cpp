// Run folders that are damaged, full, busy, or not runs at all.
#include <csignal>

#include <fcntl.h>

#include <widegrad/apps/run/checkpoints.h>
#include <widegrad/apps/run/run_folder.h>
#include <widegrad/core/file.h>

#include "tests/cli/program.h"
#include "tests/data/samples.h"

namespace wg::testing {
namespace {

void flip_a_bit(const std::filesystem::path& file, double share) {
  std::string bytes = read_file(file);
  bytes[size_t(share * double(bytes.size() - 1))] ^= 1;
  write_file(file, bytes);
}

void replace_in_file(const std::filesystem::path& file, const std::string& from, const std::string& to) {
  std::string text = read_file(file);
  write_file(file, text.replace(text.find(from), from.size(), to));
}

TEST(Damage, AllRanksFallBackPastIt) {
  namespace fs = std::filesystem;
  const Workshop shop;
  const Words flags = {"--ranks", "2", "--save-every", "4", "--dropout", "0.1"};
  ASSERT_TRUE(exited(shop.train("whole", flags), 0));
  ASSERT_TRUE(exited(shop.train("stopped", flags + Words{"--stop-after", "8"}), 0));
  const std::vector<std::pair<std::string, std::function<void(const fs::path&)>>> faults = {
      {"rank-00001.safetensors", [](const fs::path& file) { flip_a_bit(file, 0.9); }},
      {"rank-00001.safetensors", [](const fs::path& file) { fs::remove(file); }},
      {"rank-00000.safetensors", [](const fs::path& file) { fs::resize_file(file, 100); }},
      {"manifest.json",
       [](const fs::path& file) { replace_in_file(file, "\"position\": 40", "\"position\": 41"); }},
      {"manifest.json", [](const fs::path& file) { fs::remove(file); }},
  };
  for (const auto& [name, harm] : faults) {
    fs::remove_all(shop / "run");
    fs::copy(shop / "stopped", shop / "run", fs::copy_options::recursive);
    harm(train::checkpoint_folder(shop / "run", 8) / name);
    const auto damaged = shop.files("run/checkpoints/step-00000008");
    ASSERT_TRUE(exited(shop.train("run", flags), 0, {"damaged checkpoint of step 8", name, "at step 4"}));
    EXPECT_EQ(shop.history("run"), shop.history("whole"));
    EXPECT_EQ(shop.state("run"), shop.state("whole"));
    EXPECT_EQ(shop.files("run/checkpoints/step-00000008"), shop.files("whole/checkpoints/step-00000008"));
    EXPECT_EQ(shop.files("run/checkpoints/step-00000008.damaged"), damaged);
  }
}

TEST(Damage, ReadersFallBackAndWithNoIntactCheckpointNothingChanges) {
  const Workshop shop;
  ASSERT_TRUE(exited(shop.train("run", {"--save-every", "6"}), 0));
  flip_a_bit(train::checkpoint_folder(shop / "run", 12) / "rank-00000.safetensors", 0.5);
  const Exit exported = shop.run({"export", "run", "--out", "out"});
  EXPECT_TRUE(exited(exported, 0, {"damaged checkpoint of step 12"}));
  EXPECT_NE(exported.out.find("at step 6"), std::string::npos);

  flip_a_bit(train::checkpoint_folder(shop / "run", 6) / "rank-00000.safetensors", 0.01);
  const auto files = shop.files("run");
  EXPECT_TRUE(exited(shop.train("run"), 2, {"no intact checkpoint", "checksum"}));
  EXPECT_TRUE(exited(shop.run({"sample", "--model", "run"}), 2, {"no intact checkpoint"}));
  EXPECT_EQ(shop.files("run"), files);
}

TEST(Damage, AFutureVersionIsRefusedAndNotSkipped) {
  const Workshop shop;
  ASSERT_TRUE(exited(shop.train("run", {"--save-every", "6"}), 0));
  replace_in_file(train::checkpoint_folder(shop / "run", 12) / "manifest.json", "\"version\": 1",
                  "\"version\": 7");
  const auto files = shop.files("run");
  EXPECT_TRUE(
      exited(shop.train("run", {"--ranks", "2"}), 2, {"manifest.json", "version 7", "newer release"}));
  EXPECT_TRUE(exited(shop.run({"inspect", "run"}), 2, {"version 7"}));
  EXPECT_EQ(shop.files("run"), files);
}

TEST(Damage, AFullDiskKeepsTheLastCheckpoint) {
  const Workshop shop;
  const Words flags = {"--save-every", "4", "--keep", "1", "--ranks", "2"};
  ASSERT_TRUE(exited(shop.train("whole", flags), 0));
  ASSERT_TRUE(exited(shop.train("run", flags + Words{"--stop-after", "4"}), 0));
  const auto checkpoints = shop.files("run/checkpoints");
  const Exit full = shop.run(shop.training("run") + flags, {.file_size_limit = 20000});
  EXPECT_TRUE(exited(full, 1, {"could not save step 8", ".safetensors", "resumes from step 4"}));
  EXPECT_EQ(shop.files("run/checkpoints"), checkpoints);
  ASSERT_TRUE(exited(shop.train("run", flags), 0));
  EXPECT_EQ(shop.history("run"), shop.history("whole"));
  EXPECT_EQ(shop.state("run"), shop.state("whole"));
}

TEST(Damage, ATornMetricsLineAndALostMarkerAreRepaired) {
  const Workshop shop;
  ASSERT_TRUE(exited(shop.train("whole"), 0));
  ASSERT_TRUE(exited(shop.train("run", {"--stop-after", "4"}), 0));
  shop.write("run/metrics.jsonl", read_file(shop / "run/metrics.jsonl") + "{\"step\": 5, \"lo");
  std::filesystem::remove(shop / "run/run.json");
  EXPECT_EQ(shop.metrics("run").size(), 4);
  ASSERT_TRUE(exited(shop.train("run"), 0));
  EXPECT_EQ(shop.history("run"), shop.history("whole"));
}

TEST(Damage, ADivergedRunFailsAndKeepsAWayBack) {
  const Workshop shop;
  const Words flags = {"--steps", "40", "--save-every", "2", "--keep", "1"};
  ASSERT_TRUE(exited(shop.train("whole", flags), 0));
  ASSERT_TRUE(exited(shop.train("run", flags + Words{"--stop-after", "4"}), 0));
  EXPECT_TRUE(exited(shop.train("run", flags + Words{"--lr", "1e30"}), 1,
                     {"20 steps in a row", "checkpoints from step 5 on"}));
  for (const int64_t step : train::checkpoint_steps(shop / "run")) {
    if (step >= 5) std::filesystem::remove_all(train::checkpoint_folder(shop / "run", step));
  }
  ASSERT_TRUE(exited(shop.train("run", flags), 0, {"at step 4"}));
  EXPECT_EQ(shop.state("run"), shop.state("whole"));

  EXPECT_TRUE(exited(shop.train("lost", flags + Words{"--lr", "1e30"}), 1, {"No checkpoint from before"}));
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_TRUE(exited(shop.train("short", {"--lr", "1e30"}), 1, {"diverged", "not finite"}));
  }
}

TEST(Damage, CheckpointsThatAreOutOfReachOrGoneCostNoMetrics) {
  namespace fs = std::filesystem;
  const Workshop shop;
  ASSERT_TRUE(exited(shop.train("run", {"--stop-after", "6"}), 0));
  const std::string metrics = read_file(shop / "run/metrics.jsonl");
  fs::remove_all(shop / "run/checkpoints");
  fs::create_directory_symlink(shop / "not mounted", shop / "run/checkpoints");
  EXPECT_TRUE(exited(shop.train("run"), 2, {"checkpoints", "link"}));
  fs::remove(shop / "run/checkpoints");
  EXPECT_TRUE(exited(shop.train("run"), 0, {"starts again"}));
  EXPECT_EQ(read_file(shop / "run/metrics.old.jsonl"), metrics);
}

TEST(RunFolder, ReadersKeepUpWithARunThatPrunesAtEveryStep) {
  const Workshop shop;
  Process training(shop.path(),
                   shop.training("run") + Words{"--steps", "1000000", "--save-every", "1", "--keep", "1"});
  ASSERT_TRUE(shop.reaches(training, "run", 3));
  const train::OpenCheckpoint early = train::open_newest_checkpoint(shop / "run");
  for (int i = 0; i < 3; ++i) {
    EXPECT_TRUE(exited(shop.run({"eval", "--model", "run", "--data", "text.txt", "--ranks", "2"}), 0));
    EXPECT_TRUE(exited(shop.train(std::to_string(i), {"--model", "run", "--steps", "1", "--ranks", "2"}), 0));
  }
  ASSERT_TRUE(shop.reaches(training, "run", early.manifest.step + 4));
  ASSERT_FALSE(exists(early.folder));
  EXPECT_EQ(early.state.weight("final_norm.weight").shape(), Shape{16});
}

TEST(RunFolder, AnExportReplacesOnlyItsOwnRunsUnlessTold) {
  const Workshop shop;
  ASSERT_TRUE(exited(shop.train("a", {"--stop-after", "1"}), 0));
  ASSERT_TRUE(exited(shop.run({"export", "a", "--out", "out"}), 0));
  ASSERT_TRUE(exited(shop.train("a", {"--steps", "3"}), 0));
  EXPECT_TRUE(exited(shop.run({"export", "a", "--out", "out"}), 0));

  ASSERT_TRUE(exited(shop.train("b", {"--lr", "0.02"}), 0));
  const auto files = shop.files("out");
  EXPECT_TRUE(exited(shop.run({"export", "b", "--out", "out"}), 2, {"another model", "overwrite"}));
  EXPECT_EQ(shop.files("out"), files);
  shop.write("large/tokenizer.json", tokenizer_json());
  EXPECT_TRUE(exited(shop.run({"export", "b", "--out", "out", "--overwrite", "--tokenizer", "large"}), 0,
                     {"258 ids", "only 256"}));
  EXPECT_NE(shop.files("out"), files);
}

TEST(RunFolder, DataWithAManifestOfItsOwnIsNoCheckpoint) {
  const Workshop shop;
  shop.write("data/manifest.json", "{}");
  shop.write("data/a.txt", "text");
  EXPECT_TRUE(exited(shop.run({"inspect", "data"}), 0));
}

TEST(RunFolder, PruningRemovesOnlyTheRunsOwnFiles) {
  const Workshop shop;
  ASSERT_TRUE(exited(shop.train("run", {"--save-every", "1", "--stop-after", "2"}), 0));
  const Words others = {"notes.txt", "checkpoints/step-00000001/notes.txt", "checkpoints/best/manifest.json",
                        "checkpoints/step-3/rank-00000.safetensors",
                        "checkpoints/step-00000003.partial/notes.txt"};
  for (const std::string& name : others) shop.write("run/" + name, "mine");
  ASSERT_TRUE(exited(shop.train("run", {"--save-every", "2"}), 0));
  for (const std::string& name : others) EXPECT_EQ(read_file(shop / "run" / name), "mine");
  EXPECT_EQ(train::checkpoint_steps(shop / "run"), (std::vector<int64_t>{12, 10, 1}));
  EXPECT_TRUE(exited(shop.run({"inspect", "run/checkpoints/step-00000001"}), 0));
}

TEST(RunFolder, OneThatIsNotARunIsLeftAlone) {
  const Workshop shop;
  shop.write("thesis/metrics.jsonl", "mine");
  shop.write("thesis/run.json", "{}");
  EXPECT_TRUE(exited(shop.train("thesis"), 2, {"thesis", "not a Widegrad run"}));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(shop / "thesis"), {}), 2);
  EXPECT_EQ(read_file(shop / "thesis/metrics.jsonl"), "mine");
}

TEST(RunFolder, HasOneWriterAtATime) {
  const Workshop shop;
  Process first(shop.path(), shop.training("run") + Words{"--steps", "1000000"});
  ASSERT_TRUE(shop.reaches(first, "run", 1));
  EXPECT_TRUE(exited(shop.train("run"), 2, {"run", "in use"}));
  EXPECT_TRUE(first.running());
}

TEST(RunFolder, ARunThatIsMovedStaysWithItsFolder) {
  for (const std::string ranks : {"1", "2"}) {
    const Workshop shop;
    Process first(shop.path(),
                  shop.training("run") + Words{"--steps", "1000000", "--save-every", "2", "--ranks", ranks});
    ASSERT_TRUE(shop.reaches(first, "run", 30));
    ASSERT_TRUE(exited(shop.train("other", {"--seed", "1"}), 0));
    const auto files = shop.files("other");
    ASSERT_EQ(
        renameat2(AT_FDCWD, (shop / "run").c_str(), AT_FDCWD, (shop / "other").c_str(), RENAME_EXCHANGE), 0);

    ASSERT_TRUE(shop.reaches(first, "other", std::ssize(shop.metrics("other")) + 10)) << first.wait().err;
    first.send(SIGTERM);
    const Exit exit = first.wait();
    EXPECT_TRUE(exited(exit, 0, {"saved other/checkpoints/"}));
    EXPECT_TRUE(exit.out.starts_with("other: step")) << exit.out;
    EXPECT_EQ(shop.files("run"), files);
    EXPECT_EQ(train::open_newest_checkpoint(shop / "other").manifest.step, std::ssize(shop.metrics("other")));
  }
}

TEST(RunFolder, ARunWhoseFolderOrLockIsRemovedStops) {
  for (const char* removed : {"run", "run/.lock"}) {
    const Workshop shop;
    Process first(shop.path(), shop.training("run") + Words{"--steps", "20000", "--save-every", "0"});
    ASSERT_TRUE(shop.reaches(first, "run", 2));
    std::filesystem::remove_all(shop / removed);
    EXPECT_TRUE(exited(first.wait(), 1, {"run", "was removed"}));
    EXPECT_FALSE(exists(shop / "run/checkpoints"));
  }
}

TEST(RunFolder, ALiveRunShowsItsCompleteLines) {
  const Workshop shop;
  Process training(shop.path(), shop.training("run") + Words{"--steps", "1000000"});
  ASSERT_TRUE(shop.reaches(training, "run", 200));
  // Each read is of a longer file than the last.
  for (int i = 0; i < 30; ++i) {
    const std::vector<train::StepMetrics> steps = shop.metrics("run");
    ASSERT_EQ(steps.back().step, std::ssize(steps));
  }
  EXPECT_TRUE(exited(shop.run({"report", "run", "--out", "a.html", "--tokens", "0"}), 0));
}

TEST(RunFolder, AFactThatACheckpointLacksHasItsDefault) {
  const Workshop shop;
  ASSERT_TRUE(exited(shop.train("whole"), 0));
  ASSERT_TRUE(exited(shop.train("run", {"--stop-after", "4"}), 0));
  train::Checkpoint checkpoint = train::open_newest_checkpoint(shop / "run");
  for (const char* key : {"gpt.qk_norm", "gpt.kv_heads", "gpt.norm_epsilon", "initial_weights", "tokenizer"})
    ASSERT_EQ(checkpoint.manifest.model.erase(key), 1);
  checkpoint.manifest.fixed.clear();
  write_file(checkpoint.folder / "manifest.json", to_json(checkpoint.manifest));

  EXPECT_TRUE(exited(shop.run({"sample", "--model", "run", "--tokens", "2"}), 0));
  EXPECT_TRUE(exited(shop.train("run", {"--seed", "1"}), 2, {"seed was 0 and is now 1"}));
  shop.write("other/config.json",
             "{\"layer_norm_epsilon\": 0.5," + read_file(shop / "model/config.json").substr(1));
  EXPECT_TRUE(exited(shop.train("run", {"--model", "other"}), 2, {"norm_epsilon was 1e-05 and is now 0.5"}));
  ASSERT_TRUE(exited(shop.train("run"), 0, {"at step 4"}));
  EXPECT_EQ(shop.history("run"), shop.history("whole"));
}

TEST(RunFolder, LoadWeightsTakesItsNewestIntactCheckpoint) {
  const Workshop shop;
  ASSERT_TRUE(exited(shop.train("run", {"--save-every", "6"}), 0));
  const auto weight = [](const std::filesystem::path& folder) {
    return optim::load_weights(folder).at("final_norm.weight").to_vector();
  };
  EXPECT_EQ(weight(shop / "run"), weight(train::checkpoint_folder(shop / "run", 12)));
  flip_a_bit(train::checkpoint_folder(shop / "run", 12) / "rank-00000.safetensors", 0.5);
  EXPECT_EQ(weight(shop / "run"), weight(train::checkpoint_folder(shop / "run", 6)));
}

}  // namespace
}  // namespace wg::testing
