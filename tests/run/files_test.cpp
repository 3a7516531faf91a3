// The manifest, the metrics file and the figures in logs.
#include <cmath>

#include <widegrad/apps/run/manifest.h>
#include <widegrad/apps/run/metrics.h>
#include <widegrad/apps/train/speed.h>
#include <widegrad/core/json.h>

#include "tests/support/testing.h"

namespace wg::train {
namespace {

const Manifest kSampleManifest = {.step = 7,
                                  .position = 112,
                                  .files = {{"rank-00000.safetensors", 4096, "0123456789abcdef"}},
                                  .model = {{"a \"quoted\" key", "é\n"}},
                                  .fixed = {{"seed", "3"}},
                                  .tuning = "one\ntwo"};

TEST(Manifest, ReadsBackInAnyLayoutOfItsJson) {
  const std::string text = to_json(kSampleManifest);
  const Manifest read = parse_manifest(Json::parse(text, "").dump());
  EXPECT_EQ(read.position, 112);
  EXPECT_EQ(read.model, kSampleManifest.model);
  EXPECT_EQ(to_json(read), text);
}

TEST(Manifest, EveryFlippedBitIsRefused) {
  const std::string text = to_json(kSampleManifest);
  for (size_t bit = 0; bit < 8 * text.size(); ++bit) {
    std::string damaged = text;
    damaged[bit / 8] = char(damaged[bit / 8] ^ (1 << bit % 8));
    EXPECT_THROW(parse_manifest(damaged), InputError) << damaged;
  }
}

TEST(Manifest, CannotNameAFileOutsideItsFolder) {
  Manifest manifest = kSampleManifest;
  manifest.files[0].name = "../rank-00000.safetensors";
  EXPECT_TRUE(testing::refuses([&] { parse_manifest(to_json(manifest)); }, {"files", "name"}));
}

TEST(Metrics, FloatsReadBackExactly) {
  const StepMetrics written{.step = 3,
                            .loss = 0.1F,
                            .grad_norm = INFINITY,
                            .lr = 1.0 / 3,
                            .tokens_per_s = 1e21,
                            .skipped = true,
                            .val_loss = 2};
  const testing::ScratchDir folder;
  folder.write("metrics.jsonl", to_json(written) + "\r\n\n");
  const StepMetrics read = read_metrics(folder.path()).at(0);
  EXPECT_EQ(read.loss, written.loss);
  EXPECT_EQ(read.lr, written.lr);
  EXPECT_TRUE(std::isnan(read.grad_norm));
  EXPECT_EQ(to_json(read), to_json(written));
  folder.write("metrics.jsonl", to_json(written) + "\n{\"step\": \n");
  EXPECT_TRUE(testing::refuses([&] { read_metrics(folder.path()); }, {"metrics.jsonl", "line 2"}));
}

TEST(Metrics, NamedValuesReadBackAndOtherKeysArePassedOver) {
  const StepMetrics written{.step = 1, .named = {{"a \"b\"", -0.1}, {"lost", NAN}, {"val_a", 2}}};
  const testing::ScratchDir folder;
  folder.write("metrics.jsonl",
               to_json(written) + "\n" + R"({"step": 2, "loss": 1, "note": "1", "on": true, "list": [1]})");
  const std::vector<StepMetrics> read = read_metrics(folder.path());
  EXPECT_EQ(read.at(0).named.size(), 3);
  EXPECT_EQ(to_json(read.at(0)), to_json(written));
  EXPECT_TRUE(read.at(1).named.empty());
}

TEST(Figures, APeakIsKnownOnlyForTheExactCard) {
  EXPECT_EQ(peak_flops("NVIDIA H100 80GB HBM3"), 989e12);
  EXPECT_EQ(peak_flops("NVIDIA H100 PCIe"), 756e12);
  EXPECT_EQ(peak_flops("NVIDIA A100-SXM4-80GB"), 312e12);
  EXPECT_EQ(peak_flops("NVIDIA RTX A1000"), 0);
}

}  // namespace
}  // namespace wg::train
