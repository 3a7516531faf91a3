// What Ctrl-C or a kill leaves of the large files that commands write. resume_test.cpp covers training.
#include <csignal>
#include <thread>

#include <widegrad/core/file.h>

#include "tests/cli/program.h"

namespace wg::testing {
namespace {

/// Sends `signal` as soon as the command has begun a file in `folder`, and returns what that folder ends up
/// with.
std::map<std::string, std::string> interrupted(const Workshop& shop, const Words& command,
                                               const std::string& folder, int signal = SIGINT) {
  make_folder(shop / folder);
  Process process(shop.path(), command);
  while (process.running() && std::filesystem::is_empty(shop / folder)) std::this_thread::yield();
  process.send(signal);
  const int status = process.wait().status;
  EXPECT_TRUE(status >= 0 || signal == SIGKILL);
  return shop.files(folder);
}

TEST(Interrupt, AnExportIsFinished) {
  const Workshop shop;
  // Wide, so that the signal arrives while the weights are being written.
  shop.write(
      "model/config.json",
      R"({"model_type": "gpt2", "vocab_size": 256, "n_positions": 8, "n_embd": 512, "n_layer": 1, "n_head": 2})");
  ASSERT_TRUE(exited(shop.train("run", {"--steps", "1"}), 0));
  ASSERT_TRUE(exited(shop.run({"export", "run", "--out", "whole"}), 0));
  EXPECT_EQ(interrupted(shop, {"export", "run", "--out", "cut"}, "cut"), shop.files("whole"));

  interrupted(shop, {"export", "run", "--out", "killed"}, "killed", SIGKILL);
  ASSERT_TRUE(exited(shop.run({"export", "run", "--out", "killed"}), 0));
  EXPECT_EQ(shop.files("killed"), shop.files("whole"));
}

TEST(Interrupt, TokenizingLeavesAllShardsOrNone) {
  const Workshop shop;
  shop.write("long.txt", std::string(8 << 20, 'a'));
  const Words command = {"tokenize", "long.txt", "--shard-tokens", "1000000", "--out"};
  ASSERT_TRUE(exited(shop.run(command + Words{"whole/tokens.bin"}), 0));
  const auto left = interrupted(shop, command + Words{"cut/tokens.bin"}, "cut");
  EXPECT_TRUE(left.empty() || left == shop.files("whole")) << ::testing::PrintToString(left);

  interrupted(shop, command + Words{"killed/tokens.bin"}, "killed", SIGKILL);
  ASSERT_TRUE(exited(shop.run(command + Words{"killed/tokens.bin"}), 0));
  EXPECT_EQ(shop.files("killed"), shop.files("whole"));
}

}  // namespace
}  // namespace wg::testing
