#include <cstdlib>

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
  EXPECT_TRUE(report["machine"].has("BLAS"));
  const std::vector<Json> checks = report["checks"].elements();
  ASSERT_EQ(checks.size(), 2);
  EXPECT_GT(checks[0].get<int>("cases"), 10);
  for (const Json& check : checks) EXPECT_EQ(check.get<int>("passed"), check.get<int>("cases"));
}

/// Runs doctor with one more environment variable.
Exit doctor_with(const char* name, const char* value, const Words& flags) {
  const char* current = std::getenv(name);
  const std::optional<std::string> previous =
      current == nullptr ? std::nullopt : std::optional<std::string>(current);
  setenv(name, value, 1);
  Exit exit = Workshop().run(Words{"doctor"} + flags);
  previous ? setenv(name, previous->c_str(), 1) : unsetenv(name);
  return exit;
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
       {"rotary       FAILED", "collectives  FAILED", "out of memory", "2 of 2 checks failed"}) {
    EXPECT_NE(exit.out.find(line), std::string::npos) << exit.out;
  }
}

}  // namespace
}  // namespace wg::testing
