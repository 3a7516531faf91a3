// fp8, `audit` and `study` through the command.
#include <widegrad/core/file.h>

#include "tests/cli/program.h"

namespace wg::testing {
namespace {

WG_DEVICE_SUITE(Fp8Run);

TEST_P(Fp8Run, ResumesExactlyAndIsTheSameInAGraph) {
  const Workshop shop(device());
  const Words flags = {"--precision", "fp8", "--steps", "6", "--val-every", "1", "--micro-batch", "3"};
  ASSERT_TRUE(exited(shop.train("whole", flags), 0));
  ASSERT_TRUE(exited(shop.train("run", flags + Words{"--stop-after", "2"}), 0));
  EXPECT_TRUE(
      exited(shop.train("run", {"--steps", "6", "--precision", "bf16-master"}), 2, {"fp8", "bf16-master"}));
  ASSERT_TRUE(exited(shop.train("run", flags + Words{"--cuda-graph"}), 0));
  EXPECT_EQ(shop.history("run"), shop.history("whole"));
  EXPECT_EQ(shop.state("run"), shop.state("whole"));
  ASSERT_TRUE(exited(shop.train("plain", flags + Words{"--products", "params"}), 0));
  EXPECT_NE(shop.metrics("plain")[0].grad_norm, shop.metrics("run")[0].grad_norm);
  EXPECT_NEAR(shop.metrics("plain").back().loss, shop.metrics("run").back().loss, 0.05);
  EXPECT_TRUE(exited(shop.run({"export", "run", "--out", "exported"}), 0));
}

TEST_P(Fp8Run, IsTheSameAtEveryStageAndWithRecompute) {
  const Workshop shop(device());
  const Words flags = {"--precision", "fp8", "--steps", "4", "--ranks", "2", "--batch", "4"};
  ASSERT_TRUE(exited(shop.train("1", flags), 0));
  ASSERT_TRUE(exited(shop.train("2", flags + Words{"--zero", "2", "--offload"}), 0));
  ASSERT_TRUE(exited(shop.train("3", flags + Words{"--zero", "3", "--recompute"}), 0));
  for (const char* stage : {"2", "3"}) {
    for (int step = 0; step < 4; ++step)
      EXPECT_NEAR(shop.metrics(stage)[step].loss, shop.metrics("1")[step].loss, 1e-4) << stage;
  }
  const auto more_in_fp8 = [&](const char* stage, const char* micro_batch) {
    const auto planned = [&](const char* recipe) {
      return json_output(shop.run({"plan", "--model", "gpt2", "--precision", recipe, "--zero", stage,
                                   "--seq-len", "16", "--micro-batch", micro_batch, "--json"}))
          .get<double>("activations_bytes");
    };
    return planned("fp8") - planned("bf16-master");
  };
  EXPECT_NEAR(more_in_fp8("1", "1"), 0, 15e6);
  EXPECT_NEAR(more_in_fp8("3", "1"), 0, 15e6);
  // GPT-2's blocks have 85 million weights, which a long micro-batch keeps in two forms unless they are
  // sharded.
  EXPECT_NEAR(more_in_fp8("1", "384") - more_in_fp8("3", "384"), 170e6, 15e6);
  EXPECT_LT(more_in_fp8("1", "384"), 0);
}

TEST(Fp8Card, WithoutItIsRefusedByName_cuda) {
  if (cuda_device_count() == 0 || !device_info(Device::cuda()).name.starts_with("Emulated"))
    GTEST_SKIP() << "only an emulated GPU can be made older";
  const Workshop shop(Device::cuda());
  const Exit exit = shop.run(shop.training("run") + Words{"--precision", "fp8"},
                             {.variables = {{"WIDEGRAD_EMU_ARCH", "86"}}});
  EXPECT_TRUE(exited(exit, 2, {"Emulated GPU (sm_86) has no fp8"}));
}

TEST(Plan, CountsTheScoresThatDeterministicAttentionKeeps) {
  const Words plan = {"plan",      "--model", "gpt2",        "--device", "cuda",
                      "--seq-len", "32768",   "--recompute", "--json"};
  const auto planned = [](const Words& words) {
    return json_output(Workshop().run(words)).get<double>("total_bytes");
  };
  EXPECT_NEAR((planned(plan + Words{"--deterministic"}) - planned(plan)) / (2.0 * 12 * 32768 * 32768), 1,
              0.05);
}

TEST(AuditCommand, TakesAPresetAFolderOrARun) {
  const Workshop shop;
  const Words audit = {"audit", "--data", "text.txt", "--seq-len", "8", "--device", "cpu", "--threads", "1"};
  ASSERT_TRUE(exited(shop.train("<run>"), 0));
  for (const char* model : {"llama-tiny", "model", "<run>"}) {
    const Json json = json_output(shop.run(audit + Words{"--model", model, "--json", "--out", "page.html"}));
    const Json embedding = json["parameters"]["token_embedding.weight"];
    EXPECT_EQ(embedding.get<std::string>("dtype"), "bf16");
    EXPECT_EQ(embedding.get<std::string>("grad_dtype"), "fp32");
    EXPECT_GT(embedding.get<double>("error"), 1e-4);
    EXPECT_LT(embedding.get<double>("error"), 0.05);
    EXPECT_TRUE(json["findings"].elements().empty());
  }
  const std::string page = read_file(shop / "page.html");
  for (const char* part : {"Error by layer", "<svg", "mlp.up.weight", "&#60;run&#62;"})
    EXPECT_NE(page.find(part), std::string::npos) << part;

  const std::string text = read_file(shop / "text.txt");
  EXPECT_TRUE(exited(shop.run(audit + Words{"--out", "text.txt"}), 2, {"part of the input"}));
  EXPECT_EQ(read_file(shop / "text.txt"), text);

  // The fp32 pass does not depend on how the batch is cut.
  const auto fp32_loss = [&](const char* rows) {
    return json_output(shop.run(audit + Words{"--json", "--micro-batch", rows})).get<double>("fp32_loss");
  };
  EXPECT_NEAR(fp32_loss("3"), fp32_loss("4"), 1e-5);
  EXPECT_NE(shop.run(audit + Words{"--precision", "bf16-pure"}).out.find("Rounding drops"),
            std::string::npos);
  EXPECT_TRUE(
      exited(shop.run(audit + Words{"--model", "gpt2-xl", "--batch", "100000", "--micro-batch", "100000"}), 2,
             {"needs"}));
}

TEST(StudyCommand, TakesARunOfAnotherArchitecture) {
  const Workshop shop;
  const ProcessOptions own = {.example = "custom_model"};
  ASSERT_TRUE(
      exited(shop.run(shop.training("run") + Words{"--model", "modern-tiny", "--seq-len", "8"}, own), 0));
  const Json json = json_output(
      shop.run({"study", "--model", "run",      "--data",  "text.txt",  "--out",   "study", "--seq-len",
                "8",     "--steps", "2",        "--batch", "2",         "--depth", "2",     "--recipes",
                "fp32",  "fp8",     "--device", "cpu",     "--threads", "1",       "--json"},
               own));
  // It goes on from the run's weights.
  EXPECT_NEAR(json["recipes"]["fp8"].get<double>("val_loss"), shop.metrics("run").back().val_loss.value_or(0),
              0.1);
  const Json errors = json["accumulation"]["model"].elements().back();
  EXPECT_GT(errors.get<double>("fp8"), errors.get<double>("direct"));
}

}  // namespace
}  // namespace wg::testing
