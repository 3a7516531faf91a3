#include <list>

#include <widegrad/core/json.h>

#include "tests/cli/program.h"

namespace wg::testing {
namespace {

WG_DEVICE_SUITE(Doctor);

TEST_P(Doctor, PassesASoundMachine) {
  const Exit exit = Workshop().run({"doctor", "--device", device().is_cuda() ? "cuda" : "cpu", "--only",
                                    "rotary", "collectives", "--ranks", "2", "--json"});
  ASSERT_TRUE(exited(exit, 0));
  const Json report = Json::parse(exit.out, "doctor");
  EXPECT_TRUE(report.get<bool>("ok"));
  EXPECT_EQ(report.get<std::string>("device"), to_string(device()));
  EXPECT_TRUE(report["machine"].has("Widegrad"));
  const std::vector<Json> checks = report["checks"].elements();
  ASSERT_EQ(checks.size(), 2);
  EXPECT_GT(checks[0].get<int>("cases"), 10);
  for (const Json& check : checks) EXPECT_EQ(check.get<int>("passed"), check.get<int>("cases"));
}

TEST(DoctorUnderALauncher, MeasuresTheJobAndTriesItsFolder) {
  const Workshop shop;
  const auto job = [&](const std::string& folder_of_rank_1) {
    std::list<Process> ranks;
    for (const std::string rank : {"0", "1"}) {
      const std::map<std::string, std::string> variables = {
          {"RANK", rank}, {"WORLD_SIZE", "2"}, {"WIDEGRAD_RUN_ID", shop.path()}, {"WIDEGRAD_TIMEOUT", "6"}};
      ranks.emplace_back(shop.path(),
                         Words{"doctor", "--device", "cpu", "--folder", rank == "0" ? "." : folder_of_rank_1},
                         ProcessOptions{.variables = variables});
    }
    return ranks.front().wait();
  };
  const auto before = shop.files(".");
  const Exit sound = job("."), apart = job("model");
  EXPECT_TRUE(exited(sound, 0));
  for (const char* part :
       {"GB/s: reduce-scatter", "broadcast", "is the slowest", "can write, rename and read", "/dev/shm"})
    EXPECT_NE(sound.out.find(part), std::string::npos) << sound.out;
  EXPECT_TRUE(exited(apart, 1));
  EXPECT_NE(apart.out.find("rank 1 cannot see"), std::string::npos) << apart.out;
  EXPECT_EQ(shop.files("."), before);
}

/// Runs doctor with one more environment variable.
Exit doctor_with(const char* name, const char* value, const Words& flags) {
  return Workshop().run(Words{"doctor"} + flags, {.variables = {{name, value}}});
}

TEST(DoctorFindings, SayWhyThereIsNoGpu) {
  const Exit exit = doctor_with("CUDA_VISIBLE_DEVICES", "-1", {"--device", "cuda"});
  EXPECT_TRUE(exited(exit, 2, {"cannot use a GPU"}));
  EXPECT_NE(exit.out.find("none: "), std::string::npos) << exit.out;
}

TEST(DoctorFindings, CoverNcclOnASingleGpu_cuda) {
  if (cuda_device_count() == 0) GTEST_SKIP() << "needs a GPU";
  const Exit exit = doctor_with("CUDA_VISIBLE_DEVICES", "0", {"--only", "collectives"});
  EXPECT_TRUE(exited(exit, 0, {"ranks share a GPU"}));
  EXPECT_NE(exit.out.find("NCCL, 2 ranks"), std::string::npos) << exit.out;
}

TEST(DoctorFindings, GoOnPastFailures_cuda) {
  if (cuda_device_count() == 0 || !device_info(Device::cuda()).name.starts_with("Emulated")) {
    GTEST_SKIP() << "only an emulated GPU can be made to fail";
  }
  const Exit exit =
      doctor_with("WIDEGRAD_EMU_MEMORY", "1000", {"--only", "rotary", "collectives", "--ranks", "2"});
  EXPECT_TRUE(exited(exit, 1));
  for (const char* line :
       {"rotary         FAILED", "collectives    FAILED", "out of memory", "2 of 2 checks failed"}) {
    EXPECT_NE(exit.out.find(line), std::string::npos) << exit.out;
  }
}

}  // namespace
}  // namespace wg::testing
