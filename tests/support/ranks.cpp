#include "tests/support/ranks.h"

#include <cstdio>
#include <cstdlib>
#include <sstream>

#include <widegrad/dist/launch.h>
#include <widegrad/dist/rendezvous/placement.h>

#include "tests/support/testing.h"

namespace wg::testing {
namespace {

constexpr const char* kCallVariable = "WIDEGRAD_TEST_CALL";
constexpr const char* kFolderVariable = "WIDEGRAD_TEST_FOLDER";
constexpr const char* kGpusVariable = "WIDEGRAD_TEST_GPUS";

/// State of the current test.
class RankedTest : public ::testing::EmptyTestEventListener {
 public:
  int calls = 0;
  std::unique_ptr<ScratchDir> folder;

  void OnTestEnd(const ::testing::TestInfo& /*test*/) override {
    calls = 0;
    folder.reset();
    if (!is_rank()) return;
    std::fputs("a rank ended its test without reaching the call of on_ranks() that started it\n", stderr);
    std::_Exit(1);
  }
};

/// Hides the other ranks' GPUs, so that a test's Device::cuda() is right in every rank.
void keep_own_gpu(int gpus) {
  std::string gpu = std::to_string(std::stoi(dist::process_variable("WIDEGRAD_RANK")) % gpus);
  std::istringstream visible(dist::process_variable("CUDA_VISIBLE_DEVICES"));
  if (!visible.str().empty()) {
    for (int skipped = std::stoi(gpu); skipped >= 0; --skipped) std::getline(visible, gpu, ',');
  }
  setenv("CUDA_VISIBLE_DEVICES", gpu.c_str(), 1);
}

/// Runs before main(), and so before CUDA reads its environment.
RankedTest* const ranked_test = [] {
  if (const int gpus = is_rank() ? std::stoi(dist::process_variable(kGpusVariable)) : 0) keep_own_gpu(gpus);
  auto* listener = new RankedTest;  // GoogleTest owns it
  ::testing::UnitTest::GetInstance()->listeners().Append(listener);
  return listener;
}();

[[noreturn]] void be_rank(Device device,
                          const std::function<void(std::shared_ptr<dist::Communicator>)>& body) {
  try {
    const auto communicator = dist::join({.device = device.is_cuda() ? "cuda" : "cpu", .share_gpu = true});
    body(communicator);
  } catch (const std::exception& error) {
    ADD_FAILURE() << "rank " << dist::process_variable("WIDEGRAD_RANK") << " threw: " << error.what();
  }
  std::fflush(nullptr);
  std::_Exit(::testing::Test::HasFailure() ? 1 : 0);
}

}  // namespace

bool is_rank() { return std::getenv(kCallVariable) != nullptr; }

std::filesystem::path shared_dir() {
  if (is_rank()) return dist::process_variable(kFolderVariable);
  if (!ranked_test->folder) ranked_test->folder = std::make_unique<ScratchDir>();
  return ranked_test->folder->path();
}

std::vector<std::string> current_test_command() {
  const ::testing::TestInfo* test = ::testing::UnitTest::GetInstance()->current_test_info();
  std::vector<std::string> command = dist::own_command();
  std::erase_if(command, [](const std::string& word) { return word.starts_with("--gtest_"); });
  command.insert(command.end(), {fmt::format("--gtest_filter={}.{}", test->test_suite_name(), test->name()),
                                 "--gtest_brief=1", "--gtest_also_run_disabled_tests"});
  return command;
}

bool on_ranks(int ranks, Device device,
              const std::function<void(std::shared_ptr<dist::Communicator>)>& body) {
  const std::string call = std::to_string(ranked_test->calls++);
  if (is_rank()) {
    if (dist::process_variable(kCallVariable) == call) be_rank(device, body);
    return true;
  }
  if (device.is_cuda() && cuda_device_count() == 0) {
    [&] { GTEST_SKIP() << "needs a GPU"; }();
    return false;
  }
  std::vector<std::string> command{
      "env",
      "--unset=GTEST_TOTAL_SHARDS",
      "--unset=GTEST_SHARD_INDEX",
      fmt::format("{}={}", kCallVariable, call),
      fmt::format("{}={}", kFolderVariable, shared_dir().string()),
      fmt::format("{}={}", kGpusVariable, device.is_cuda() ? cuda_device_count() : 0)};
  if (dist::process_variable("WIDEGRAD_TIMEOUT").empty()) command.emplace_back("WIDEGRAD_TIMEOUT=120");
  for (std::string& word : current_test_command()) command.push_back(std::move(word));
  std::fflush(nullptr);
  EXPECT_EQ(dist::supervise(ranks, command), 0) << "on " << ranks << " ranks; their output is above";
  return true;
}

}  // namespace wg::testing
