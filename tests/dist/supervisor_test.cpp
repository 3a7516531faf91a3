#include <csignal>
#include <fstream>

#include <widegrad/dist/launch.h>
#include <widegrad/dist/rendezvous/placement.h>

#include "tests/dist/process.h"
#include "tests/support/testing.h"

namespace wg::dist {
namespace {

/// A supervisor, in a process of its own, over two shells that each note their process id and then run a
/// script.
class Supervisor : public ::testing::Test {
 protected:
  void SetUp() override {
    testing::in_started_process([] {
      // The ranks decide what a signal means, whatever the program would do with it on its own.
      std::signal(SIGTERM, [](int) { std::_Exit(9); });
      return supervise(2, {"sh", "-c", process_variable("SCRIPT")});
    });
  }

  /// `prelude` has run in both ranks when this returns.
  testing::Process& start(const std::string& script, const std::string& prelude = ":",
                          const std::string& timeout = "600") {
    const std::string all =
        fmt::format("cd '{}'; {}; echo $$ > new$WIDEGRAD_RANK; mv new$WIDEGRAD_RANK pid$WIDEGRAD_RANK; {}",
                    folder_.path().string(), prelude, script);
    testing::Process& process = process_.emplace(
        testing::Process::Variables{{"SCRIPT", all}, {"WIDEGRAD_TIMEOUT", timeout}}, folder_ / "supervisor");
    EXPECT_TRUE(testing::eventually([&] { return exists(folder_ / "pid0") && exists(folder_ / "pid1"); }));
    return process;
  }

  /// A process that has ended but that nobody has collected counts as gone.
  bool is_gone(int rank) const {
    std::string id, name, state = "Z";
    std::ifstream(folder_ / fmt::format("pid{}", rank)) >> id;
    std::ifstream("/proc/" + id + "/stat") >> id >> name >> state;
    return state == "Z";
  }

 private:
  testing::ScratchDir folder_;
  std::optional<testing::Process> process_;
};

TEST_F(Supervisor, TellsEachRankItsPlace) {
  EXPECT_TRUE(
      start("echo I am $WIDEGRAD_RANK of $WIDEGRAD_RANKS").ends_with(0, {"I am 0 of 2", "I am 1 of 2"}));
}

TEST_F(Supervisor, PassesOnBadInputEvenWhenItsVictimExitsFirst) {
  EXPECT_TRUE(start("[ $WIDEGRAD_RANK = 0 ] && exit 1; sleep 0.2; exit 2").ends_with(2));
}

TEST_F(Supervisor, TurnsOtherStatusesIntoOne) {
  EXPECT_TRUE(start("exit $((WIDEGRAD_RANK * 7))").ends_with(1, {"rank 1 exited with status 7"}));
}

TEST_F(Supervisor, NamesAKilledRankAndEndsAStoppedOne) {
  EXPECT_TRUE(
      start("[ $WIDEGRAD_RANK = 1 ] && kill -KILL $$; kill -STOP $$").ends_with(1, {"rank 1", "signal 9"}));
  EXPECT_TRUE(is_gone(0));
}

TEST_F(Supervisor, LetsTheFirstRankGoOnAlone) {
  EXPECT_TRUE(start("[ $WIDEGRAD_RANK != 0 ] || exec sleep 1", ":", "0.2").ends_with(0));
}

TEST_F(Supervisor, NamesAndEndsARankThatStallsAfterTheOthersFinish) {
  EXPECT_TRUE(start("[ $WIDEGRAD_RANK = 0 ] || exec sleep 100", ":", "2")
                  .ends_with(1, {"rank 1 was still running 2 s after"}));
  EXPECT_TRUE(is_gone(1));
}

TEST_F(Supervisor, ForwardsSignals) {
  testing::Process& supervisor = start(
      "until [ \"$quit\" ]; do sleep 0.02; done",
      "trap 'echo USR1 at $WIDEGRAD_RANK' USR1; trap 'echo INT at $WIDEGRAD_RANK' INT; trap quit=1 TERM");
  supervisor.send(SIGUSR1);
  supervisor.send(SIGINT);
  EXPECT_TRUE(testing::eventually([&] { return std::ranges::count(supervisor.output(), '\n') >= 4; }));
  supervisor.send(SIGTERM);
  EXPECT_TRUE(supervisor.ends_with(0, {"USR1 at 0", "USR1 at 1", "INT at 0", "INT at 1"}));
}

TEST_F(Supervisor, LeavesNoRankBehindWhenItIsKilled) {
  testing::Process& supervisor = start("exec sleep 100");
  EXPECT_FALSE(is_gone(0) || is_gone(1));
  supervisor.send(SIGKILL);
  EXPECT_TRUE(testing::eventually([&] { return is_gone(0) && is_gone(1); }));
}

TEST_F(Supervisor, RefusesWhatItCannotStart) {
  EXPECT_TRUE(testing::refuses([] { supervise(0, {"true"}); }, {"ranks", "got 0"}));
  EXPECT_TRUE(testing::refuses([] { supervise(100'000, {"true"}); }, {"256"}));
  EXPECT_TRUE(testing::refuses([] { supervise(1, {}); }, {"empty"}));
  EXPECT_EQ(supervise(1, {"/no/such/program"}), 1);
}

}  // namespace
}  // namespace wg::dist
