// Runs that earlier releases stored open whole and go on. README.md says how they were made.
#include <cmath>

#include <widegrad/core/file.h>
#include <widegrad/core/safetensors.h>

#include "tests/cli/program.h"

namespace wg::testing {
namespace {

namespace fs = std::filesystem;

/// A workshop that holds a copy of one stored run's folder, as "stored".
class StoredShop : public Workshop {
 public:
  explicit StoredShop(const fs::path& folder) {
    fs::copy(WG_TESTS / folder, path() / "stored", fs::copy_options::recursive);
  }

  Exit in_copy(const Words& arguments, const ProcessOptions& options = {}) const {
    return Process(path() / "stored", arguments, options).wait();
  }
  Exit resume(const Words& more = {}) const { return in_copy(Words{"train", "--config", "run.toml"} + more); }
};

struct StoredRun {
  std::string name;
  /// Of a loss. Another processor sums in another order, which can tip a rounding to bf16 or fp8.
  double tolerance = 1e-4;
};

void PrintTo(const StoredRun& run, std::ostream* out) { *out << run.name; }

class RunOfD64463f : public ::testing::TestWithParam<StoredRun> {
 protected:
  const StoredShop shop{fs::path("stored") / GetParam().name};
};

INSTANTIATE_TEST_SUITE_P(, RunOfD64463f,
                         ::testing::Values(StoredRun{"chats"}, StoredRun{"lora"}, StoredRun{"lora_chats"},
                                           StoredRun{"mix"}, StoredRun{"own_trainer"},
                                           StoredRun{"muon", 2e-3}, StoredRun{"fp8", 2e-2}),
                         ::testing::PrintToStringParamName());

TEST_P(RunOfD64463f, ResumesToItsUnbrokenLosses) {
  const bool by_command = exists(shop / "stored/run.toml");
  const Exit exit = by_command ? shop.resume() : shop.in_copy({"run"}, {.example = "own_trainer"});
  ASSERT_TRUE(exited(exit, 0, {"at step 3"}));
  EXPECT_EQ(exit.err.find("warning"), std::string::npos) << exit.err;

  const auto got = shop.metrics("stored/run"), expected = shop.metrics("stored/unbroken.jsonl");
  ASSERT_EQ(got.size(), 6);
  for (size_t i = 0; i < got.size(); ++i) {
    EXPECT_NEAR(got[i].loss, expected[i].loss, GetParam().tolerance) << i + 1;
    EXPECT_DOUBLE_EQ(got[i].lr, expected[i].lr) << i + 1;
  }
  EXPECT_NEAR(got[5].val_loss.value_or(0), expected[5].val_loss.value_or(-1), GetParam().tolerance);
}

TEST(EarlierRun, KeepsItsSettingsItsCheckpointsAndAnIdWhenGivenOnlyItsData) {
  const StoredShop shop("stored/muon");
  const auto id = [&] {
    return json_output(shop.in_copy({"inspect", "run", "--json"})).get<std::string>("id");
  };
  const std::string first = id();
  EXPECT_EQ(first.size(), 16);
  EXPECT_TRUE(exited(shop.in_copy({"train", "--out", "run"}), 2, {"does not say where its data is"}));
  for (const char* step : {"1", "2"})
    fs::copy(shop / "stored/run/checkpoints/step-00000003",
             shop / "stored/run/checkpoints" / (std::string("step-0000000") + step));
  ASSERT_TRUE(exited(shop.in_copy({"train", "--out", "run", "--data", "sums.txt", "--stop-after", "4"}), 0));
  ASSERT_TRUE(exited(shop.in_copy({"train", "--out", "run"}), 0));
  EXPECT_NEAR(shop.metrics("stored/run").at(5).loss, shop.metrics("stored/unbroken.jsonl").at(5).loss, 2e-3);
  EXPECT_TRUE(exists(shop / "stored/run/checkpoints/step-00000001"));
  EXPECT_EQ(id(), first);
}

TEST(EarlierRun, InFp8KeepsItsExactPeaksThroughItsNextCheckpoint) {
  const StoredShop once("stored/fp8"), twice("stored/fp8");
  ASSERT_TRUE(exited(once.resume(), 0));
  ASSERT_TRUE(exited(twice.resume({"--stop-after", "4"}), 0));
  ASSERT_TRUE(exited(twice.resume(), 0, {"at step 4"}));
  EXPECT_EQ(twice.state("stored/run"), once.state("stored/run"));
}

TEST(EarlierRun, KeepsItsTokensOrGoesOnUnderTodaysRulesWithoutThem) {
  const StoredShop shop("stored/chats");
  const std::string chats = read_file(shop / "stored/chats.jsonl");
  const Exit kept = shop.resume({"--stop-after", "4"});
  EXPECT_TRUE(exited(kept, 0));
  EXPECT_EQ(kept.err.find("tokenizing"), std::string::npos) << kept.err;
  // What today's rules read otherwise cannot be told from other data, except by the run's own tokens.
  shop.write("stored/chats.jsonl", chats.substr(chats.find('\n') + 1));
  EXPECT_TRUE(exited(shop.resume(), 2, {"data"}));
  fs::remove_all(shop / "stored/run/tokenized");
  EXPECT_TRUE(exited(shop.resume({"--stop-after", "5"}), 0, {"goes on under today's"}));
  fs::remove_all(shop / "stored/run/tokenized");
  shop.write("stored/chats.jsonl", chats);
  EXPECT_TRUE(exited(shop.resume(), 2, {"data"}));
}

TEST_P(RunOfD64463f, ScoresAndAnswersAsItsExportDoes) {
  const bool chats = exists(shop / "stored/chats.jsonl");
  const Words eval = {"eval", "--data", chats ? "chats.jsonl" : WG_TESTS "/stored/held_out.txt"};
  const Words answer = (chats ? Words{"chat"} : Words{"sample", "--prompt", "1"}) +
                       Words{"--tokens", "4", "--temperature", "0"};
  const auto output = [&](const Words& command, const char* model) {
    const Words flags = {"--model", model, "--precision", "fp32", "--device", "cpu", "--json"};
    return json_output(shop.in_copy(command + flags, {.input = "1+2\n"}));
  };
  ASSERT_TRUE(exited(shop.in_copy({"export", "run", "--out", "export"}), 0));

  const Json expected = Json::read(shop / "stored/eval.json");
  for (const char* model : {"run", "export"}) {
    const Json score = output(eval, model);
    EXPECT_NEAR(score.get<double>("loss"), expected.get<double>("loss"), 1e-4) << model;
    EXPECT_EQ(score.get<int64_t>("tokens"), expected.get<int64_t>("tokens")) << model;
  }
  const Json ids = output(answer, "run")["ids"];
  EXPECT_EQ(ids.elements().size(), 4);
  EXPECT_EQ(ids.dump(), output(answer, "export")["ids"].dump());
}

/// What Workshop::state() has to give for a checkpoint's arrays, worked out from its files alone. Their
/// tensors are named PARAMETER:KIND:FIRST_ELEMENT.
std::map<std::string, std::string> sums_in_files(const fs::path& checkpoint) {
  std::map<std::string, std::vector<float>> arrays;
  for (const auto& entry : fs::directory_iterator(checkpoint)) {
    if (entry.path().extension() != ".safetensors") continue;
    const SafetensorsReader file(entry.path());
    for (const auto& [key, stored] : file.tensors()) {
      const size_t kind = key.find(':'), offset = key.rfind(':');
      const size_t first = std::stoul(key.substr(offset + 1));
      const std::vector<float> piece = file.read(key, DType::fp32).to_vector<float>();
      std::vector<float>& array = arrays[key.substr(0, offset).replace(kind, 1, " ")];
      array.resize(std::max(array.size(), first + piece.size()));
      std::ranges::copy(piece, &array[first]);
    }
  }
  std::map<std::string, std::string> sums;
  for (const auto& [name, array] : arrays) {
    const std::string sum = checksum(std::as_bytes(std::span(array)));
    const std::string parameter = name.substr(0, name.find(' '));
    if (!name.ends_with(" master")) sums[name] = sum;
    // A master sorts before its weight, which is the precise value only where there is no master.
    if (name.ends_with(" master") || name.ends_with(" weight")) sums.emplace(parameter + " precise", sum);
  }
  return sums;
}

class RunOf57764e8 : public ::testing::TestWithParam<const char*> {
 protected:
  void expect_stored_metrics() const {
    const std::string stored = read_file(WG_TESTS / folder / "run/metrics.jsonl");
    EXPECT_EQ(read_file(shop / "stored/run/metrics.jsonl").substr(0, stored.size()), stored);
  }

  const fs::path folder = fs::path("cli/version1") / GetParam();
  const StoredShop shop{folder};
};

INSTANTIATE_TEST_SUITE_P(, RunOf57764e8, ::testing::Values("text", "completions", "documents", "two_paths"),
                         [](const auto& test) { return test.param; });

TEST_P(RunOf57764e8, OpensWithEveryNumberIntact) {
  const auto expected = sums_in_files(WG_TESTS / folder / "run/checkpoints/step-00000003");
  ASSERT_EQ(expected.size(), 8 * 4);
  const auto expect_state = [&](const std::string& step_position_updates) {
    std::map<std::string, std::string> state = shop.state("stored/run");
    EXPECT_TRUE(state["counters"].starts_with(step_position_updates)) << state["counters"];
    state.erase("counters");
    EXPECT_EQ(state, expected);
    expect_stored_metrics();
  };
  expect_state("3 9 3 ");

  // A step with these settings changes no weight or moment, so the next checkpoint holds what was loaded.
  const Words idle = {"--lr",           "0",      "--beta1", "0.999999999999", "--beta2",
                      "0.999999999999", "--clip", "1e-30"};
  ASSERT_TRUE(exited(shop.resume(idle + Words{"--stop-after", "4"}), 0, {"at step 3"}));
  expect_state("4 12 4 ");
}

TEST_P(RunOf57764e8, GoesOn) {
  const Exit exit = shop.resume();
  ASSERT_TRUE(exited(exit, 0, {"at step 3"}));
  // Plain text in one file is read as it was.
  EXPECT_EQ(exit.err.find("goes on under today's") != std::string::npos, GetParam() != std::string("text"))
      << exit.err;
  expect_stored_metrics();
  const auto got = shop.metrics("stored/run"), unbroken = shop.metrics("stored/unbroken.jsonl");
  ASSERT_EQ(got.size(), 6);
  for (size_t i = 3; i < got.size(); ++i) {
    EXPECT_DOUBLE_EQ(got[i].lr, unbroken[i].lr) << i + 1;
    EXPECT_TRUE(std::isfinite(got[i].loss) && !got[i].skipped) << i + 1;
  }
  EXPECT_LT(got[5].loss, got[0].loss);
}

}  // namespace
}  // namespace wg::testing
